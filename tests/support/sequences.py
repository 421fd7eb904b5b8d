"""Inputs and independent oracles for attention, the delta rule and the causal filter.

The oracles take NumPy arrays and the ops' own arguments, with or without a batch axis.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nybble
from support.frameworks import BF16, error, normal


def exact(array):
    return torch.from_numpy(np.array(array, np.float64))


def attention_inputs(queries, keys, dim, *, kv_heads=2, group=3, batch=(), dtype=BF16, seed=0):
    """q is large enough for a few keys to stand out."""
    q = (2 * normal(*batch, queries, kv_heads * group, dim, dtype=np.float32, seed=seed)).astype(dtype)
    return [q, *(normal(*batch, keys, kv_heads, dim, dtype=dtype, seed=seed + i) for i in (1, 2))]


def expected_attention(q, k, v, *, scale=None, causal=True, gate=None):
    queries, keys = q.shape[-3], k.shape[-3]
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    by_head = (exact(x).transpose(-3, -2) for x in (q, k, v))
    y = F.scaled_dot_product_attention(*by_head, attn_mask=mask, scale=scale, enable_gqa=True).transpose(-3, -2)
    return (y if gate is None else y * exact(gate).sigmoid()).numpy()


def delta_inputs(tokens, key, value, *, key_heads=2, group=2, batch=(), dtype=BF16, seed=0):
    """q, k, v, log_decay, beta and a state. Keys are about 1 long, and heads remember from 3 to 1000 tokens."""
    rng, heads = np.random.default_rng(seed), key_heads * group
    q, k = rng.standard_normal((2, *batch, tokens, key_heads, key))
    k *= rng.uniform(0.7, 1.1, (*k.shape[:-1], 1)) / np.linalg.norm(k, axis=-1, keepdims=True)
    v = rng.standard_normal((*batch, tokens, heads, value))
    log_decay = -rng.exponential(size=v.shape[:-1]) * np.geomspace(1e-3, 0.3, heads)
    beta, state = rng.uniform(size=v.shape[:-1]), rng.standard_normal((*(batch or (1,)), heads, value, key)) / 4
    return [*(x.astype(dtype) for x in (q, k, v)), log_decay.astype("f4"), beta.astype(dtype), state.astype("f4")]


def expected_delta_rule(q, k, v, log_decay, beta, state, *, scale=None, normalize=False):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    q, k = (np.repeat(x, v.shape[-2] // x.shape[-2], axis=-2) for x in (q, k))
    inputs = (exact(x if v.ndim == 4 else x[None]) for x in (q, k, v, log_decay, beta))
    # Its wrapper calls flash-linear-attention instead, where that is installed.
    y, state = inspect.unwrap(torch_recurrent_gated_delta_rule)(
        *inputs, initial_state=exact(state).mT, output_final_state=True, use_qk_l2norm_in_kernel=normalize
    )
    return y.numpy().reshape(v.shape) * (1 if scale is None else scale * q.shape[-1] ** 0.5), state.mT.numpy()


def conv_inputs(tokens, channels, taps=4, *, batch=(), dtype=BF16, seed=0):
    """x, a weight and a state."""
    x, weight = normal(*batch, tokens, channels, dtype=dtype, seed=seed), normal(channels, taps, dtype=dtype, seed=1)
    return [x, weight, normal(*(batch or (1,)), channels, taps - 1, dtype=np.float32, seed=seed + 2)]


def expected_causal_conv(x, weight, state, *, activation=None):
    inputs = torch.cat([exact(state), exact(x if x.ndim == 3 else x[None]).mT], -1)
    y = F.conv1d(inputs, exact(weight)[:, None], groups=len(weight)).mT.reshape(x.shape)
    return (F.silu(y) if activation else y).numpy(), inputs[..., x.shape[-2] :].numpy()


class Family(NamedTuple):
    """An op with small inputs, for the tests that all three share."""

    name: str
    inputs: Callable  # (tokens, batch=, dtype=, seed=) -> arrays, the state last
    oracle: Callable
    options: dict  # none at its default
    tolerance: float
    per_token: tuple  # the indices of the arrays that have an axis of tokens
    like: int  # the index of the array whose shape y has

    @property
    def function(self):
        return getattr(nybble, self.name)

    def check(self, framework, results, arrays, **options):
        expected = self.oracle(*arrays, **options)
        if not isinstance(expected, tuple):
            results, expected = [results], [expected]
        for result, values, like in zip(results, expected, (arrays[self.like], arrays[-1]), strict=False):
            assert framework.get(result).dtype == like.dtype
            assert error(framework.get(result), values) < self.tolerance
        assert len(results) == len(expected)


ATTENTION = Family(
    "attention",
    lambda tokens, **options: attention_inputs(tokens, tokens + 3, 24, **options),
    expected_attention,
    {"scale": 0.125, "causal": False},
    5e-3,
    (0, 1, 2),
    0,
)
DELTA_RULE = Family(
    "delta_rule",
    lambda tokens, **options: delta_inputs(tokens, 24, 16, **options),
    expected_delta_rule,
    {"scale": 0.7, "normalize": True},
    1e-2,
    (0, 1, 2, 3, 4),
    2,
)
CAUSAL_CONV = Family(
    "causal_conv",
    lambda tokens, **options: conv_inputs(tokens, 40, **options),
    expected_causal_conv,
    {"activation": "silu"},
    5e-3,
    (0,),
    0,
)
each_family = pytest.mark.parametrize("family", [ATTENTION, DELTA_RULE, CAUSAL_CONV], ids=lambda family: family.name)
each_recurrence = pytest.mark.parametrize("family", [DELTA_RULE, CAUSAL_CONV], ids=lambda family: family.name)


def _in_wider_rows(array, before, after):
    wide = np.full((*array.shape[:-1], before + array.shape[-1] + after), np.nan, array.dtype)
    wide[..., before : before + array.shape[-1]] = array
    return wide[..., before : before + array.shape[-1]]


LAYOUTS = {
    "aligned-slice": lambda array: _in_wider_rows(array, 8, 8),
    "unaligned": lambda array: _in_wider_rows(array, 1, 7),
    "odd-stride": lambda array: _in_wider_rows(array, 0, 3),
    "transposed": np.asfortranarray,
    "heads-first": lambda array: np.ascontiguousarray(array.swapaxes(-2, 0)).swapaxes(-2, 0),
    "backwards": lambda array: array[::-1].copy()[::-1],
}
"""Each gives the same values with other strides, and NaN in any gaps."""
