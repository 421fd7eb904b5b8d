"""What a chat needs beyond `Model.stream`: a switch for thinking, and forgetting turns when the context is full."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from nybble.engine.model import Model

_PROBE = {"role": "user", "content": "Why?"}
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # of Qwen and SmolLM3; of Granite

_Message = TypeVar("_Message", bound=Mapping[str, Any])


def thinking_options(model: Model, opening: Sequence[Mapping[str, Any]], think: bool | None) -> dict[str, bool]:
    """The template's variable that switches thinking on or off: the one that changes a prompt after `opening`."""
    if think is None:
        return {}
    probe = [*opening, _PROBE]
    for name in _THINKING_SWITCHES:
        on, off = (model.tokenize(probe, template_options={name: value}) for value in (True, False))
        if on != off:
            return {name: think}
    raise ValueError(
        f"this model's chat template has no switch for thinking (neither {' nor '.join(_THINKING_SWITCHES)} changes "
        "the prompt); leave out --think and --no-think"
    )


def check_opening(model: Model, opening: Sequence[Mapping[str, Any]], template_options: Mapping[str, Any]) -> None:
    """Raise now if no turn after `opening` could be answered, as when the model has no chat template."""
    model._request([*opening, _PROBE], {"max_tokens": 1, "template_options": template_options})


def fitted(
    model: Model, messages: list[_Message], max_tokens: int, options: Mapping[str, Any]
) -> tuple[list[_Message], int]:
    """`messages` less as few of the oldest turns as leaves room for a reply, and the most tokens of that reply.

    The room is `max_tokens`, or a quarter of the context if that is less. A turn is a message and its reply. A system
    message and the last one stay.
    """
    model._check_size(messages[-1:])
    limit, first = model._engine.context, int(messages[0]["role"] == "system")

    def without(turns: int) -> list[_Message]:
        return messages[:first] + messages[first + 2 * turns :]

    @cache
    def room(turns: int) -> int:
        return limit - len(model.tokenize(without(turns), template_options=options))

    def fits(turns: int) -> bool:
        return room(turns) >= min(max_tokens, max(limit // 4, 1))

    turns = 0 if fits(0) else bisect_left(range((len(messages) - first) // 2), True, key=fits)
    return without(turns), min(max_tokens, max(room(turns), 1))
