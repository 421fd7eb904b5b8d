"""What the server's two processes say to each other. One speaks HTTP, and the other runs the engine.

In one process they would take turns at the GIL, and the GPU would wait for every request that is being parsed.
"""

import pickle
from array import array
from typing import Any, NamedTuple

from nybble.engine.loop import Statistics
from nybble.engine.options import Options
from nybble.engine.requests import Logprob

HEAD_BYTES = 8  # of a message, for its length


class Start(NamedTuple):
    """Requests to submit together, by their numbers."""

    requests: dict[int, tuple["array[int]", Options, int]]  # a prompt, its options without the grammar, and its limit
    grammars: dict[int, str]  # their sources


class Cancel(NamedTuple):
    number: int


class AskStatus(NamedTuple):
    pass


class Status(NamedTuple):
    statistics: Statistics
    fault: str


class Progress(NamedTuple):
    """What one request has gained since it was last reported."""

    number: int
    tokens: "array[int]"
    pieces: list[str]
    logprobs: list[Logprob]
    attributes: dict[str, Any]  # of `Request`, at its first token and at its end


ToEngine = Start | Cancel | AskStatus
FromEngine = list[Progress] | Status


def encoded(message: ToEngine | FromEngine) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(HEAD_BYTES) + data
