"""`nybble.delta_rule` beside flash-linear-attention, and `nybble.attention` beside torch's, with random bf16 inputs.

Run from the repository's root, after `pip install fla-core`: python -m benchmarks.sequences

A time is the median over replays of a CUDA graph of several calls. The difference is the relative L2 distance between
the two libraries' results.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from benchmarks.graphs import replay_microseconds
from torch.nn.attention import SDPBackend, sdpa_kernel

import nybble

CALLS = 4
DELTA_HEADS, KDA_HEADS, DELTA_DIM = 16, 32, 128
# Query heads, key heads and head size of Llama-3.2-1B, Qwen3-0.6B and Qwen3.5-0.8B.
ATTENTION_SHAPES = [(32, 8, 64), (16, 8, 128), (8, 2, 256)]
TORCH_BACKENDS = {"torch, flash": SDPBackend.FLASH_ATTENTION, "torch, cuDNN": SDPBackend.CUDNN_ATTENTION}


def microseconds(call: Callable[[], object]) -> float:
    return replay_microseconds([call] * CALLS)


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def difference(result: torch.Tensor, ours: torch.Tensor) -> float:
    return float((result.float() - ours.float()).norm() / ours.float().norm())


def report_attention(tokens: int, heads: int, kv_heads: int, dim: int) -> None:
    q, k, v = (normal(1, tokens, count, dim) for count in (heads, kv_heads, kv_heads))
    operations = 2 * tokens * (tokens + 1) * heads * dim  # two matmuls over the causal half

    def of_torch() -> torch.Tensor:
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)

    def report(label: str, call: Callable[[], torch.Tensor]) -> None:
        distance, elapsed = difference(call(), y), microseconds(call)
        print(f"{label:<16} {elapsed:>9.1f} {operations / elapsed / 1e6:>8.0f} {distance:>11.4f}", flush=True)

    print(f"\nCausal attention, {tokens} tokens, {heads} / {kv_heads} heads of {dim}")
    print(f"{'':<16} {'us':>9} {'TFLOP/s':>8} {'difference':>11}")
    y = nybble.attention(q, k, v)
    report("nybble", partial(nybble.attention, q, k, v))
    report("torch, default", of_torch)
    for label, backend in TORCH_BACKENDS.items():
        with sdpa_kernel(backend):
            try:
                of_torch()
            except RuntimeError:
                print(f"{label:<16} has no kernel for this shape")
            else:
                report(label, of_torch)


def report_delta_rule(tokens: int, with_fla: bool, kda: bool) -> None:
    heads, channels = (KDA_HEADS, [DELTA_DIM]) if kda else (DELTA_HEADS, [])
    q, k, v = (normal(1, tokens, heads, DELTA_DIM) for _ in range(3))
    rates = torch.logspace(-3, 0, heads, device="cuda")  # heads remember from one token to a thousand
    log_decay = -(rates[:, None] if kda else rates) * F.softplus(
        normal(1, tokens, heads, *channels, dtype=torch.float32)
    )
    inputs = q, k, v, log_decay, normal(1, tokens, heads).sigmoid()
    initial = normal(1, heads, DELTA_DIM, DELTA_DIM, dtype=torch.float32) / 4
    rule = partial(nybble.delta_rule, *inputs, normalize=True, chunked=True)

    name = "KDA" if kda else "Gated delta rule"
    print(f"\n{name}, {tokens} tokens, {heads} heads of {DELTA_DIM}, normalized, from a state to a state")
    print(f"{'':<16} {'us':>9} {'/ nybble':>9} {'difference in y':>16} {'in state':>9}")
    y, state = rule(initial.clone())
    ours = microseconds(partial(rule, initial.clone()))
    print(f"{'nybble':<16} {ours:>9.1f}", flush=True)
    if not with_fla:
        return

    import fla
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    # Its own layout of the state, [key, value].
    theirs = partial(
        chunk_kda if kda else chunk_gated_delta_rule,
        *inputs,
        initial_state=initial.mT.contiguous(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    their_y, their_state = theirs()
    distances = f"{difference(their_y, y):>16.4f} {difference(their_state.mT, state):>9.4f}"
    elapsed = microseconds(theirs)
    print(f"{f'fla-core {fla.__version__}':<16} {elapsed:>9.1f} {elapsed / ours:>9.2f} {distances}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--no-fla", action="store_true", help="skip fla-core, which takes a while to compile")
    options = parser.parse_args()
    torch.manual_seed(0)
    info = nybble.device_info()
    print(f"{info.name}, tier {info.tier}, torch {torch.__version__}")
    for shape in ATTENTION_SHAPES:
        report_attention(options.tokens, *shape)
    for kda in False, True:
        report_delta_rule(options.tokens, not options.no_fla, kda)


if __name__ == "__main__":
    main()
