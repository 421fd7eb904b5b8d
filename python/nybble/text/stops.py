"""The tokens that end a reply. No single file names them all, so the tokenizer and the chat template count too."""

from collections.abc import Mapping
from typing import Any

from nybble._checks import integer
from nybble.checkpoint import Checkpoint
from nybble.text import Text


def find_stop_tokens(
    config: Mapping[str, Any], checkpoint: Checkpoint | None, text: Text | None, vocab_size: int
) -> frozenset[int]:
    generation = checkpoint.json("generation_config.json") if checkpoint else {}
    sources: dict[str, Mapping[str, Any]] = {"generation_config": generation}
    if generation.get("eos_token_id") is None:  # or else it wins, as in transformers: a config's is often stale
        sources = {"config": config, "config.text_config": config.get("text_config") or {}}
    tokens = text.stop_tokens() if text else set()
    for name, source in sources.items():
        if (entry := source.get("eos_token_id")) is not None:
            entries = entry if isinstance(entry, list | tuple) else [entry]
            tokens.update(integer(f"{name}.eos_token_id", token, -1) for token in entries)  # some write -1 for none
    return frozenset(token for token in tokens if 0 <= token < vocab_size)
