"""Grammars, which say at each step of a reply what tokens may come next. llguidance does the matching.

A grammar is about text, as the parsers in `replies` are. So a marker that a model writes within its turn, such as
``</think>``, counts as its letters, and it makes no difference whether a vocabulary has a token for it.
"""

import json
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask
from numpy.typing import NDArray

from nybble._checks import one_line
from nybble.text.schemas import excess, with_sound_bounds

TEXT = "/(?s:.*)/"
COMMA, COLON = "/, ?/", "/: ?/"

_T = TypeVar("_T")

_LONGEST_GRAMMAR = 8_000_000  # characters
_STACK = 256 << 20  # of addresses. Each level of a schema touches about 5 KiB
# JSON is written on one line, so that no reply can trail into whitespace.
_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": COMMA[1:-1],
    "key_separator": COLON[1:-1],
    "json_allow_general_unicode_escapes": True,
}
# Forcing would have llguidance call the tokenizer, in Python, in the middle of a step.
_OPTIONS = '%llguidance {"no_forcing": true}'
# With llguidance's defaults, 1,000 optional properties or tools would fail in the middle of a reply.
_LIMITS = LLParserLimits(
    max_items_in_row=10_000, step_max_items=200_000, step_lexer_fuel=1_000_000, verbose_errors=False
)
_NOISE = re.compile(
    r"^at \d+\(\d+\): |failed to compile JSON schema: |(\n *\d+ \||<non-verbose|<backtrace| Enable ').*", re.DOTALL
)

_stack_size = threading.Lock()


class Vocabulary:
    """A model's tokens, as llguidance needs them. It is slow to build, and serves any number of grammars."""

    def __init__(self, texts: Sequence[bytes], stop_tokens: Collection[int]) -> None:
        """`texts` has an entry for each logit. An empty one is never allowed, unless it is a stop token's."""
        if not stop_tokens:
            raise ValueError("the model has no stop token, but a reply that follows a grammar needs one to end with")
        stops = sorted(stop_tokens)
        tokens = [b"\xff<stop>" if token in stop_tokens else text for token, text in enumerate(texts)]
        self.tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(tokens, stops[0])), eos_token=stops)


class _Tokens(NamedTuple):
    """What llguidance asks of a tokenizer. A first byte of 0xFF, which no UTF-8 has, keeps a token from being text."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        """Only forcing has a use for the tokens of a text."""
        return []


class Rules:
    """A grammar that is being written, in llguidance's dialect of Lark. Each method returns a name to refer to."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._declared: dict[str, str] = {}
        self._length = 0

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def declare(self) -> str:
        """A rule that `define` gives its body later, so that it can be recursive."""
        self._declared[name := f"declared_{len(self._declared)}"] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._declared[name] = self.rule(body)

    def terminal(self, body: str) -> str:
        """Terminals are matched greedily and without going back: while a longer one fits, a shorter one is lost."""
        return self._define("TERMINAL", body)

    def json(self, schema: Mapping[str, Any]) -> str:
        if reason := excess(schema):
            raise ValueError(f"the schema cannot be enforced: {reason}")
        return self.rule(_json(schema))

    def text_without(self, *words: str) -> str:
        return self.terminal(f"{TEXT} & ~({TEXT} {any_of(words)} {TEXT})")

    def source(self, start: str) -> str:
        bodies = {"start": start} | {name: body for body, name in self._names.items()} | self._declared
        return "\n".join([_OPTIONS, *(f"{name}: {body}" for name, body in bodies.items())])

    def _define(self, kind: str, body: str) -> str:
        if body not in self._names:
            self._length += len(body)
            if self._length > _LONGEST_GRAMMAR:
                raise ValueError(f"the schemas make a grammar past the limit of {_LONGEST_GRAMMAR:,} characters")
            self._names[body] = f"{kind}_{len(self._names)}"
        return self._names[body]


class Grammar:
    """A compiled grammar. It never changes, so any number of requests and threads may share it."""

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        """Raises ValueError if `source`, which `Rules` wrote, cannot be compiled or allows no reply."""
        self.source = source
        self._start = _with_deep_stack(lambda: LLMatcher(vocabulary.tokenizer, source, log_level=0, limits=_LIMITS))
        self._start.compute_bitmask()
        if self._start.is_error():
            raise ValueError(f"the schema cannot be enforced: {_reason(self._start.get_error())}")

    def matcher(self) -> "Matcher":
        """A new matcher, at the start of a reply."""
        return Matcher(self._start.deep_copy())


class Matcher:
    """One reply's place in a grammar. Call `fill`, sample a token that it allows, `advance`, and so on.

    Both raise RuntimeError if the matcher has failed, which is for good: it was given a token that it did not allow,
    or a step went past llguidance's limits on work. One thread at a time may use it.
    """

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def fill(self, mask: NDArray[np.int32]) -> None:
        """Writes a contiguous row of ``ceil(vocab_size / 32)`` words: bit ``t % 32`` of word ``t // 32`` allows t.

        Stop tokens are allowed only where the reply may end. Once the grammar is complete, nothing else is.
        """
        fill_next_token_bitmask(self._matcher, mask[None])
        self._check()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RuntimeError(f"the reply cannot follow its grammar: {_reason(self._matcher.get_error())}")


def objection(schema: Mapping[str, Any]) -> str:
    """Why a schema cannot be enforced, or "" if it can."""
    if reason := excess(schema):
        return reason
    source = f"start: {_json(schema)}"
    failed, messages = _with_deep_stack(lambda: LLMatcher.validate_grammar_with_warnings(source, limits=_LIMITS))
    return _reason(messages[0]) if failed else ""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def any_of(words: Collection[str]) -> str:
    return f"({' | '.join(map(literal, words))})"


def _json(schema: Mapping[str, Any]) -> str:
    own = with_sound_bounds(schema) | {"x-guidance": _LAYOUT}  # a schema's own options could loosen it
    return f"%json {json.dumps(own)}"


def _with_deep_stack(work: Callable[[], _T]) -> _T:
    """llguidance compiles by recursion. The caller may have 2 MiB of stack, and running out ends the process."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_size:
            usual = threading.stack_size(_STACK)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _reason(message: str) -> str:
    """llguidance's message, without what it says of its options and of a grammar that the caller has never seen."""
    return one_line(_NOISE.sub("", message)).replace("NoExtensionBias", "nothing can follow it")[:250]
