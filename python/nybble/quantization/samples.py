"""The tokens that a model is calibrated on: some that it writes itself, or a share of a user's documents."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from itertools import cycle, islice

import numpy as np

from nybble.engine import memory
from nybble.layers import Architecture, Cache, find
from nybble.quantization import footprint
from nybble.quantization.documents import Document, encode
from nybble.quantization.layerwise import Layerwise
from nybble.quantization.prompts import OPENINGS, QUESTIONS
from nybble.quantization.sequences import Sequences, with_caches
from nybble.text import Text

# On the CPU, for models of up to so many parameters. Larger ones lose less to rounding, and each token costs them more.
_CPU_TOKENS = ((400e6, 12288), (3e9, 8192), (np.inf, 4096))
_TOKENS_PER_COLUMN = 8  # of the widest matrix, beyond which more text tells little
_SEQUENCES = 48  # that are written at once
_LONGEST = 512  # tokens of a sequence
_SECTION = 16384  # characters of a long text, of which only some sections need to be tokenized
_FIXED_DATE = "{% macro strftime_now(format) %}1 March 2025{% endmacro %}"  # or the result would change by the day


def usual_tokens(model: Layerwise) -> int:
    """It depends on the model and the kind of device, so that the result does not depend on how fast that is."""
    parameters, widest = memory.parameters(model.architecture), max(t.shape[-1] for t in model.architecture.tensors())
    on_cpu = next(tokens for limit, tokens in _CPU_TOKENS if parameters <= limit)
    return min(on_cpu if model.device == "cpu" else _SEQUENCES * _LONGEST, _TOKENS_PER_COLUMN * widest)


def at_once(tokens: int) -> tuple[int, int]:
    """The most tokens and sequences that `written` has in its caches."""
    return min(tokens, _SEQUENCES * _LONGEST), _SEQUENCES


def most_sequences(architecture: Architecture, tokens: int) -> int:
    """That `written` gives."""
    return _SEQUENCES * -(-tokens // (_SEQUENCES * _longest(architecture)))


def from_documents(
    documents: Sequence[Document], text: Text, architecture: Architecture, tokens: int, seed: int
) -> list[list[int]]:
    """Pieces from all over the documents, up to `tokens` in all. Each opens as a prompt would, such as with BOS."""
    text, rng, pieces = _undated(text), np.random.default_rng(seed), []
    opening, longest = text.encode("")[:1], _longest(architecture)
    step, found = max(longest - len(opening), 1), 0
    sections = [section for document in documents for section in _sections(document)]
    for i in rng.permutation(len(sections)):
        ids = encode(sections[i], text, architecture.vocab_size)
        pieces += [ids[:longest]] + [opening + ids[at : at + step] for at in range(longest, len(ids), step)]
        if (found := found + len(ids)) > 32 * tokens:  # enough to choose from
            break
    sample = []
    for i in rng.permutation(len(pieces)):
        if piece := pieces[i][:tokens]:
            sample.append(piece)
            tokens -= len(piece)
    if not sample:
        raise ValueError("the text has no tokens to calibrate on")
    return sample


def prompts(text: Text | None, architecture: Architecture, rng: np.random.Generator) -> Iterator[list[int]]:
    """Without end: two openings of documents, and then a question if the model can chat.

    A model without a tokenizer starts from random tokens.
    """
    text = text and _undated(text)
    questions, openings, size = cycle(QUESTIONS), cycle(OPENINGS), architecture.vocab_size
    for is_chat in cycle((False, False, True)):
        ids = text.encode(next(openings)) if text and not is_chat else []
        if text and is_chat:
            try:
                ids = text.encode_chat([{"role": "user", "content": next(questions)}], {})
            except ValueError:  # it has no template, or one that needs more than a question
                continue
        yield [token for token in ids if token < size][: _longest(architecture) // 2] or [int(rng.integers(size))]


def written(
    model: Layerwise, text: Text | None, tokens: int, seed: int, advance: Callable[[int], None]
) -> list[list[int]]:
    """At most `tokens` in all: prompts, and what the model samples after them. `advance` counts the tokens."""
    architecture, rng = model.architecture, np.random.default_rng(seed)
    source, longest = prompts(text, architecture, rng), _longest(architecture)
    rounds, sample = most_sequences(architecture, tokens) // _SEQUENCES, []
    with ExitStack() as stack, np.errstate(all="ignore"):
        resident = model.resident_layers(footprint.beside_the_layers(model, *at_once(tokens)))
        head = model.put(model.arrays[architecture.head.name])
        for layer in resident:
            stack.enter_context(model.loaded(layer))

        def continued(batch: list[list[int]], steps: int) -> list[list[int]]:
            sequences, new = Sequences(model, [len(ids) + steps for ids in batch]), batch
            caches = sequences.new_caches(find(Cache, architecture))
            for _ in range(steps):
                (step, carry), ends = sequences.append(new), np.cumsum(list(map(len, new)))
                step = with_caches(step, caches)
                for i, layer in enumerate(architecture.layers):
                    with nullcontext() if i < len(resident) else model.loaded(layer):
                        carry = model.run(layer, carry, step)
                drawn = model.draw(model.logits(model.head_input(carry, step)[ends - 1], head), rng)
                if min(drawn) < 0:
                    raise ValueError("the model's logits overflow, so it cannot write text; try --calibration none")
                new = [[token] for token in drawn]
                batch = [ids + token for ids, token in zip(batch, new, strict=True)]
                advance(int(ends[-1]))
            return batch

        for _ in range(rounds):
            batch = _within(list(islice(source, _SEQUENCES)), tokens // rounds // 2)
            steps = min((tokens // rounds - sum(map(len, batch))) // len(batch), longest - max(map(len, batch)))
            sample += continued(batch, steps)
    return sample


def _longest(architecture: Architecture) -> int:
    return min(_LONGEST, architecture.short_length or architecture.max_positions)


def _sections(document: Document) -> list[Document]:
    if not isinstance(document, str):
        return [document]
    return [document[start : start + _SECTION] for start in range(0, len(document), _SECTION)]


def _within(batch: list[list[int]], tokens: int) -> list[list[int]]:
    """The first prompts, as many as have so many tokens together."""
    count = int(np.searchsorted(np.cumsum([len(ids) for ids in batch]), tokens, "right"))
    return batch[:count] or [batch[0][: max(tokens, 1)]]


def _undated(text: Text) -> Text:
    text = copy.copy(text)
    text._templates = {name: source and _FIXED_DATE + source for name, source in text._templates.items()}
    return text
