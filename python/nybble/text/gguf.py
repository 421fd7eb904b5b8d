"""The tokenizer, chat templates and stop tokens in the metadata of a GGUF file."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from nybble._checks import one_line, show
from nybble.checkpoint.gguf import Gguf
from nybble.text import Text
from nybble.text.tokenizer import cased_word_pattern, deepseek_word_pattern, kimi_word_pattern, word_pattern

_TEMPLATE = "tokenizer.chat_template"
_NAMED_IDS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",  # as the format spells it
    "mask_token": "mask",
}
# A file has room for one EOS, that of chats. The original's generation_config.json also stopped on these.
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>")
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_LONGEST_PIECE = 512  # characters: the most that SentencePiece can be trained for
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # its other markers swallow the whitespace after them

_Merges = list[tuple[str, str]]


class _Splitting(NamedTuple):
    """What the original tokenizer does around its merges. A file holds only a name for this."""

    words: str | None = None  # a pattern; None is GPT-2's
    apart: tuple[str, ...] = ()  # patterns whose matches are cut out before that
    single_digits: bool = False
    composes: bool = False  # to Unicode's NFC
    whole_words: bool = False  # a word of the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says otherwise


SPLITTINGS = {
    "gpt-2": _Splitting(),
    **dict.fromkeys(("smollm", "refact"), _Splitting(single_digits=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), _Splitting(word_pattern(digits=3), whole_words=True, adds_bos=True)
    ),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting(word_pattern(digits=3))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(word_pattern(digits=1), composes=True)),
    "qwen35": _Splitting(word_pattern(digits=1, marks=True), composes=True),
    **dict.fromkeys(("glm4", "chatglm-bpe"), _Splitting(word_pattern(digits=3), whole_words=True)),
    **dict.fromkeys(
        ("tekken", "pixtral"),
        _Splitting(cased_word_pattern(digits=1, contractions=False), whole_words=True, adds_bos=True),
    ),
    "gpt-4o": _Splitting(cased_word_pattern(digits=3, contractions=True), whole_words=True),
    "minimax-m2": _Splitting(cased_word_pattern(digits=3, contractions=True)),
    **dict.fromkeys(
        ("deepseek-v3", "joyai-llm"),
        _Splitting(deepseek_word_pattern(), apart=(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+")),
    ),
    "kimi-k2": _Splitting(kimi_word_pattern(), whole_words=True),
}


def read_text(file: Gguf, vocab_size: int) -> tuple[Text | None, frozenset[int]]:
    """The tokenizer, if the file has one, and the stop tokens."""
    keys = file.metadata
    model, splitting = keys.get("tokenizer.ggml.model", "none"), keys.get("tokenizer.ggml.pre")
    stops = {_id(keys, role, vocab_size) for role in ("eos", "eot", "eom")}
    if "tokenizer.ggml.eos_token_ids" in keys:  # Ollama's list
        stops |= {token for token in _list(keys, "eos_token_ids", int) if 0 <= token < vocab_size}
    text = None
    if model not in ("none", "no_vocab"):
        if model not in ("gpt2", "llama", "gemma4"):
            raise ValueError(
                f"{file.path} has a tokenizer of the kind {show(model)}, but nybble reads only byte-level BPE ('gpt2') "
                "and SentencePiece's ('llama', 'gemma4')"
            )
        if model == "gpt2" and (not isinstance(splitting, str) or splitting not in SPLITTINGS):
            raise ValueError(
                f"{file.path} has the pre-tokenizer {show(splitting)}, but nybble knows only {', '.join(SPLITTINGS)}"
            )
        try:
            tokens = _list(keys, "tokens", str)
            if len(tokens) > vocab_size:
                raise ValueError(f"it has {len(tokens)} tokens, but the model has {vocab_size}")
            tokenizer = _tokenizer(keys, tokens, SPLITTINGS[str(splitting)] if model == "gpt2" else None)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"the tokenizer of {file.path} cannot be read: {one_line(error)[:200]}") from None
        ids = {name: _id(keys, role, len(tokens)) for name, role in _NAMED_IDS.items()}
        text = Text(tokenizer, {name: tokens[i] for name, i in ids.items() if i is not None}, _templates(keys))
        stops |= text.stop_tokens() | set(map(tokenizer.token_to_id, _END_OF_TEXT))
    return text, frozenset(token for token in stops if token is not None)


def _tokenizer(keys: Mapping[str, Any], tokens: list[str], splitting: _Splitting | None) -> Any:
    """Without a `splitting` it is SentencePiece's."""
    types = _list(keys, "token_type", int) if "tokenizer.ggml.token_type" in keys else [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise ValueError(f"it has {len(tokens)} tokens, but {len(types)} token types")
    # Unused tokens only pad the vocabulary, under made-up names. Of two that are spelled alike, the first counts.
    vocabulary = {tokens[i]: i for i in reversed(range(len(tokens))) if types[i] != TokenType.UNUSED}
    model = keys["tokenizer.ggml.model"]
    merges = _scored_merges(keys, vocabulary, types) if model == "llama" else _listed_merges(keys)
    if splitting:
        tokenizer = byte_level(vocabulary, merges, splitting)
    else:
        prefix = keys.get("tokenizer.ggml.add_space_prefix", model == "llama")
        tokenizer = _sentencepiece(vocabulary, merges, types, prefix)
    unmarked = set() if model == "gemma4" else _unmarked(vocabulary, merges)  # Gemma 4's "<unused0>" is plain text
    strips = splitting is None and keys.get("general.architecture") == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                token, normalized=False, special=kind in _SPECIAL, rstrip=strips and token not in _PHI3_UNSTRIPPED
            )
            for token, kind in zip(tokens, types, strict=True)
            if kind in _SPECIAL or kind == TokenType.USER_DEFINED or token in unmarked
        ]
    )

    added = {}
    for role, default in (("bos", splitting is None or splitting.adds_bos), ("eos", False)):
        if keys.get(f"tokenizer.ggml.add_{role}_token", default):
            if (token := _id(keys, role, len(tokens))) is None:
                raise ValueError(f"it adds a {role} token to every text, but has no valid {role}_token_id")
            added[role] = token
    layout = [part for part in ("bos", "$A", "eos") if part == "$A" or part in added]
    tokenizer.post_processor = processors.TemplateProcessing(single=layout, special_tokens=list(added.items()))
    return tokenizer


def byte_level(vocabulary: dict[str, int], merges: _Merges, splitting: _Splitting) -> Any:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting.single_digits else []
    steps += [pre_tokenizers.Split(Regex(each), "isolated") for each in (*splitting.apart, splitting.words) if each]
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.words)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, bytewise])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: dict[str, int], merges: _Merges, types: list[int], adds_space: bool) -> Any:
    unknown = next((token for token, i in vocabulary.items() if types[i] == TokenType.UNKNOWN), None)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:  # at the start, and after each marker
        encoding.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _listed_merges(keys: Mapping[str, Any]) -> _Merges:
    return [merge.partition(" ")[::2] for merge in _list(keys, "merges", str)]


def _scored_merges(keys: Mapping[str, Any], vocabulary: dict[str, int], types: list[int]) -> _Merges:
    """SentencePiece lists none: of all neighbours that make a piece, it joins those whose piece has the best score.

    Among equals it takes the leftmost, so a run of spaces grows from its start. That puts longer left parts first.
    """
    scores = _list(keys, "scores", float)
    if len(scores) != len(types):
        raise ValueError(f"it has {len(types)} tokens, but {len(scores)} scores")
    pieces = {token: scores[i] for token, i in vocabulary.items() if types[i] == TokenType.NORMAL}
    if (longest := max(map(len, pieces), default=0)) > _LONGEST_PIECE:
        raise ValueError(f"it has a piece of {longest} characters, but the limit is {_LONGEST_PIECE}")
    ranked = sorted(
        (-score, -cut, piece[:cut], piece[cut:])
        for piece, score in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    return [(left, right) for _, _, left, right in ranked]


def _unmarked(vocabulary: dict[str, int], merges: _Merges) -> set[str]:
    """Some writers give markers the type NORMAL. Since no merge leads to them, they must have been added tokens."""
    bracketed = {token for token in vocabulary if _BRACKETED.fullmatch(token) and not _BYTE.fullmatch(token)}
    return bracketed.difference(map("".join, merges))


def _list(keys: Mapping[str, Any], name: str, kind: type) -> list[Any]:
    key = f"tokenizer.ggml.{name}"
    values = keys.get(key)
    if not isinstance(values, list) or (values and not isinstance(values[0], kind)):  # an array has one type
        raise ValueError(f"{key} is {show(values)}, but must be an array of {kind.__name__}")
    return values


def _id(keys: Mapping[str, Any], role: str, count: int) -> int | None:
    """Some writers put -1, or that as an unsigned number, for none."""
    token = keys.get(f"tokenizer.ggml.{role}_token_id")
    return token if isinstance(token, int) and 0 <= token < count else None


def _templates(keys: Mapping[str, Any]) -> dict[str, str]:
    names = {key: key[len(_TEMPLATE) + 1 :] or "default" for key in keys if f"{key}.".startswith(f"{_TEMPLATE}.")}
    for key in names:
        if not isinstance(keys[key], str):
            raise ValueError(f"{key} is {show(keys[key])}, but must be a string")
    return {name: keys[key] for key, name in names.items()}
