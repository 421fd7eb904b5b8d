"""The token-by-token form of `delta_rule`, for sequences in a pool of states."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import frameworks
from nybble._checks import number
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import DTYPES, checked, dtype_code, flag, float_bits, float_from, given
from nybble.frameworks import Array
from nybble.ops.sequences import read_batch, scale_bits, scale_from
from nybble.reference import recurrent as reference
from nybble.reference.activations import sigmoid
from nybble.reference.norms import l2_norm

_OP = "delta_rule"
_LOWER_BOUNDS = (-1e30, -1e-30)  # as a float32 it must not be 0, which stands for none


def steps_arguments(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    state: Array,
    *,
    scale: object = None,
    normalize: object = False,
    tiled_heads: object = False,
    offsets: Array | None = None,
    slots: Array | None = None,
    accepted: Array | None = None,
    drafts: Array | None = None,
    checkpoints: Array | None = None,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: object = None,
    out_dtype: Any = None,
    out: Array | None = None,
) -> tuple[str, list[Array], tuple[int, ...]]:
    """The name, arrays and integers of the native op."""
    arrays = checked(_OP, q=q, k=k, v=v, log_decay=log_decay, beta=beta)
    arrays += given(_OP, offsets=offsets, slots=slots, accepted=accepted, checkpoints=checkpoints)
    arrays += given(_OP, a_log=a_log, dt_bias=dt_bias) + checked(_OP, state=state) + given(_OP, drafts=drafts)
    if len(shape := frameworks.shape(q)) == 4:
        raise ValueError(
            f"{_OP}: q has shape {list(shape)}, but these options need [tokens, heads, key]; merge the batch into the "
            "tokens, which needs no offsets"
        )
    integers = (
        *(dtype_code(_OP, out_dtype, out, v), scale_bits(_OP, scale), flag(f"{_OP}: normalize", normalize)),
        *(0 if array is None else 1 for array in (offsets, slots, accepted, checkpoints, a_log)),
        bound_bits(lower_bound, a_log, dt_bias),
        flag(f"{_OP}: tiled_heads", tiled_heads),
    )
    return "delta_steps" if drafts is None else "delta_replay", arrays, integers


def bound_bits(lower_bound: object, a_log: Array | None, dt_bias: Array | None) -> int:
    """Also checks that the arguments of raw gates come together."""
    if (a_log is None) != (dt_bias is None):
        missing = "a_log" if a_log is None else "dt_bias"
        raise ValueError(f"{_OP}: {missing} is None, but a_log and dt_bias must be given together")
    if lower_bound is not None and a_log is None:
        raise ValueError(f"{_OP}: lower_bound is given, but needs a_log and dt_bias")
    return 0 if lower_bound is None else float_bits(number(f"{_OP}: lower_bound", lower_bound, *_LOWER_BOUNDS))


def run_on_host(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    """The reference. It also takes a batch axis, for the sake of the chunked form."""
    _, scale, normalize, *has_indices, is_raw, lower_bound, tiled_heads = integers
    shape, rest = arrays[2].shape, iter(arrays[5:])
    q, k, v, log_decay, beta = (
        x.astype(np.float32, copy=False).reshape(prod(shape[:-2]), *x.shape[len(shape) - 2 :]) for x in arrays[:5]
    )
    state, *drafts = arrays[5 + sum(has_indices) + 2 * is_raw :]
    batch = read_batch(rest, has_indices, shape[:-2], len(state))
    if log_decay.ndim == 2:
        log_decay = log_decay[..., None]
    if is_raw:
        a_log, dt_bias = (next(rest).astype(np.float32).reshape(v.shape[1], -1) for _ in range(2))
        log_decay = reference.forget_gate(log_decay, a_log, dt_bias, float_from(lower_bound) or None)
        beta = sigmoid(beta)
    if normalize:
        q, k = l2_norm(q), l2_norm(k)
    tokens = reference.Tokens.of(q * scale_from(scale, q.shape[-1]), k, v, log_decay, beta, bool(tiled_heads))
    y = reference.replay(tokens, batch, state, drafts[0]) if drafts else reference.steps(tokens, batch, state)
    return y.reshape(shape), state, *drafts


def _sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [(shapes[2], DTYPES[integers[0]])]


TRAITS["delta_steps"] = TRAITS["delta_replay"] = Traits(sizes=_sizes, reference=run_on_host)
