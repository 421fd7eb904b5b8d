"""Keeps the text in a chat from acting as markers, the tokens such as ``<|im_end|>`` that give a prompt its structure.

Before the template runs, the first character of each marker in the chat's own strings is swapped for a stand-in. So the
template does not see a marker there, and its result shows who wrote each one. Only the template's become marker tokens.
"""

import itertools
import json
import os.path
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from nybble._checks import valid_text
from nybble.text.sandbox import TemplateError
from nybble.text.template import Message, Template
from nybble.text.turns import HARMONY, ends_of_turn, is_harmony

# The markers of reasoning and of tool calls. A model writes these within its turn, and templates look for them there.
_WITHIN_A_TURN = re.compile(
    r'think|thought|reason|call|python_tag|tool.?sep|arg_?(s|key|value)|code|dsml|<\|channel>|<channel\|>|<\|"\|>',
    re.IGNORECASE,
)
# SmolLM3's template obeys "/think" and cuts it out, wherever it stands. Within a path or a word it is no switch.
_NO_SWITCH = r"(?<=\w)/(?=(?:no_)?think)|/(?=(?:no_)?think[./-]?\w)"
_BRACKETS = "<>[]|\uff5c"
_MOST_BRANCHINGS = 16  # in a row, within a pattern
_FIRST_STAND_IN = 0x1D800  # sign language symbols, and then other rare characters


class Markers:
    def __init__(self, tokenizer: Any, named: Mapping[str, str], templates: Iterable[str]) -> None:
        self._tokenizer, self._named = tokenizer, named
        added, sources = tokenizer.get_added_tokens_decoder(), "".join(templates)
        self._by_id = {i: t.content for i, t in added.items() if _is_marker(t, named.values(), sources)}
        markers = set(self._by_id.values())
        ends = {named.get("eos_token"), *ends_of_turn(sources)}
        allowed = {marker for marker in markers if _WITHIN_A_TURN.search(marker)} - ends
        # Harmony's are in the model's replies, but also make turns, so no message may keep them.
        written = allowed.union(HARMONY if is_harmony(sources) else ())
        self._between_turns = {i for i, marker in self._by_id.items() if marker not in written}
        self._before_turns = self._between_turns | {i for i, marker in self._by_id.items() if marker == HARMONY[0]}
        brackets = {c for marker in markers for c in marker if c in _BRACKETS}
        has_switch = "/no_think" in sources
        self._characters = sorted({marker[0] for marker in markers} | brackets | set("/" * has_switch))
        self._allowed = re.compile(f"({_any_of(allowed)})")
        starts = [f"{re.escape(c)}(?={_any_of(m[1:] for m in markers if m[0] == c)})" for c in self._characters]
        self._starts = re.compile("|".join(starts + [_NO_SWITCH] * has_switch) or _any_of([]))
        self._starts_and_brackets = re.compile(f"{_any_of(brackets)}|{self._starts.pattern}")
        self._unknown = {token.id for token in tokenizer.model.tokenize("\U0010fffd")} & self._by_id.keys()

    def encode_chat(self, template: Template, messages: list[Message], options: Mapping[str, Any]) -> list[int]:
        stand_ins = _stand_ins(self._characters, repr((template.source, messages, options)))

        def hidden(pattern: re.Pattern[str]) -> tuple[list[Message], dict[str, Any]]:
            def hide(text: str) -> str:
                return pattern.sub(lambda match: stand_ins[match[0]], text)

            return [self._hide_message(message, hide) for message in messages], {
                key: value if key in self._named else _hide_all(value, hide) for key, value in options.items()
            }

        def render(chat: tuple[list[Message], dict[str, Any]]) -> tuple[str, str]:
            """The prompt with its stand-ins, and without."""
            marked = template.render(*chat)
            for stand_in in stand_ins.values():
                marked = marked.replace(_escaped(stand_in), stand_in)  # by tojson(ensure_ascii=true)
            text = marked
            for character, stand_in in stand_ins.items():
                text = text.replace(stand_in, character)
            return marked, text

        chat = hidden(self._starts)
        marked, text = render(chat)
        # A template can also put a marker together from harmless strings, by joining them or by cutting a word out.
        # Hiding every bracket shows that too, provided that the template makes the same prompt of it.
        if (stricter := hidden(self._starts_and_brackets)) != chat:
            with suppress(TemplateError):
                marked_more, same = render(stricter)
                marked = marked_more if same == text else marked
        return self._encode(valid_text("prompt", text), marked)

    def is_between_turns(self, token: int) -> bool:
        """Whether it is a marker that only a template writes, or one that ends a reply."""
        return token in self._between_turns

    def precedes_turn(self, token: int) -> bool:
        """Whether what the prompt has of an open turn can start only after it."""
        return token in self._before_turns

    def quoted(self, value: object) -> str:
        """JSON for an assistant's content. The markers that would count there have their first character escaped."""

        def escape(match: re.Match[str]) -> str:
            return f"\\u{ord(match[0][0]):04x}{match[0][1:]}"

        text = json.dumps(value, ensure_ascii=False)
        return re.sub(r'"(?:[^"\\]|\\.)*"', lambda string: self._allowed.sub(escape, string[0]), text)

    def _hide_message(self, message: Message, hide: Callable[[str], str]) -> Message:
        """The assistant's content keeps the markers of reasoning and tool calls, as does a system prompt about them."""
        hidden: Message = _hide_all(message, hide)
        content = message.get("content")
        whole = "".join(part["text"] for part in content) if isinstance(content, list) else content or ""
        if message["role"] in ("assistant", "system", "developer"):
            whole = "".join(span if i % 2 else hide(span) for i, span in enumerate(self._allowed.split(whole)))
        else:
            whole = hide(whole)
        if isinstance(content, list):  # a marker may span parts
            letters = iter(whole)
            for part in hidden["content"]:
                part["text"] = "".join(itertools.islice(letters, len(part["text"])))
        elif content:
            hidden["content"] = whole
        return hidden | {"role": message["role"]} if message["role"].isidentifier() else hidden

    def _encode(self, text: str, marked: str) -> list[int]:
        """The ids of `text`, with a marker only where `marked` spells it out too."""
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)  # encode would hold the GIL
        ids: list[int] = encoding.ids
        real, forged = [], False
        for at, token in enumerate(ids):
            if marker := self._by_id.get(token):
                start, end = encoding.token_to_chars(at)
                if marker in marked[start:end]:
                    real.append((token, start, end))
                elif token not in self._unknown or marker in text[start:end]:
                    forged = True  # by the chat's text as it is, or once it has been normalized
        return self._without_markers.encode(text, real) if forged else ids

    @cached_property
    def _without_markers(self) -> "_WithoutMarkers":
        return _WithoutMarkers(self._tokenizer, self._by_id.keys() - self._unknown, self._by_id.keys())


class _WithoutMarkers:
    """A twin of the tokenizer that knows no markers. A secret word holds the place of each real one.

    Encoding the text between the markers piece by piece would not do: a tokenizer may add a space to the start of each.
    """

    def __init__(self, original: Any, respelled: Collection[int], markers: Collection[int]) -> None:
        self._respelled = respelled
        self._added = original.get_added_tokens_decoder()
        self._secret = secrets.token_hex(16)
        self._twin = twin = Tokenizer(original.model)  # which shares the vocabulary
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(original, step) is not None:
                setattr(twin, step, getattr(original, step))
        twin.encode_special_tokens = original.encode_special_tokens
        words = {i: token for i, token in self._added.items() if i not in markers}
        holders = {self._holder(token): token for token in self._added.values()}
        twin.add_tokens(list(words.values()))
        twin.add_tokens([AddedToken(h, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False) for h, t in holders.items()])
        self._word_ids = {twin.token_to_id(token.content): i for i, token in words.items()}

    def encode(self, text: str, markers: list[tuple[int, int, int]]) -> list[int]:
        """`markers` are the id, start and end of each real one."""
        pieces, done = [], 0
        for token, start, end in markers:
            pieces += [text[done:start], self._holder(self._added[token])]
            done = end
        (encoding,) = self._twin.encode_batch(["".join([*pieces, text[done:]])])
        ids, waiting = [], iter(markers)
        for token, spelling in zip(encoding.ids, encoding.tokens, strict=True):
            if self._secret in spelling:
                ids.append(next(waiting)[0])
            elif token in self._word_ids:
                ids.append(self._word_ids[token])
            elif token in self._respelled:  # the vocabulary itself has the marker, as a Unigram one may
                ids += [part.id for character in spelling for part in self._twin.model.tokenize(character)]
            else:
                ids.append(token)
        return ids

    def _holder(self, token: Any) -> str:
        return f"<{self._secret}{token.lstrip:d}{token.rstrip:d}>"


def _is_marker(token: Any, named: Collection[str], templates: str) -> bool:
    """Added tokens also include words, runs of spaces and HTML tags, which are text like any other."""
    text = token.content.strip()
    if token.special or token.content in named:
        return len(text) > 1
    if re.fullmatch(r"<[|\uff5c].+[|\uff5c]>", text):  # a template may build it from a role
        return True
    return bool(re.fullmatch(r"\W.*\W", text) and re.search(r"\w", text)) and text in templates


def _any_of(strings: Iterable[str], depth: int = 0) -> str:
    """A pattern for the longest of the strings that fits, which matches nothing if there are none.

    It is a tree of common prefixes, since Gemma 3 has 6,000 markers, and trying each one at every "<" would be slow.
    """
    ordered = sorted(strings, reverse=True)
    if len(ordered) < 2 or depth == _MOST_BRANCHINGS:
        return "|".join(map(re.escape, ordered)) if ordered else "(?!)"
    branches = []
    for _, alike in itertools.groupby(ordered, lambda string: string[:1]):
        prefix = os.path.commonprefix(group := list(alike))  # noqa: RUF071 (they are no paths)
        branches.append(f"{re.escape(prefix)}(?:{_any_of((string[len(prefix) :] for string in group), depth + 1)})")
    return "|".join(branches)


def _hide_all(value: Any, hide: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_hide_all(key, hide): _hide_all(item, hide) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_hide_all(item, hide) for item in value)
    return hide(value) if isinstance(value, str) else value


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]


def _stand_ins(characters: list[str], inputs: str) -> dict[str, str]:
    """Characters that the inputs do not use. They are printable, so that a template's ``string`` filter keeps them."""
    used = {*inputs, *re.findall(r"\\ud[89ab]..\\ud[c-f]..", inputs.replace("\\\\", "\\"))}
    rare = filter(str.isprintable, map(chr, range(_FIRST_STAND_IN, 0x110000)))
    stand_ins = dict(zip(characters, (c for c in rare if c not in used and _escaped(c) not in used), strict=False))
    if len(stand_ins) < len(characters):
        raise ValueError(f"prompt has every printable character from U+{_FIRST_STAND_IN:X} on, but must lack a few")
    return stand_ins
