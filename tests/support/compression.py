"""Ragged batches for `compress_kv`, with each group pooled at once in float64."""

from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch

from nybble.ops import compression, norms
from support.cases import Case
from support.frameworks import BF16, normal

F32 = np.dtype(np.float32)


def native_call(module, function, *arguments, **options):
    """The arrays and integers that a public function hands to its op."""
    with mock.patch.object(module, "call", return_value=[None] * 3) as call:
        function(*arguments, **options)
    return call.call_args.args[1:]


@dataclass
class Sequences:
    """Whole sequences, of which `arguments` gives any stretches to the op. Pages are shuffled, with one to spare."""

    lengths: tuple
    dim: int = 24
    ratio: int = 4
    page_size: int = 16
    gated: bool = True
    overlap: bool = False
    rotated: int = 8
    dtype: np.dtype = BF16
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        width, count, pages = self.dim << self.overlap, len(self.lengths), -(-max(self.lengths) // self.page_size)
        self.x, self.gates = (normal(count, max(self.lengths), width, dtype=self.dtype, seed=seed) for seed in (0, 1))
        self.table = np.random.default_rng(0).permutation(count * pages + 1)[1:].astype(np.int32).reshape(count, -1)
        self.rows = max(self.page_size // self.ratio, 1)
        self.options = {
            "position_bias": normal(self.ratio, width, dtype=F32, seed=2) if self.gated else None,
            "norm_weight": 1 + normal(self.dim, dtype=F32, seed=3) / 4,
            "rotary": np.geomspace(1, 1e-3, self.rotated // 2, dtype=F32) if self.rotated else None,
            "adjacent_pairs": self.overlap,
            "eps": 0.01,
            **self.options,
        }

    def empty(self, slots=None):
        """A cache of zeros, and states that hold nonsense."""
        cache = np.zeros((self.table.size + 1, self.rows, self.dim), self.dtype)
        return cache, np.full((slots or len(self.lengths), 1 + self.overlap, 3, self.dim), np.nan, F32)

    def arguments(self, starts, ends, cache, state, padding=0, **options):
        def packed(rows):
            own = [each[start:end] for each, start, end in zip(rows, starts, ends, strict=True)]
            return np.concatenate([*own, np.full((padding, rows.shape[2]), np.nan, rows.dtype)])

        options = {"offsets": np.cumsum([0, *np.subtract(ends, starts)], dtype=np.int32), **self.options, **options}
        options |= {"gates": packed(self.gates) if self.gated else None, "overlap": self.overlap}
        arrays = packed(self.x), cache, state, self.table, np.int32(ends)
        sizes = {"ratio": self.ratio, "page_size": self.page_size}
        return native_call(compression, compression.compress_kv, *arrays, **sizes, **options)

    def slot(self, sequence, position):
        """Of the row that this token completes, or -1."""
        page = self.table[sequence, position // self.page_size]
        return -1 if (position + 1) % self.ratio else page * self.rows + position // self.ratio % self.rows

    def expected(self, ends=None):
        cache = np.zeros(((self.table.size + 1) * self.rows, self.dim))
        for i, end in enumerate(ends or self.lengths):
            for first in range(0, end - self.ratio + 1, self.ratio):
                cache[self.slot(i, first + self.ratio - 1)] = self._turned(self._pooled(i, first), first)
        return cache.reshape(-1, self.rows, self.dim)

    def _pooled(self, sequence, first):
        def window(rows, bias):
            own = rows[first : first + self.ratio].astype(float) + bias
            if not (self.overlap and first):
                return own[:, -self.dim :]
            before = rows[first - self.ratio : first].astype(float) + bias
            return np.vstack([before[:, : self.dim], own[:, self.dim :]])

        x, weight = window(self.x[sequence], 0), self.options["norm_weight"]
        weights = np.exp(window(self.gates[sequence], self.options["position_bias"])) if self.gated else None
        row = np.average(x, axis=0, weights=weights)
        return row if weight is None else row / np.sqrt(np.mean(row**2) + self.options["eps"]) * weight

    def _turned(self, row, position):
        pairs = np.arange(self.rotated // 2)
        a = self.dim - self.rotated + 2 * pairs if self.options["adjacent_pairs"] else pairs
        b = a + (1 if self.options["adjacent_pairs"] else len(pairs))
        if self.rotated:
            turned = (row[a] + 1j * row[b]) * np.exp(1j * position * self.options["rotary"].astype(float))
            row[a], row[b] = self.options.get("rotary_scale", 1) * np.array([turned.real, turned.imag])
        return row


def expected_layer_norm(x, weight=None, bias=None, eps=1e-5):
    x, weight, bias = (None if each is None else torch.from_numpy(each.astype(float)) for each in (x, weight, bias))
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps).numpy()


def compress_kv():
    batch = Sequences((9, 22), overlap=True)
    cache, state = batch.empty()
    arguments = batch.arguments((0, 0), batch.lengths, cache, np.zeros_like(state))
    return Case(*arguments, batch.expected(), lambda written, cache, state: cache, 5e-3)


def layer_norm():
    arrays = normal(5, 40), normal(40, seed=1), normal(40, seed=2)
    return Case(*native_call(norms, norms.layer_norm, *arrays), expected_layer_norm(*arrays), tolerance=5e-3)


CASES = {"compress_kv": compress_kv, "layer_norm": layer_norm}
