"""From config.json to an `Architecture`. A new architecture is one short file, and its name in an import here."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from nybble._checks import show
from nybble.layers import Architecture
from nybble.models import granite, llama, qwen3, qwen3_5, smollm3  # noqa: F401 - each registers itself
from nybble.models.config import Config
from nybble.models.decoder import EMBEDDING, HEAD, Decoder, refuse_unsupported
from nybble.models.registry import FAMILIES

_PREFIXES = ("model.", "model.language_model.", "language_model.", "")
# Some releases of transformers add "language_model." again each time that they save a Qwen3.5.
_REPEATED_PREFIX = re.compile(r"(model\.)*(language_model\.)*")
_MOVED_HEAD = re.compile(r"((language_)?model\.)+lm_head\.weight")
_MLX_PREFIX = "language_model.model."


def describe(config: Mapping[str, Any], names: Collection[str] = ()) -> Architecture:
    """The text model of `config`, with its tensors named as they are among a checkpoint's `names`."""
    top = Config(config)
    top.get("model_type")
    describe_decoder = FAMILIES[top.choice("model_type", *FAMILIES)].describe
    _check_classes(top)
    top.refuse("settings that depend on the version of transformers", "configuration_files")
    text = top.section("text_config") or top
    for level in (top, text):
        refuse_unsupported(level)

    # Re-saved configs can disagree with themselves about the tie, and then the tensors decide.
    flags = {level.flag("tie_word_embeddings") for level in (top, text) if "tie_word_embeddings" in level}
    tied = True in flags and (False not in flags or HEAD not in names)
    return describe_decoder(Decoder(text, _prefix(names), tied, names))


def _check_classes(config: Config) -> None:
    """Classifiers and models with their own code keep the model_type of what they were made from."""
    classes = config.get("architectures", [])
    known = dict.fromkeys(name for family in FAMILIES.values() for name in family.classes)
    if not isinstance(classes, list | tuple) or any(
        str(name).replace("LLaMA", "Llama") not in known for name in classes
    ):
        raise ValueError(f"config.architectures is {show(classes)}, but nybble supports only {', '.join(known)}")


def _prefix(names: Collection[str]) -> str:
    if _MLX_PREFIX + EMBEDDING in names:
        raise ValueError(f"the tensors are named {_MLX_PREFIX}*, as in MLX exports, which alter them; use the original")
    found = sorted((name.removesuffix(EMBEDDING) for name in names if name.endswith(EMBEDDING)), key=len)
    usable = [prefix for prefix in _PREFIXES if prefix in found] or list(filter(_REPEATED_PREFIX.fullmatch, found))
    if found and not usable:
        raise ValueError(f"the tensors' names start with {show(found[0])}, but must start with 'model.'; rename them")
    if HEAD not in names and (head := next((name for name in names if _MOVED_HEAD.fullmatch(name)), None)):
        raise ValueError(f"the head is named {show(head)}, but must be named {HEAD!r}; rename it")
    return (usable or _PREFIXES)[0]
