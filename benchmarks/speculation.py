"""`nybble.delta_rule` verifying the drafts of one request, beside torch.compile of its formula, with random inputs.

Run from the repository's root: python -m benchmarks.speculation

The recurrent layers are those of Qwen3.6-27B (16 key heads and 48 value heads of 128) and GLM-5.3-Flash (KDA, 64 heads
of 128). All of the previous call's tokens are accepted. benchmarks/compiled.py says how the figures are taken.
"""

from functools import partial

import torch
import torch.nn.functional as F
from benchmarks import compiled
from benchmarks.compiled import Row, normal, size_of
from torch import Tensor

import nybble

DIM, LOWER_BOUND = 128, -5.0


def arguments(tokens: int, kda: bool, replay: bool) -> tuple[Tensor, ...]:
    key_heads, heads, channels = (64, 64, [DIM]) if kda else (16, 48, [])
    inputs = [normal(tokens, count, DIM) for count in (key_heads, key_heads, heads)]
    gates = (
        normal(tokens, heads, *channels),
        normal(tokens, heads),
        torch.rand(heads) - 1,
        -4 * torch.rand(heads, *channels),
    )
    slots = torch.arange(1 if replay else tokens, dtype=torch.int32)
    state, accepted = normal(len(slots), heads, DIM, DIM, dtype=torch.float32) / 4, slots.new_full([1], tokens)
    if not replay:
        return *inputs, *gates, slots[None], accepted, state
    k, v = torch.randn(2, 1, heads, tokens, DIM)
    decay, beta = torch.rand(2, 1, heads, tokens, 1)
    return *inputs, *gates, slots, accepted, state, torch.cat([F.normalize(k, dim=-1), decay.expand_as(k), v, beta], -1)


def ours(*arrays: Tensor) -> tuple[Tensor, ...]:
    *inputs, a_log, dt_bias, slots, accepted, state = arrays[:10]
    gates = {"a_log": a_log, "dt_bias": dt_bias, "lower_bound": LOWER_BOUND if dt_bias.ndim == 2 else None}
    drafts = arrays[10] if len(arrays) > 10 else None
    return nybble.delta_rule(*inputs, state, normalize=True, slots=slots, accepted=accepted, drafts=drafts, **gates)


def per_token(*arrays: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The queries, and the arguments of `advance`."""
    q, k, v, raw, beta, a_log, dt_bias = (array.float() for array in arrays)
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    if raw.ndim == 3:
        log_decay = LOWER_BOUND * (a_log.exp()[:, None] * (raw + dt_bias)).sigmoid()
    else:
        log_decay = (-a_log.exp() * F.softplus(raw + dt_bias))[..., None]
    return q * DIM**-0.5, [k, log_decay.exp().expand_as(k), v, beta.sigmoid()[..., None]]


def advance(state: Tensor, k: Tensor, decay: Tensor, v: Tensor, beta: Tensor) -> Tensor:
    state = state * decay[:, None]
    return state + (beta * (v - (state * k[:, None]).sum(-1)))[..., None] * k[:, None]


def by_snapshots(*arrays: Tensor) -> tuple[Tensor, ...]:
    (q, updates), (slots, accepted, pool) = per_token(*arrays[:7]), arrays[7:]
    state, ys = pool[slots[0, accepted - 1]][0], []
    for t in range(len(q)):
        state = advance(state, *(x[t] for x in updates))
        ys.append((state * q[t, :, None]).sum(-1))
        pool[slots[:, t]] = state[None]
    return torch.stack(ys).to(arrays[2].dtype), pool


def by_replay(*arrays: Tensor) -> tuple[Tensor, ...]:
    (q, updates), (slots, accepted, pool, drafts) = per_token(*arrays[:7]), arrays[7:]
    state, entries, ys = pool[slots][0], drafts[slots][0], []
    for t in range(entries.shape[1]):
        state = torch.where(t < accepted, advance(state, *entries[:, t].split([DIM, DIM, DIM, 1], -1)), state)
    pool[slots] = state[None]
    for t in range(len(q)):
        state = advance(state, *(x[t] for x in updates))
        ys.append((state * q[t, :, None]).sum(-1))
    drafts[slots] = torch.cat(updates, -1).transpose(0, 1)[None]
    return torch.stack(ys).to(arrays[2].dtype), pool, drafts


def row(tokens: int, *, kda: bool = False, replay: bool = False) -> Row:
    with torch.device(compiled.DEVICE):
        inputs = arguments(tokens, kda, replay)
    return Row(ours, by_replay if replay else by_snapshots, inputs, size_of(inputs))


KINDS = {"snapshots": {}, "replay": {"replay": True}, "KDA, snapshots": {"kda": True}}
ROWS = [(f"{label}, T = {t}", partial(row, t, **options)) for t in (1, 8) for label, options in KINDS.items()]

if __name__ == "__main__":
    compiled.main(__doc__, ROWS)
