"""The two recurrences of Gated DeltaNet and KDA."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import frameworks
from nybble._checks import show
from nybble.frameworks import Array
from nybble.ops.declared import TRAITS, Traits
from nybble.ops.delta_steps import steps_arguments
from nybble.ops.dispatch import call, route_of
from nybble.ops.options import checked, flag, given
from nybble.ops.sequences import as_batch, scale_bits, scale_from
from nybble.reference import recurrent as reference
from nybble.reference.activations import silu
from nybble.reference.norms import l2_norm


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    state: Array | None = None,
    *,
    scale: float | None = None,
    normalize: bool = False,
    offsets: Array | None = None,
    slots: Array | None = None,
    accepted: Array | None = None,
    drafts: Array | None = None,
    checkpoints: Array | None = None,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, ...]:
    """Run the gated delta rule, and return ``(y, state)``, or with drafts ``(y, state, drafts)``.

    For each token and head: ``S = exp(log_decay) * S``, then ``S += beta * outer(v - S @ k, k)``, and
    ``y = scale * S @ q``, in the shape and dtype of ``v``. All arrays but the states may have any strides.

    A decay for each channel, or any keyword from ``offsets`` to ``out_dtype``, selects a kernel that goes token by
    token in float32. Otherwise the tokens go in chunks, and their arrays may have a leading batch axis.

    Args:
        q, k: ``[T, key_heads, key]`` in bfloat16 or float16, or on the CPU also float32. On a GPU ``key`` is at most
            128.
        v: ``[T, heads, value]``, of the same dtype. Head ``h`` uses key head ``h // (heads // key_heads)``.
        log_decay, beta: ``[T, heads]``, each in bfloat16, float16 or float32. ``log_decay`` may be ``[T, heads, key]``.
        state: Contiguous float32 ``[slots, heads, value, key]``. It is updated in place, except in JAX. By default it
            starts as zeros.
        scale: By default ``key ** -0.5``.
        normalize: First divide each ``q`` and ``k`` by ``sqrt(sum of its squares + 1e-6)``.
        offsets: ``[N + 1]``, never decreasing: where each sequence starts. By default all have equally many. Tokens
            of no sequence give zeros.
        slots: ``[N]``, the slot of each sequence; by default sequence ``i`` has slot ``i``. Or ``[N, n]``, which
            stores the state after token ``t`` in ``slots[i, t]``, and starts from ``slots[i, accepted[i] - 1]``. A
            start out of range skips the sequence, and any other slot out of range that store.
        accepted: ``[N]``, how many of the previous call's tokens count. It needs ``[N, n]`` slots, or drafts.
        drafts: A second state, float32 ``[slots, heads, n, 2 * key + value + 1]`` with n at most 8. The accepted
            tokens in it are applied to ``state``, and the new tokens are only logged in their place.
        checkpoints: ``[N, 2]``, a token of each sequence, and a slot that also gets the state after it.
        a_log, dt_bias: ``[heads]``, and ``[heads]``, ``[heads, key]`` or ``[heads * key]``. The rule then uses
            ``-exp(a_log) * softplus(log_decay + dt_bias)`` and ``sigmoid(beta)``.
        lower_bound: Negative. The first of those becomes ``lower_bound * sigmoid(exp(a_log) * (log_decay + dt_bias))``.
        out_dtype: As for `linear`.
        out: The destination of ``y``, which may have gaps between its rows.
        stream: The CUDA stream to run on, with ``out`` and ``state``. By default the current one of the framework.
    """
    arrays, integers = delta_rule_arguments(q, k, v, log_decay, beta, scale=scale, normalize=normalize)
    shape = frameworks.shape(v)
    pooled = given("delta_rule", slots=slots, accepted=accepted, drafts=drafts, checkpoints=checkpoints)
    if state is None:
        if pooled:
            raise ValueError("delta_rule: state is None, but slots, accepted, drafts and checkpoints need one")
        count = shape[:-3]
        if offsets is not None:
            count = tuple(max(size - 1, 0) for size in frameworks.shape(*checked("delta_rule", offsets=offsets))[:1])
        state = _zeros("delta_rule", q, (*(count or (1,)), *shape[-2:], *frameworks.shape(k)[-1:]), stream)
    is_plain = not pooled and all(option is None for option in (offsets, a_log, dt_bias, lower_bound, out_dtype))
    if is_plain and len(frameworks.shape(log_decay)) != len(shape):
        return call("delta_rule", arrays + checked("delta_rule", state=state), integers, out=out, stream=stream)
    native = steps_arguments(
        *(q, k, v, log_decay, beta, state),
        scale=scale,
        normalize=normalize,
        offsets=offsets,
        slots=slots,
        accepted=accepted,
        drafts=drafts,
        checkpoints=checkpoints,
        a_log=a_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        out_dtype=out_dtype,
        out=out,
    )
    return call(*native, out=out, stream=stream)


def causal_conv(
    x: Array,
    weight: Array,
    state: Array | None = None,
    *,
    activation: str | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array]:
    """Filter each channel along the tokens, and return ``(y, state)``. ``y`` has the shape and dtype of ``x``.

    Args:
        x: ``[T, channels]`` or ``[batch, T, channels]`` in bfloat16 or float16, or on the CPU also float32, with any
            strides.
        weight: ``[channels, taps]`` in bfloat16, float16 or float32. The last tap meets the current token. On a GPU
            there are at most 4.
        state: Contiguous float32 ``[slots, channels, taps - 1]``, with a slot for each sequence: the inputs before
            ``x``, oldest first. It is updated in place, except in JAX. By default it starts as zeros.
        activation: ``"silu"`` is applied to the sums.
        out: The destination of ``y``, which may have gaps between its rows.
        stream: The CUDA stream to run on, with ``out`` and ``state``. By default the current one of the framework.
    """
    arrays, integers = causal_conv_arguments(x, weight, activation=activation)
    if state is None:
        shape, history = frameworks.shape(x), [max(taps - 1, 0) for taps in frameworks.shape(weight)[-1:]]
        state = _zeros("causal_conv", x, (*(shape[:-2] or (1,)), *shape[-1:], *history), stream)
    y, state = call("causal_conv", arrays + checked("causal_conv", state=state), integers, out=out, stream=stream)
    return y, state


def delta_rule_arguments(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, *, scale: object = None, normalize: object = False
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays of the native op that come before its state, and its integers."""
    arrays = checked("delta_rule", q=q, k=k, v=v, log_decay=log_decay, beta=beta)
    return arrays, (scale_bits("delta_rule", scale), flag("delta_rule: normalize", normalize))


def causal_conv_arguments(x: Array, weight: Array, *, activation: object = None) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays of the native op that come before its state, and its integers."""
    if activation is not None and activation != "silu":
        raise ValueError(f"causal_conv: activation is {show(activation)}, but must be None or 'silu'")
    return checked("causal_conv", x=x, weight=weight), (1 if activation else 0,)


def _zeros(op: str, x: Array, shape: tuple[int, ...], stream: Any) -> Array:
    """`shape` comes from unchecked arrays. If they are wrong, the op says so before it looks at the state."""
    if stream is not None:
        raise ValueError(f"{op}: stream= needs a state that is ready on that stream; pass one of zeros")
    return route_of(x, op).zeros(x, shape)


def _delta_rule(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    q, k, v, log_decay, beta, state = map(as_batch, arrays, (3, 3, 3, 2, 2, 3))
    if integers[1]:
        q, k = l2_norm(q), l2_norm(k)
    y, q = np.empty_like(v), q * scale_from(integers[0], q.shape[-1])
    for i in range(len(v)):
        y[i], state[i] = reference.delta_rule(q[i], k[i], v[i], log_decay[i], beta[i], state[i])
    return y.reshape(arrays[2].shape), state


def _causal_conv(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    x, weight, state = as_batch(arrays[0], 2), arrays[1].astype(np.float32), arrays[2].copy()
    y = np.empty_like(x)
    for i in range(len(x)):
        y[i], state[i].T[...] = reference.causal_conv(x[i], weight, state[i].T)
    return (silu(y) if integers[0] else y).reshape(arrays[0].shape), state


TRAITS["delta_rule"] = Traits(like=2, reference=_delta_rule)
TRAITS["causal_conv"] = Traits(like=0, reference=_causal_conv)
