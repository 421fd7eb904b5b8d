"""A chat that reads only what is new at each turn."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeVar

from nybble.engine import arguments
from nybble.engine.model import Model
from nybble.engine.sequence import Sequence as Caches
from nybble.engine.stream import Stream
from nybble.layers import Sampling

_NEXT_TURN = ({"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"})
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # of Qwen and SmolLM3; of Granite

_Message = TypeVar("_Message", bound=Mapping[str, Any])


def thinking_options(model: Model, opening: Sequence[Mapping[str, Any]], think: bool | None) -> dict[str, bool]:
    """The template's variable that switches thinking on or off: the one that changes a prompt after `opening`."""
    if think is None:
        return {}
    probe = [*opening, _NEXT_TURN[1]]
    for name in _THINKING_SWITCHES:
        on, off = (model.tokenize(probe, template_options={name: value}) for value in (True, False))
        if on != off:
            return {name: think}
    raise ValueError(
        f"this model's chat template has no switch for thinking (neither {' nor '.join(_THINKING_SWITCHES)} changes "
        "the prompt); leave out --think and --no-think"
    )


class Conversation:
    """Streams replies to a growing list of messages. Its logits differ from `Model.stream`'s only by rounding.

    A recurrent state cannot be rewound, and the next prompt need not start with this one and its reply: a template may
    drop the thoughts of earlier turns, and a reply's text may split into other tokens than those that made it. So two
    sequences are kept: one that ends with the reply, and a snapshot from before the place where the prompts can part.
    """

    def __init__(self, model: Model, template_options: Mapping[str, Any] | None = None) -> None:
        self._model, self._options = model, template_options or {}
        self._snapshot: Caches | None = None
        self._latest: Caches | None = None
        self._stream: Stream | None = None
        self.length = 0  # of the last prompt
        self.reused = 0  # its tokens that did not have to be read

    def check(self, opening: Sequence[Mapping[str, Any]]) -> None:
        """Raise now if no turn after `opening` could be answered, as when the model has no chat template."""
        self._model._room_for_reply(self._tokenize([*opening, _NEXT_TURN[1]]), 1)

    def fitted(self, messages: list[_Message], max_tokens: int) -> list[_Message]:
        """`messages` less as few of the oldest turns as leaves room for a reply. A system message and the last stay.

        The room is `max_tokens`, or a quarter of the context if that is less. A turn is a message and its reply.
        """
        limit, first = self._model._architecture.max_positions, int(messages[0]["role"] == "system")

        def without(turns: int) -> list[_Message]:
            return messages[:first] + messages[first + 2 * turns :]

        def fits(turns: int) -> bool:
            return len(self._tokenize(without(turns))) + min(max_tokens, max(limit // 4, 1)) <= limit

        if fits(0):
            return messages
        kept = without(bisect_left(range((len(messages) - first) // 2), True, key=fits))
        self._model._room_for_reply(self._tokenize(kept), max_tokens)  # raises if the last message alone is too long
        return kept

    def stream(
        self, messages: Sequence[Mapping[str, Any]], max_tokens: int, sampling: Sampling, stops: tuple[str, ...]
    ) -> Stream:
        """Takes checked options, and closes the previous stream."""
        if self._stream:
            self._stream.close()  # until then, a GPU may still be adding to the latest sequence
        sampling = arguments.sampling(self._model._architecture.vocab_size, **asdict(sampling))  # top_k may exceed it
        ids = self._tokenize(messages)
        count = self._model._room_for_reply(ids, max_tokens)
        sequence = self._prefill(ids, len(ids) + count, self._lasting(messages, ids))
        self.length, self._stream = len(ids), self._model._continue(sequence, ids, count, sampling, stops)
        return self._stream

    def _tokenize(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        return self._model.tokenize(messages, template_options={**self._options, **options})

    def _prefill(self, ids: list[int], capacity: int, lasting: int) -> Caches:
        sequence, self._latest = self._resumed(ids, capacity), None
        self.reused = len(sequence.tokens)
        if lasting > self.reused:
            self._snapshot = None  # frees its memory first
            sequence.append(ids[self.reused : lasting], False)
            self._snapshot = sequence.copy(lasting)
        sequence.append(ids[len(sequence.tokens) :], False)
        self._latest = sequence
        return sequence

    def _resumed(self, ids: list[int], capacity: int) -> Caches:
        """A new sequence that holds as many of `ids` as have been read before, but not all."""
        for kept in (self._latest, self._snapshot):
            if kept and _shared(kept.tokens, ids) == len(kept.tokens) < len(ids):
                return kept.copy(capacity)
        return self._model._backend.sequence(capacity)

    def _lasting(self, messages: Sequence[Mapping[str, Any]], ids: list[int]) -> int:
        """How many of `ids`, short of the last, will also begin the next prompt, whatever the reply is."""
        count = len(ids) - 1
        for probe, options in ((messages, {"add_generation_prompt": False}), ([*messages, *_NEXT_TURN], {})):
            with suppress(ValueError):  # a template may refuse it; a wrong guess costs only time
                count = min(count, _shared(self._tokenize(probe, **options), ids))
        return count


def _shared(a: list[int], b: list[int]) -> int:
    """The length of their common prefix."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
