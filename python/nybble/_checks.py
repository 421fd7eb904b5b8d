"""Checks of plain values, whose errors name the argument, what came and what is needed."""

import re
import reprlib
from numbers import Integral, Real

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60


def show(value: object) -> str:
    """A value as one short line, however large it is."""
    return one_line(_SHORT.repr(value))


def one_line(message: object) -> str:
    return " ".join(str(message).split())


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {show(value)}, but must be an integer")
    if int(value) < low or (high is not None and int(value) > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} is {show(int(value))}, but must be {bounds}")
    return int(value)


def number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """A real number from `low` (or `above` it) to `high`, which NaN never is."""
    if isinstance(value, bool) or not isinstance(value, (float, Real)):  # the first is many times quicker to check
        raise TypeError(f"{name} is {show(value)}, but must be a number")
    if not value <= high or value < low or (above and value == low):
        bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} is {show(value)}, but must be {bounds}")
    return float(value)


def gpu_index(name: str, device: object) -> int | None:
    """The GPU that a device's name asks for, which is 0 for "auto", or None for the CPU."""
    needed = f"{name} is {show(device)}, but must be 'auto', 'cpu', 'cuda' or 'cuda:N'"
    if not isinstance(device, str):
        raise TypeError(needed)
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", device)):
        raise ValueError(needed)
    return None if device == "cpu" else int(match[1] or 0)


class NonFiniteLogitsError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("the model produced NaN or infinite logits; check its weights, and reset the context")


def valid_text(name: str, text: str) -> str:
    """A Python string can hold half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has {text[error.start]!r}, but must be valid Unicode text") from None
    return text
