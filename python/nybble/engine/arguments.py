"""What callers pass to `Model` and `Context`, checked and put in the one form that backends take."""

import secrets
from collections.abc import Iterable, Mapping, Sequence, Set

from nybble import frameworks
from nybble._checks import integer, number, show
from nybble.layers import Sampling

_TINY = 1e-30  # smaller values change nothing more, and would vanish in the kernel's float32
_LARGEST = 1e6


def token_ids(name: str, tokens: object, vocab_size: int) -> list[int]:
    """A flat sequence or array of ids, as a list."""
    if frameworks.is_array(tokens):
        shape, dtype = frameworks.shape(tokens), frameworks.dtype_name(tokens)
        if len(shape) != 1:
            raise ValueError(f"{name} has shape {list(shape)}, but must be one sequence of token ids")
        if shape[0] and not dtype.startswith(("int", "uint")):
            raise TypeError(f"{name} has dtype {dtype}, but token ids must be integers")
        tokens = frameworks.to_numpy(tokens).tolist()
    if isinstance(tokens, str | bytes | bytearray | Mapping | Set) or not isinstance(tokens, Iterable):
        raise TypeError(f"{name} is {show(tokens)}, but must be a sequence of token ids")
    ids = list(tokens)
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:  # a tenth of the time of the loop
        return ids
    return [token_id(f"{name}[{i}]", token, vocab_size) for i, token in enumerate(ids)]


def token_id(name: str, token: object, vocab_size: int) -> int:
    """An integer, or an array that holds just one."""
    if frameworks.is_array(token) and frameworks.shape(token) in ((), (1,)):
        token = frameworks.to_numpy(token).item()
    return integer(name, token, 0, vocab_size - 1)


def sampling(vocab_size: int, given: Mapping[str, object]) -> Sampling:
    """From those of `Model.generate`'s options that are given."""
    top_k, seed = given.get("top_k"), given.get("seed")
    heat = number("temperature", given.get("temperature", 0.0), 0, _LARGEST)
    kept = vocab_size if top_k is None else integer("top_k", top_k, 1)
    return Sampling(
        temperature=heat if heat > _TINY else 0.0,
        top_k=kept if kept < vocab_size else None,
        top_p=max(number("top_p", given.get("top_p", 1.0), 0, 1, above=True), _TINY),
        min_p=number("min_p", given.get("min_p", 0.0), 0, 1),
        repetition_penalty=number("repetition_penalty", given.get("repetition_penalty", 1.0), 1 / _LARGEST, _LARGEST),
        presence_penalty=number("presence_penalty", given.get("presence_penalty", 0.0), -_LARGEST, _LARGEST),
        frequency_penalty=number("frequency_penalty", given.get("frequency_penalty", 0.0), -_LARGEST, _LARGEST),
        seed=secrets.randbits(64) if seed is None else integer("seed", seed, 0, 2**64 - 1),
    )


def stop_tokens(given: object, vocab_size: int, own: frozenset[int]) -> frozenset[int]:
    if given is None:
        return own
    return frozenset(token_ids("stop_tokens", list(given) if isinstance(given, Set) else given, vocab_size))


def stop_strings(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else (stop,)
    if not all(isinstance(string, str) for string in strings):
        raise TypeError(f"stop is {show(stop)}, but must be a string or several")
    if "" in strings:
        raise ValueError("stop has an empty string, but each must have at least one character")
    return tuple(map(str, strings))


def characters(prompt: object) -> int:
    """Of a text, or of the contents of messages. Anything else has none, and is refused elsewhere if it is wrong."""
    texts = [prompt]
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        texts = [message.get("content") for message in prompt if isinstance(message, Mapping)]
    parts = [part for content in texts if isinstance(content, list) for part in content]
    texts += [part.get("text") for part in parts if isinstance(part, Mapping)]
    return sum(len(text) for text in texts if isinstance(text, str))
