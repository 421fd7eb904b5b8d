"""A checkpoint's own tokenizer and chat template."""

import re
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from nybble._checks import one_line, show, valid_text
from nybble.checkpoint import Checkpoint
from nybble.text.turns import ends_of_turn, is_harmony

if TYPE_CHECKING:
    from nybble.text.dialect import Dialect
    from nybble.text.grammar import Grammar, Vocabulary
    from nybble.text.markers import Markers
    from nybble.text.template import Message, Template

_LONGEST_TEMPLATES = 1_000_000  # characters
# GPT-2's alphabet: a visible Latin-1 character stands for its own byte, and U+0100 onwards for the other bytes.
_INVISIBLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
BYTE_OF = {chr(0x100 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte): byte for byte in range(256)}
_ALPHABET, _LATIN_1 = frozenset(BYTE_OF), str.maketrans(BYTE_OF)


class Text:
    def __init__(self, tokenizer: Any, special: Mapping[str, str], templates: Mapping[str, str]) -> None:
        """`special` has entries such as ``bos_token``. `templates` are named, and the usual one "default"."""
        from nybble.text.tokenizer import is_byte_level

        self._tokenizer, self.special, self._templates = tokenizer, special, templates
        self._byte_level = is_byte_level(tokenizer)
        self._byte_fallback = tokenizer.decoder is not None and tokenizer.decoder.decode(["<0x41>"]) == "A"
        self._vocabularies: dict[tuple[int, frozenset[int]], Vocabulary] = {}
        self._building = threading.Lock()
        self.whole_tokens: dict[
            int, str
        ] = {}  # those met so far that are the same whole characters wherever they stand

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> "Text | None":
        definition = checkpoint.text("tokenizer.json")
        ranks = checkpoint.text("tiktoken.model") if definition is None else None
        if definition is None and ranks is None:
            return None
        from nybble.text.tokenizer import read_tokenizer

        settings = checkpoint.json("tokenizer_config.json")
        if ranks is not None and settings.get("tokenizer_class") != "TikTokenTokenizer":
            return None  # how it splits words is in code that comes with the model, and Kimi's is the one known
        try:
            if definition is None:
                from nybble.text.tiktoken import tokenizer_json

                definition = tokenizer_json(ranks or "", settings)
            tokenizer, special = read_tokenizer(definition, settings, checkpoint)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"the tokenizer of {checkpoint.name} cannot be read: {one_line(error)}") from None
        return cls(tokenizer, special, _find_templates(checkpoint, settings))

    def stop_tokens(self) -> set[int]:
        names = [*ends_of_turn("".join(self._templates.values())), self.special.get("eos_token", "")]
        return {token for name in names if (token := self._tokenizer.token_to_id(name)) is not None}

    def encode(self, text: str) -> list[int]:
        """Markers count as markers. A text that starts with the BOS token does not get a second one."""
        (encoding,) = self._tokenizer.encode_batch([valid_text("prompt", text)])  # encode would hold the GIL
        ids: list[int] = encoding.ids
        return ids[1:] if encoding.special_tokens_mask[:2] == [1, 0] and ids[0] == ids[1] else ids

    def encode_bare(self, text: str) -> list[int]:
        """Without the tokens that the tokenizer adds to a prompt, such as BOS."""
        return list(self._tokenizer.encode_batch([valid_text("prompt", text)], add_special_tokens=False)[0].ids)

    def encode_chat(self, messages: Sequence[object], options: Mapping[str, Any]) -> list[int]:
        from nybble.text.template import checked_messages

        template, variables = self._with_variables(options)
        chat = checked_messages(messages)
        if is_harmony(template.source):
            from nybble.text.replies.harmony import unpacked

            chat = [unpacked(message) for message in chat]
        return self._markers.encode_chat(template, template.fit(chat, variables), variables)

    def render(self, messages: list["Message"], options: Mapping[str, Any]) -> str:
        """What the template makes of a chat. It is not for encoding, since its markers may be a user's."""
        template, variables = self._with_variables(options)
        return template.render(messages, variables)

    def quoted(self, value: object) -> str:
        """A value as JSON that stays text within an assistant's content."""
        return self._markers.quoted(value)

    def is_between_turns(self, token: int) -> bool:
        """Whether it is a marker that gives a chat its structure, and so no part of what anyone says."""
        return self._markers.is_between_turns(token)

    def open_turn(self, ids: Sequence[int]) -> str:
        """The end of a prompt, after the last marker that sets turns apart."""
        backwards = takewhile(lambda token: not self._markers.precedes_turn(token), reversed(ids))
        return self.decode(list(backwards)[::-1])

    @cached_property
    def dialect(self) -> "Dialect":
        """How this model writes tools, calls and reasoning."""
        from nybble.text.dialect import Dialect

        return Dialect(self, self._templates)

    def json_grammar(
        self, schema: Mapping[str, Any], prompt_ids: Sequence[int], vocab_size: int, stop_tokens: Collection[int]
    ) -> "Grammar":
        """The grammar of a reply that follows a JSON schema, after any reasoning that the prompt leaves room for.

        Raises ValueError for a schema that is invalid, unsupported or too large.
        """
        return cast("Grammar", self.dialect.grammar(prompt_ids, vocab_size, stop_tokens, json_schema=schema))

    def vocabulary(self, vocab_size: int, stop_tokens: Collection[int]) -> "Vocabulary":
        """The tokens as grammars see them. The first call is slow, so a server can make it ahead of any request."""
        from nybble.text.grammar import Vocabulary

        key = vocab_size, frozenset(stop_tokens)
        with self._building:
            if key not in self._vocabularies:
                before = self.encode("a")[-1:]
                texts = [
                    b"" if self.is_between_turns(token) else self.token_bytes(token, before)
                    for token in range(vocab_size)
                ]
                self._vocabularies[key] = Vocabulary(texts, key[1])
            return self._vocabularies[key]

    def decode(self, ids: list[int]) -> str:
        """Ids that only pad the model's vocabulary have no text."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def spelling(self, token: int) -> str | None:
        """The token as the vocabulary writes it, or None if it only pads the model's."""
        spelling: str | None = self._tokenizer.id_to_token(token)
        return spelling

    def raw_bytes(self, spelling: str) -> bytes | None:
        """What a token stands for, if that is bytes, which need not be whole characters."""
        if self._byte_level and _ALPHABET.issuperset(spelling):
            return spelling.translate(_LATIN_1).encode("latin-1")
        if self._byte_fallback and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return None

    def token_bytes(self, token: int, before: list[int]) -> bytes:
        """What a token adds to the text of those `before` it."""
        if (spelling := self.spelling(token)) is None:
            return b""
        if (data := self.raw_bytes(spelling)) is None:
            return self.decode([*before, token])[len(self.decode(before)) :].encode()
        if "\ufffd" not in (whole := data.decode(errors="replace")):
            self.whole_tokens[token] = whole
        return data

    def _with_variables(self, options: Mapping[str, Any]) -> tuple["Template", dict[str, Any]]:
        from nybble.text.template import Template, plain

        variables = {**self.special, **plain("template_options", options)}
        source = self._template(variables.pop("chat_template", None), variables.get("tools") is not None)
        return Template(source), variables

    def _template(self, name: object, has_tools: bool) -> str:
        if name is None:
            name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        elif not isinstance(name, str) or name not in self._templates:
            raise ValueError(f"chat_template is {show(name)}, but must be one of {show(list(self._templates))}")
        if not (source := self._templates.get(name)):
            lack = "has no chat template" if source is None else f"has an empty chat template, {show(name)}"
            raise ValueError(f"prompt is a chat, but the model {lack}; give it plain text (--raw)")
        if (length := sum(map(len, self._templates.values()))) > _LONGEST_TEMPLATES:
            raise ValueError(f"the chat templates have {length:,} characters, but the limit is {_LONGEST_TEMPLATES:,}")
        return source

    @cached_property
    def _markers(self) -> "Markers":
        from nybble.text.markers import Markers

        return Markers(self._tokenizer, self.special, self._templates.values())


def _find_templates(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> dict[str, str]:
    """Files of their own take the place of the templates in tokenizer_config.json."""
    named = sorted(checkpoint.folder.glob("additional_chat_templates/*.jinja"))
    files = {"default": "chat_template.jinja"} | {path.stem: f"{path.parent.name}/{path.name}" for path in named}
    templates = {name: source for name, file in files.items() if (source := checkpoint.text(file)) is not None}
    if "default" in templates:
        return templates
    entry = settings.get("chat_template") or checkpoint.json("chat_template.json").get("chat_template")
    if not entry and checkpoint.json("config.json").get("model_type") == "deepseek_v4":
        entry = Path(__file__).with_name("deepseek_v4.jinja").read_text(encoding="utf-8")
    return _templates(entry) | templates


def _templates(entry: Any) -> dict[str, str]:
    """One template, or named ones in a list or a dict."""
    if isinstance(entry, str):
        return {"default": entry}
    if isinstance(entry, dict):
        return {name: str(source) for name, source in entry.items()}
    try:
        return {item["name"]: str(item["template"]) for item in entry or ()}
    except (KeyError, TypeError):
        raise ValueError(f"chat_template is {show(entry)}, but must be a string or a list of named ones") from None
