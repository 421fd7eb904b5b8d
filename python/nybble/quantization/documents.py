"""A user's file of text or chats, to calibrate or to compare on."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nybble._checks import show, valid_text
from nybble.engine.arguments import token_ids
from nybble.text import Text
from nybble.text.template import checked_message

Document = str | list[dict[str, Any]]
"""Plain text, or the messages of a chat."""

_FORMS = '{"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}'
_OPENING, _NOT_SPACE = re.compile(r'\s*(\[\s*)?\{\s*"'), re.compile(r"\S")


class _PlacedChat(list[dict[str, Any]]):
    """One that knows where it is in its file, since a template may refuse it much later."""

    def __init__(self, messages: list[dict[str, Any]], place: str) -> None:
        super().__init__(messages)
        self.place = place


def read(option: str, path: str | Path) -> list[Document]:
    """One document of plain text, or one for each JSON record. It is read once, since it may be a pipe."""
    given = f"{option} is {str(path)!r}"
    try:
        text = Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")  # noqa: PTH111 (as in real_path)
    except OSError as error:
        raise ValueError(f"{given}, which cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{given}, which is not UTF-8 text (byte {error.start})") from None
    if "\0" in text:
        raise ValueError(f"{given}, which has NUL characters, as UTF-16 does; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{given}, which is empty, but must have some text")
    if not _has_records(text, Path(path).suffix.lower()):
        return [text]
    documents = list[Document]()
    for place, record in _records(text, given):
        if (document := _document(record)) is None:
            raise ValueError(f"{place} is {show(record)}, but must be {_FORMS}")
        valid_text(place, json.dumps(document, ensure_ascii=False))
        if isinstance(document, list):
            document = _PlacedChat(document, place)
            for number, message in enumerate(document, 1):
                checked_message(f"{place}, message {number}", message)
        documents += [document] if document else []
    if not documents:
        raise ValueError(f"{given}, whose records are all empty")
    return documents


def encode(document: Document, text: Text, vocab_size: int) -> list[int]:
    if isinstance(document, str):
        return token_ids("the text", text.encode(document), vocab_size)
    if not text._templates:
        raise ValueError('the file has chats, but the model has no chat template; give it records with "text"')
    try:
        return token_ids("the chat", text.encode_chat(document, {"add_generation_prompt": False}), vocab_size)
    except ValueError as error:
        if isinstance(document, _PlacedChat):
            error.args = (f"{document.place} does not suit the model: {error}",)
        raise


def _has_records(text: str, suffix: str) -> bool:
    if suffix in (".json", ".jsonl", ".ndjson") if suffix else _OPENING.match(text):  # a pipe has no suffix
        return True
    with suppress(ValueError, StopIteration):
        return _document(next(_records(text, ""))[1]) is not None
    return False


def _records(text: str, given: str) -> Iterator[tuple[str, object]]:
    """JSON values one after another, or an array's items, each with the words for its place."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{given}, whose line {error.lineno} is not valid JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError(f"{given}, whose line {line} is nested too deeply") from None
        if isinstance(value, list):
            yield from ((f"{given}, whose item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{given}, whose line {line}", value


def _document(record: object) -> Document | None:
    if not isinstance(record, dict):
        return None
    messages, text = record.get("messages"), record.get("text")
    if isinstance(messages, list) and all(isinstance(message, dict) and "role" in message for message in messages):
        return text if isinstance(text, str) and not messages else messages
    return text if isinstance(text, str) else None
