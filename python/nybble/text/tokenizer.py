"""A folder's tokenizer, put together as transformers' AutoTokenizer does it.

tokenizer.json is not the whole story. Some tokenizer classes take only its vocabulary, merges and post-processor, and
bring their own way to split text. The other files add tokens, or change how they are matched.
"""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from nybble.checkpoint import Checkpoint

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_STANDARD_NAMES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_END = "<|endoftext|>"
_CONTRACTION = "(?i:'(?:s|t|re|ve|m|ll|d))"
_SPACES = (r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")
_LLAMA_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}

# The classes that split text in their own way, and their special tokens where the folder names none.
_CLASSES = {
    "Llama": _LLAMA_NAMES,
    "CodeLlama": {**_LLAMA_NAMES, **_INFILLING, "fill_token": "<FILL_ME>"},
    "GPT2": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "GPTNeoX": {"bos_token": _END, "eos_token": _END, "unk_token": _END, "pad_token": "<|padding|>"},
    **{name: {"eos_token": _END, "unk_token": _END, "pad_token": _END} for name in ("Qwen2", "Qwen3_5")},
}
# By model_type: the class for a folder that declares none, and the class that overrules what a folder declares.
# For every other model_type, such as Granite's, tokenizer.json counts as it is.
_USUAL_CLASS = {
    **dict.fromkeys(("", "llama"), ""),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2"),
    "gpt2": "GPT2",
    **dict.fromkeys(("qwen3_5_text", "qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"), "Qwen3_5"),
}
_FIXED_CLASS = {
    "qwen2": "Qwen2",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5"),
}


def read_tokenizer(definition: str, settings: Mapping[str, Any], checkpoint: Checkpoint) -> tuple[Any, dict[str, str]]:
    """From tokenizer.json and tokenizer_config.json: the tokenizer, and its named tokens such as ``bos_token``."""
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    kind = _class(settings, checkpoint.json("config.json"), tokenizer)

    older: dict[str, Any] = {} if "added_tokens_decoder" in settings else checkpoint.json("special_tokens_map.json")
    named, extra = _special_tokens(_CLASSES.get(kind, {}), settings, older)
    names = {name: token.content for name, token in named.items()}
    if "added_tokens_decoder" in settings:
        added = {int(i): _token(entry) for i, entry in (settings["added_tokens_decoder"] or {}).items()}
    else:
        special = {token.content for token in (*named.values(), *extra)}
        added = {i: AddedToken(t, special=t in special) for t, i in checkpoint.json("added_tokens.json").items()}
        added |= tokenizer.get_added_tokens_decoder()

    if kind:
        tokenizer = _rebuilt(tokenizer, kind, settings, names)
    tokens = [added[i] for i in sorted(added)]
    known = {token.content for token in (*tokens, *tokenizer.get_added_tokens_decoder().values())}
    tokens += [token for token in (*named.values(), *extra) if token.content not in known]
    for token in tokens:
        token.special = token.special or token.content in names.values()
    tokenizer.add_tokens(tokens)

    if kind == "Qwen2":  # it forgets how its special tokens were to be matched
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in (*named.values(), *extra)])
    # For the other classes the saved post-processor decides, whatever add_bos_token and add_eos_token say.
    if kind == "CodeLlama" and "bos_token" in names:
        bos = ("bos", tokenizer.token_to_id(names["bos_token"]))
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[bos])
    elif kind in ("CodeLlama", "GPTNeoX"):
        tokenizer.post_processor = processors.TemplateProcessing("$A")
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return tokenizer, names


def word_pattern(*, digits: int, marks: bool = False) -> str:
    """The pattern of Llama 3 and Qwen. They differ in the length of numbers, and in whether marks count as letters."""
    letters = r"\p{L}\p{M}" if marks else r"\p{L}"
    word = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    number = rf"\p{{N}}{{1,{digits}}}"
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, word, number, symbols, *_SPACES])


def cased_word_pattern(*, digits: int, contractions: bool) -> str:
    """The pattern of GPT-4o and Mistral. A word also ends where its case rises, and symbols take a line's slashes."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    before, after = r"[^\r\n\p{L}\p{N}]?", f"{_CONTRACTION}?" if contractions else ""
    words = [f"{before}{upper}*{lower}+{after}", f"{before}{upper}+{lower}*{after}"]
    return "|".join([*words, rf"\p{{N}}{{1,{digits}}}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", *_SPACES])


def kimi_word_pattern() -> str:
    """GPT-4o's, but Han characters are words of their own, and symbols take no slashes from the next line."""
    words = cased_word_pattern(digits=3, contractions=True).replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
    return r"\p{Han}+|" + words.replace(r"[\r\n/]", r"[\r\n]")


def deepseek_word_pattern() -> str:
    """For the text between numbers and runs of Chinese or Japanese. A word takes the ASCII punctuation before it."""
    words = [r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"]
    return "|".join([*words, r" ?[\p{P}\p{S}]+[\r\n]*", *_SPACES])


def is_byte_level(tokenizer: Any) -> bool:
    """Whether tokens are spelled in GPT-2's alphabet, which has a character for each byte."""
    return tokenizer.decoder is not None and bool(tokenizer.decoder.decode(["Ã", "©"]) == "é")


def _class(settings: Mapping[str, Any], config: Mapping[str, Any], tokenizer: Any) -> str:
    """A key of `_CLASSES`, or "" where tokenizer.json counts as it is."""
    model_type = str(config.get("model_type") or "")
    kind = _FIXED_CLASS.get(model_type, "")
    if model_type in _USUAL_CLASS:
        declared = settings.get("tokenizer_class") or config.get("tokenizer_class") or _USUAL_CLASS[model_type]
        kind = declared.removesuffix("Fast").removesuffix("Tokenizer")
    mislabelled = kind == "Llama" and is_byte_level(tokenizer)  # as DeepSeek's are
    return kind if kind in _CLASSES and isinstance(tokenizer.model, models.BPE) and not mislabelled else ""


def _rebuilt(saved: Any, kind: str, settings: Mapping[str, Any], names: Mapping[str, str]) -> Any:
    """The class's own tokenizer around the saved vocabulary, with no added tokens yet."""
    model, is_llama, prefix_space = saved.model, kind.endswith("Llama"), settings.get("add_prefix_space")
    model.dropout, model.ignore_merges, model.byte_fallback, model.fuse_unk = None, False, is_llama, is_llama
    model.unk_token = names.get("unk_token") if kind == "CodeLlama" else None
    tokenizer = Tokenizer(model)
    if saved.post_processor is not None:
        tokenizer.post_processor = saved.post_processor
    if is_llama:
        legacy = kind == "Llama" and settings.get("legacy")  # a space after each special token
        scheme = "never" if prefix_space is False else "always" if legacy else "first"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        strip = [decoders.Strip(" ", left=1)] if scheme != "never" or kind == "CodeLlama" else []
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        tokenizer.decoder = decoders.Sequence(steps)
        return tokenizer
    if kind != "GPT2":
        tokenizer.normalizer = normalizers.NFC()
    words = Regex(word_pattern(digits=1, marks=kind == "Qwen3_5"))
    splits = [pre_tokenizers.Split(words, "isolated")] if kind.startswith("Qwen") else []
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=not splits)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, bytewise])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _special_tokens(
    defaults: Mapping[str, str], settings: Mapping[str, Any], older: Mapping[str, Any]
) -> tuple[dict[str, Any], list[Any]]:
    """The special tokens with a name, and those without. `older` is special_tokens_map.json, which wins."""
    entries = {**dict.fromkeys(_STANDARD_NAMES), **defaults, **settings}
    entries |= {key: {**entry, "special": True} if isinstance(entry, dict) else entry for key, entry in older.items()}
    named = {key: entry for key, entry in entries.items() if key.endswith("_token") and isinstance(entry, str | dict)}
    extra: list[Any] = []
    for source in (settings, older):
        if isinstance(listed := source.get("extra_special_tokens") or [], dict):
            named |= listed
        else:
            extra += listed
    extra = extra or settings.get("additional_special_tokens") or older.get("additional_special_tokens") or []
    return {key: _token(entry) for key, entry in named.items() if entry}, [_token(entry) for entry in extra]


def _token(entry: str | Mapping[str, Any]) -> Any:
    """From a string, which is a special token, or a record."""
    if isinstance(entry, str):
        return AddedToken(entry, special=True)
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})
