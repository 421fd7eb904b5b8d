"""A user's file of text or chats, to calibrate or to compare on."""

import json
import os
from pathlib import Path
from typing import Any

from nybble._checks import show, valid_text
from nybble.engine.arguments import token_ids
from nybble.text import Text
from nybble.text.template import checked_message

Document = str | list[dict[str, Any]]
"""Plain text, or the messages of a chat."""

_FORMS = '{"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}'


def read(option: str, path: str | Path) -> list[Document]:
    """One document of plain text, or one for each record of JSONL. It is read once, since it may be a pipe."""
    given = f"{option} is {str(path)!r}"
    try:
        text = Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")  # noqa: PTH111 (as in real_path)
    except OSError as error:
        raise ValueError(f"{given}, which cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{given}, which is not UTF-8 text (byte {error.start})") from None
    if "\0" in text:
        raise ValueError(f"{given}, which has NUL characters, as UTF-16 does; save it as UTF-8")
    lines = {f"line {number}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise ValueError(f"{given}, which is empty, but must have some text")
    whole, suffix = _parsed(text), Path(path).suffix.lower()
    is_json = suffix in (".json", ".jsonl", ".ndjson") if suffix else text.startswith('{"')  # a pipe has none
    items = whole if isinstance(whole, list) else [whole]
    if whole and ((is_json and len(lines) > 1) or _document(items[0]) is not None):
        records = {f"item {number}": record for number, record in enumerate(items, 1)}
    elif is_json or _document(_parsed(next(iter(lines.values())))) is not None:
        records = {place: _parsed(line) for place, line in lines.items()}
    else:
        return [text]
    documents = []
    for place, record in records.items():
        if (document := _document(record)) is None:
            raise ValueError(f"{given}, whose {place} is {show(lines.get(place, record))}, but must be {_FORMS}")
        name = f"{given}, whose {place}"
        valid_text(name, json.dumps(document, ensure_ascii=False))
        for number, message in enumerate(document if isinstance(document, list) else (), 1):
            checked_message(f"{name}, message {number}", message)
        documents += [document] if document else []
    if not documents:
        raise ValueError(f"{given}, whose records are all empty")
    return documents


def encode(document: Document, text: Text, vocab_size: int) -> list[int]:
    if isinstance(document, str):
        return token_ids("the text", text.encode(document), vocab_size)
    if not text._templates:
        raise ValueError('the file has chats, but the model has no chat template; give it records with "text"')
    return token_ids("the chat", text.encode_chat(document, {"add_generation_prompt": False}), vocab_size)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _document(record: object) -> Document | None:
    if not isinstance(record, dict):
        return None
    messages, text = record.get("messages"), record.get("text")
    if isinstance(messages, list) and all(isinstance(message, dict) and "role" in message for message in messages):
        return text if isinstance(text, str) and not messages else messages
    return text if isinstance(text, str) else None
