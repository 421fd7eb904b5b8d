"""A layer of experts in steps, which lays open what `moe` hides: the load of each expert, and its activations."""

import numpy as np

import nybble

EXPERTS, HIDDEN, WIDTH = 8, 256, 128

rng = np.random.default_rng(0)
router = rng.standard_normal((EXPERTS, HIDDEN), np.float32) / 16
gate_up = nybble.quantize(rng.standard_normal((EXPERTS, 2 * WIDTH, HIDDEN), np.float32) / 16, "nvfp4")
down = nybble.quantize(rng.standard_normal((EXPERTS, HIDDEN, WIDTH), np.float32) / 11, "nvfp4")
x = rng.standard_normal((64, HIDDEN), np.float32)

ids, weights = nybble.route(nybble.linear(x, router), 2)
offsets, sources, positions = nybble.moe_sort(ids, EXPERTS)
h = nybble.swiglu(nybble.grouped_linear(x, gate_up, offsets, gather=sources))
y = nybble.moe_combine(nybble.grouped_linear(h, down, offsets), positions, weights)

for expert, rows in enumerate(np.split(h, offsets[1:-1])):
    print(f"expert {expert}: {len(rows)} tokens, activations up to {np.abs(rows).max(initial=0):.1f}")
