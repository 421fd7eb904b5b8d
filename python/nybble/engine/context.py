"""One sequence of tokens and the caches that go with it."""

import os
import threading
from collections.abc import Iterable
from contextlib import closing
from typing import NoReturn

import numpy as np

from nybble import frameworks
from nybble._checks import NonFiniteLogitsError, integer
from nybble.engine import arguments
from nybble.engine.sequence import Sequence
from nybble.frameworks import Array


class Context:
    """One sequence's caches and scratch, made by `Model.context`.

    Calls block, and calls from several threads take turns. A call with a bad argument changes nothing.
    """

    def __init__(self, sequence: Sequence, capacity: int, vocab_size: int, stop_tokens: frozenset[int]) -> None:
        self._sequence = sequence
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._stop_tokens = stop_tokens
        self._lock, self._pid = threading.Lock(), os.getpid()

    def __len__(self) -> int:
        return len(self._sequence.tokens)

    def __repr__(self) -> str:
        return f"<nybble.Context with {len(self)} of {self._capacity} tokens>"

    def prefill(self, tokens: Iterable[int] | Array, *, all_logits: bool = False) -> Array:
        """Append `tokens`, and return the float32 logits after the last, ``[V]``, or after each, ``[T, V]``.

        The logits are a new array of the kind of `tokens`, and NumPy's for a list.
        """
        ids = arguments.token_ids("tokens", tokens, self._vocab_size)
        if not ids:
            raise ValueError("tokens is empty, but must hold at least one token")
        return self._append(ids, bool(all_logits), tokens)

    def step(self, token: int | Array) -> Array:
        """Append one token and return the logits after it, ``[V]``."""
        return self._append([arguments.token_id("token", token, self._vocab_size)], False, token)

    def decode(
        self,
        n: int,
        *,
        stop_tokens: Iterable[int] | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> list[int]:
        """Sample from the last logits and append, up to `n` times. On a GPU this is one launch.

        It ends early at the capacity, or after a stop token, which is appended and returned like the others.
        `stop_tokens` defaults to the model's own; ``()`` means none. The other options are those of `Model.generate`.
        """
        n = integer("n", n, 0)
        filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        sampling = arguments.sampling(
            self._vocab_size, filters | {"repetition_penalty": repetition_penalty, "seed": seed}
        )
        stops = arguments.stop_tokens(stop_tokens, self._vocab_size, self._stop_tokens)
        with self._turn():
            if not len(self):
                raise ValueError("the context is empty, but decode needs logits to sample from; call prefill first")
            self._sequence.check()
            n = min(n, self._capacity - len(self))
            if n == 0:
                return []
            with closing(self._sequence.decode(n, sampling, stops)) as drawn:
                tokens = list(drawn)
            self._sequence.check()
            return tokens

    def reset(self) -> None:
        """Forget every token."""
        with self._turn():
            self._sequence.reset()

    def copy(self) -> "Context":
        """An independent context with the same tokens, caches and capacity."""
        with self._turn():
            return Context(self._sequence.copy(), self._capacity, self._vocab_size, self._stop_tokens)

    def __copy__(self) -> "Context":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "Context":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Context cannot be pickled; keep its tokens, and prefill another with them")

    def _turn(self) -> threading.Lock:
        if self._pid != os.getpid() and self._lock.locked():  # by a thread that this process does not have
            raise RuntimeError("this process was forked while the context was in use; make another")
        self._pid = os.getpid()
        return self._lock

    def _append(self, ids: list[int], all_logits: bool, kind: object) -> Array:
        with self._turn():
            if len(self) + len(ids) > self._capacity:
                raise ValueError(
                    f"cannot append {len(ids)} tokens: the context holds {len(self)}, and its capacity is "
                    f"{self._capacity}"
                )
            self._sequence.check()
            logits = self._sequence.append(ids, all_logits)
            self._sequence.check()
        if not all(np.isfinite(row).all() for row in logits.reshape(-1, logits.shape[-1])):
            raise NonFiniteLogitsError
        foreign = frameworks.is_array(kind) and not isinstance(kind, np.ndarray)
        return frameworks.like(logits, kind) if foreign else logits
