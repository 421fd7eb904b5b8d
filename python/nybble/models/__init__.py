"""From config.json to an `Architecture`. A new architecture is one short file, and its name in an import here."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from nybble._checks import show
from nybble.layers import Architecture
from nybble.models import (  # noqa: F401 - each registers itself
    deepseek_v3,
    deepseek_v4,
    gemma,
    gemma4,
    glm4_moe,
    glm5_next,
    gpt_oss,
    granite,
    kimi_linear,
    llama,
    minimax_m2,
    mistral,
    olmo,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_next,
    qwen4,
    smollm3,
)
from nybble.models.config import Config
from nybble.models.decoder import EMBEDDING, HEAD, NESTED_PREFIX, Decoder, head_beside, refuse_unsupported
from nybble.models.registry import FAMILIES, Family

_PREFIXES = ("model.", "model.language_model.", "language_model.", "")
# Some releases of transformers add "language_model." again each time that they save a Qwen3.5.
_REPEATED_PREFIX = re.compile(r"(model\.)*(language_model\.)*")
_MOVED_HEAD = re.compile(r"((language_)?model\.)+lm_head\.weight")
_NESTING = ("gemma3", "mistral3")  # transformers saves these with NESTED_PREFIX; other families get it only from MLX


def describe(config: Mapping[str, Any], names: Collection[str] = ()) -> Architecture:
    """The text model of `config`, with its tensors named as they are among a checkpoint's `names`."""
    top = Config(config)
    family = _family(top)
    top.refuse("settings that depend on the version of transformers", "configuration_files")
    text, prefix = top.section("text_config") or top, _prefix(names, config["model_type"])

    # Re-saved configs can disagree with themselves about the tie, and then the tensors decide.
    flags = {level.flag("tie_word_embeddings") for level in (top, text) if "tie_word_embeddings" in level}
    tied = True in flags and (False not in flags or head_beside(prefix + EMBEDDING) not in names)
    architecture = family.describe(Decoder(text, prefix, tied if flags else None, names))
    for level in (top, text):
        refuse_unsupported(level)
    return architecture


def _family(config: Config) -> Family:
    """Classifiers and models with their own code keep the model_type of what they were made from."""
    kind, classes = config.get("model_type"), config.get("architectures", [])
    if "deepseekv41" in f"{kind} {classes}".lower().replace("_", ""):
        raise ValueError("the model is DeepSeek-V4.1, whose layers differ from V4's; nybble supports only V4")
    if not isinstance(kind, str) or kind not in FAMILIES:
        known = ", ".join(sorted(name for name in FAMILIES if not name.endswith("_text")))
        raise ValueError(f"config.model_type is {show(kind)}, but nybble supports only {known}")
    known_classes = {name for family in FAMILIES.values() for name in family.classes}
    if (
        not isinstance(classes, list | tuple)
        or {str(name).replace("LLaMA", "Llama") for name in classes} - known_classes
    ):
        own = " and ".join(FAMILIES[kind].classes)
        raise ValueError(f"config.architectures is {show(classes)}, but for {kind} nybble supports only {own}")
    return FAMILIES[kind]


def _prefix(names: Collection[str], model_type: str) -> str:
    if NESTED_PREFIX + EMBEDDING in names:
        if model_type in _NESTING:
            return NESTED_PREFIX
        raise ValueError(
            f"the tensors are named {NESTED_PREFIX}*, as in MLX exports, which alter them; use the original"
        )
    found = sorted((name.removesuffix(EMBEDDING) for name in names if name.endswith(EMBEDDING)), key=len)
    usable = [prefix for prefix in _PREFIXES if prefix in found] or list(filter(_REPEATED_PREFIX.fullmatch, found))
    if found and not usable:
        raise ValueError(f"the tensors' names start with {show(found[0])}, but must start with 'model.'; rename them")
    if HEAD not in names and (head := next((name for name in names if _MOVED_HEAD.fullmatch(name)), None)):
        raise ValueError(f"the head is named {show(head)}, but must be named {HEAD!r}; rename it")
    return (usable or _PREFIXES)[0]
