"""What a step of the model takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nybble.frameworks import Array

PAGE_TOKENS = 64
MOST_HISTORY = 7  # tokens before a step that a layer can look at


@dataclass(frozen=True, eq=False)
class Cache:
    """Something that a layer remembers of each sequence. The engine keeps it in a pool.

    A "paged" cache has `shape` for each `ratio` tokens, in the dtype of the activations. That row lies in the page of
    the last of them, since a page is shared once its own tokens are known. A "state" has `shape` once, in float32.
    """

    kind: Literal["paged", "state"]
    shape: tuple[int, ...]
    window: int | None = None  # only so many last tokens are needed, so it has a pool whose old pages are freed
    ratio: int = 1

    @property
    def entry_shape(self) -> tuple[int, ...]:
        """Of a page, or of one sequence's state."""
        return (-(-PAGE_TOKENS // self.ratio), *self.shape) if self.kind == "paged" else self.shape


class Pages(NamedTuple):
    """Where a step's sequences lie in one pool of pages."""

    slots: Array  # [T]: page * PAGE_TOKENS + row, where each token's keys and values go
    table: Array  # [N, pages]


@dataclass(frozen=True)
class Batch:
    """T new tokens of N sequences, laid end to end. Indices are int32 arrays on the model's device.

    Tokens past the last offset are padding: their ids and positions are -1, and no cache sees them. So are
    sequences without tokens, whose state slot is -1.
    """

    tokens: Array  # [T]
    positions: Array  # [T], for the rotation
    outputs: Array  # the tokens whose logits are wanted
    offsets: Array  # [N + 1]: where each sequence's tokens start
    lengths: Array  # [N]: its cached tokens, including the new ones
    state_slots: Array  # [N]
    checkpoints: Array | None  # [N, 2]: a token of each, and a slot that also gets the recurrent state after it
    pages: Pages
    window_pages: Pages
    caches: Mapping[Cache, Array]  # [pages or slots, *entry_shape]
    dtype: str  # of activations: what the tensor cores take, or float32 on the CPU
    wide_dtype: str  # of those that may outgrow float16, which on a GPU are bfloat16
    layer_inputs: Array | None = None  # [T, layers, width], which a model with embeddings for each layer adds
    # [1, T], where one sequence verifies drafts: for each token, a slot that gets the recurrent state after it. All
    # start as copies of the first, which is the sequence's own.
    snapshots: Array | None = None
    token_lengths: Array | None = None  # [T]: with these, that sequence's length after each token, each attends alone
    history: Array | None = None  # [N, n]: the tokens before each sequence's, or those of `Architecture.history`

    def pages_of(self, cache: Cache) -> Pages:
        return self.window_pages if cache.window else self.pages

    @property
    def is_prefill(self) -> bool:
        return len(self.tokens) > len(self.lengths) and self.snapshots is None


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None  # below the size of the vocabulary
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0  # in [0, 2^64)

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
