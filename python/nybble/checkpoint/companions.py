"""The files beside a model's weights that a copy of it needs: those that decide its prompts, and its license."""

import re
import shutil
from pathlib import Path

from nybble.checkpoint import Checkpoint
from nybble.checkpoint.files import is_present
from nybble.checkpoint.gguf_source import without_host

_TEMPLATES = "additional_chat_templates"
# These are asked for by name, so they also come from a mirror that cannot list its files.
_NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tiktoken.model", "tekken.json", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    *("LICENSE", "LICENSE.txt", "NOTICE"),
)
# Named templates, tokenizers for particular versions of a library, and a tokenizer's own code and vocabulary.
_PATTERN = re.compile(
    rf"{_TEMPLATES}/[^/]+\.jinja|tokenizer\.[\d.]+\.json|tokenizer\.model\.\w+|tokenization_\w+\.py|[\w.-]+\.tiktoken"
)


def fetch(checkpoint: Checkpoint) -> None:
    """Of a model from the hub. Loading it brings only the files that nybble itself reads."""
    if checkpoint._on_hub:
        from nybble.checkpoint import hub

        for name in _NAMES:
            checkpoint._has(name)
        for name in filter(_PATTERN.fullmatch, hub.listing(without_host(checkpoint.name))):
            checkpoint._has(name)


def find(folder: Path) -> list[str]:
    paths = [*folder.iterdir(), *(folder / _TEMPLATES).glob("*")]
    names = sorted(path.relative_to(folder).as_posix() for path in paths)
    return [name for name in names if (name in _NAMES or _PATTERN.fullmatch(name)) and is_present(folder / name)]


def copy(names: list[str], source: Path, target: Path) -> None:
    for name in names:
        if (source / name).is_file():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)
