"""Kimi's tokenizer, which ships as tiktoken.model: on each line a token's bytes in base64, and its rank."""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken

from nybble.text import BYTE_OF
from nybble.text.gguf import SPLITTINGS, byte_level

_SPELLING = {byte: character for character, byte in BYTE_OF.items()}
_LONGEST_TOKEN, _MOST_RESERVED = 1024, 4096  # bytes, and ids


def tokenizer_json(ranks: str, settings: Mapping[str, Any]) -> str:
    """tiktoken lists no merges: of all neighbours that make a token, it joins those whose token has the lowest rank."""
    entries = sorted((int(rank), b64decode(data)) for data, rank in map(str.split, filter(None, ranks.splitlines())))
    if (longest := max(len(data) for _, data in entries)) > _LONGEST_TOKEN:
        raise ValueError(f"it has a token of {longest} bytes, but the limit is {_LONGEST_TOKEN}")
    vocabulary = {data.decode("latin-1").translate(_SPELLING): rank for rank, data in entries}
    merges = [
        (token[:cut], token[cut:])
        for token in vocabulary
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    named = {int(i): entry["content"] for i, entry in (settings.get("added_tokens_decoder") or {}).items()}
    ids = range(len(entries), max(named, default=0) + 1)
    if len(ids) > _MOST_RESERVED:
        raise ValueError(f"it adds a token with the id {ids[-1]}, but tiktoken.model has only {len(entries)}")
    added = {named.get(i, f"<|reserved_token_{i}|>"): i for i in ids}
    tokenizer = byte_level(vocabulary | added, merges, SPLITTINGS["kimi-k2"])
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in added])
    return str(tokenizer.to_str())
