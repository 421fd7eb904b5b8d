"""The gated delta rule of Gated DeltaNet and KDA."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from nybble import frameworks
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Traits
from nybble.dispatch.options import checked, flag, given
from nybble.frameworks import Array
from nybble.ops.delta_steps import bound_bits, run_on_host, steps_arguments
from nybble.ops.sequences import new_states, scale_bits

_OP = "delta_rule"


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
    tiled_heads: bool = False,
    chunked: bool | None = None,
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

    One kernel takes the tokens in chunks, on tensor cores, and its arrays may have a leading batch axis. The other goes
    token by token in float32, and is made for decoding.

    Args:
        q, k: ``[T, key_heads, key]`` in bfloat16 or float16, or on the CPU also float32. On a GPU ``key`` is at most
            128.
        v: ``[T, heads, value]``, of the same dtype. Head ``h`` uses key head ``h // (heads // key_heads)``.
        log_decay, beta: ``[T, heads]``, each in bfloat16, float16 or float32. ``log_decay`` may be ``[T, heads, key]``.
        state: float32 ``[slots, heads, value, key]``, each slot contiguous. It is updated in place, except in JAX. By
            default it starts as zeros.
        scale: By default ``key ** -0.5``.
        normalize: First divide each ``q`` and ``k`` by ``sqrt(sum of its squares + 1e-6)``.
        tiled_heads: Head ``h`` uses key head ``h % key_heads`` instead, as in GGUF files.
        chunked: Chooses the kernel. By default a decay for each channel, or any keyword from ``offsets`` to
            ``out_dtype``, means token by token. Chunks take ``offsets``, ``[N]`` slots, ``checkpoints`` and
            raw gates, but ``lower_bound`` and a ``dt_bias`` for each channel only with a decay for each.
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
    checked(_OP, q=q, k=k, v=v, log_decay=log_decay, beta=beta)
    shape = frameworks.shape(v)
    if state is None:
        pooled = {"slots": slots, "accepted": accepted, "drafts": drafts, "checkpoints": checkpoints}
        state = new_states(_OP, q, shape[:-3], (*shape[-2:], *frameworks.shape(k)[-1:]), stream, offsets, **pooled)
    shared: dict[str, Any] = {
        "offsets": offsets,
        "slots": slots,
        "checkpoints": checkpoints,
        "a_log": a_log,
        "dt_bias": dt_bias,
    }
    stepwise = {"accepted": accepted, "drafts": drafts, "out_dtype": out_dtype}
    by_channel = len(frameworks.shape(log_decay)) == len(shape)
    (shared if by_channel else stepwise)["lower_bound"] = lower_bound
    needs_steps = [name for name, option in stepwise.items() if option is not None]
    if chunked is None:
        chunked = not by_channel and not needs_steps and all(option is None for option in shared.values())
    options = {"scale": scale, "normalize": normalize, "tiled_heads": tiled_heads, **shared}
    if not flag(f"{_OP}: chunked", chunked):
        native = steps_arguments(q, k, v, log_decay, beta, state, out=out, **options, **stepwise)
        return call(*native, out=out, stream=stream)
    if needs_steps:
        raise ValueError(f"{_OP}: chunked is True, but {needs_steps[0]} needs the kernel that goes token by token")
    arrays, integers = delta_rule_arguments(q, k, v, log_decay, beta, **options)
    return call(_OP, arrays + checked(_OP, state=state), integers, out=out, stream=stream)


def delta_rule_arguments(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    *,
    scale: object = None,
    normalize: object = False,
    tiled_heads: object = False,
    offsets: Array | None = None,
    slots: Array | None = None,
    checkpoints: Array | None = None,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: object = None,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays of the chunked op that come before its state, and its integers."""
    arrays = checked(_OP, q=q, k=k, v=v, log_decay=log_decay, beta=beta)
    arrays += given(_OP, offsets=offsets, slots=slots, checkpoints=checkpoints, a_log=a_log, dt_bias=dt_bias)
    flags = flag(f"{_OP}: normalize", normalize), flag(f"{_OP}: tiled_heads", tiled_heads)
    present = (0 if array is None else 1 for array in (offsets, slots, checkpoints, a_log))
    return arrays, (scale_bits(_OP, scale), *flags, *present, bound_bits(lower_bound, a_log, dt_bias))


def _reference(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    """Chunks change only the rounding, so the host goes token by token."""
    scale, normalize, tiled_heads, offsets, slots, checkpoints, is_raw, lower_bound = integers
    return run_on_host(arrays, (0, scale, normalize, offsets, slots, 0, checkpoints, is_raw, lower_bound, tiled_heads))


TRAITS[_OP] = Traits(like=2, reference=_reference)
