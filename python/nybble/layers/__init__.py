"""The parts of a model. Each declares its tensors and its cache, and has a short forward over the public ops.

A forward uses only ops and views, and never reads an array's values on the host. So the same code runs eagerly on NumPy
arrays, and is captured in CUDA graphs. The megakernel's planner reads the same objects.
"""

from nybble.layers.attention import Attention
from nybble.layers.batch import Batch, Cache, Sampling
from nybble.layers.delta_net import DeltaNet
from nybble.layers.kda import Kda
from nybble.layers.latent import LatentAttention
from nybble.layers.mlp import Experts, Mlp, Router
from nybble.layers.mtp import Mtp, draft_vocabulary
from nybble.layers.norm import Norm
from nybble.layers.parameters import EACH, HeadLinear, Linear, Tensor, Vector
from nybble.layers.ranks import Ranks
from nybble.layers.rotary import Rotary
from nybble.layers.transformer import Architecture, Layer, find

__all__ = [
    "EACH",
    "Architecture",
    "Attention",
    "Batch",
    "Cache",
    "DeltaNet",
    "Experts",
    "HeadLinear",
    "Kda",
    "LatentAttention",
    "Layer",
    "Linear",
    "Mlp",
    "Mtp",
    "Norm",
    "Ranks",
    "Rotary",
    "Router",
    "Sampling",
    "Tensor",
    "Vector",
    "draft_vocabulary",
    "find",
]
