"""One expert layer of the real Granite, on its real inputs."""

import functools
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
import transformers

from support.models import GRANITE

ENGLISH = Path(__file__).parents[2] / "benchmarks" / "accuracy.txt"
_LAYER, _TOKENS = 12, 200


class RealLayer(NamedTuple):
    router: np.ndarray  # bf16 [experts, hidden]
    gate_up: np.ndarray  # bf16 [experts, 2 * width, hidden], the gate rows first
    down: np.ndarray  # bf16 [experts, hidden, width]
    x: np.ndarray  # bf16 [tokens, hidden], normed
    y: np.ndarray  # float32 [tokens, hidden]: transformers' block on x, before the residual multiplier
    ids: np.ndarray  # int32 [tokens, top_k], the best first
    weights: np.ndarray  # float32 [tokens, top_k]


@functools.cache
def real_layer():
    """As transformers computes it in float32."""
    model = transformers.AutoModel.from_pretrained(
        GRANITE, dtype=torch.float32, num_hidden_layers=_LAYER + 1, experts_implementation="eager"
    )
    tokens = transformers.AutoTokenizer.from_pretrained(GRANITE).encode(ENGLISH.read_text("utf-8"))[:_TOKENS]
    block, seen = model.layers[_LAYER].block_sparse_moe, []
    block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        model(torch.tensor([tokens]), use_cache=False)
        x = seen[0][0].bfloat16().float()
        y, routed = block(x[None])[0], block.router(x)
    # The order of a router's results differs between releases of transformers.
    weights, ids = sorted(
        (part for part in routed if part.shape != (len(x), len(block.router.weight))),
        key=lambda part: not part.is_floating_point(),
    )
    exact = (block.router.weight, block.experts.gate_up_proj, block.experts.down_proj, x)
    rounded = (array.detach().numpy().astype(ml_dtypes.bfloat16) for array in exact)
    return RealLayer(*rounded, y.numpy(), ids.int().numpy(), weights.numpy())
