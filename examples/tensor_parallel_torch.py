"""A gated MLP over low-bit weights, split among processes, with its residual sum and norm:

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel_torch.py

With a GPU for each process it uses them and NCCL, and otherwise the CPU and gloo.
"""

import os

import torch
import torch.distributed as dist

import nybble

HIDDEN, INNER = 256, 1024

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

torch.manual_seed(0)  # every rank makes the same layer, as if it had read the same checkpoint
gate, up, down = (
    nybble.quantize(torch.randn(rows, columns) / columns**0.5, "nvfp4")
    for rows, columns in ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER))
)
x, norm_weight = (torch.randn(shape).to(device, torch.float16) for shape in ((4, HIDDEN), (HIDDEN,)))
residual = torch.randn(4, HIDDEN).to(device)

with nybble.Communicator(dist.group.WORLD, device=device) as communicator:
    # A rank has some rows of gate and up, and the same columns of down. Columns are cut between groups of 16.
    start, stop = (INNER // 16 * rank // communicator.size * 16 for rank in (communicator.rank, communicator.rank + 1))
    own_gate_up = nybble.Weight.concat([gate.slice(0, start, stop), up.slice(0, start, stop)]).to(x)
    own_down = down.slice(1, start, stop).to(x)

    part = nybble.linear(nybble.linear(x, own_gate_up, activation="swiglu"), own_down)
    y, _ = communicator.all_reduce_norm(part, norm_weight, residual=residual.clone())

hidden = nybble.linear(x, nybble.Weight.concat([gate, up]).to(x), activation="swiglu")
whole, _ = nybble.rms_norm(nybble.linear(hidden, down.to(x)), norm_weight, residual=residual)
difference = (y.float() - whole.float()).norm() / whole.float().norm()
print(f"rank {communicator.rank} of {communicator.size}, difference from the whole layer: {difference:.5f}\n", end="")
dist.destroy_process_group()
