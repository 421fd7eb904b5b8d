"""The cases of hyper-connections for tests/ops/test_declared.py."""

import numpy as np
import torch

from nybble.ops.hyper import hyper_mix_arguments, mhc_arguments
from support.cases import Case, joined
from support.frameworks import normal
from support.hyper import HyperMix, Mhc


def hyper_mix():
    layer = HyperMix(5, formats=("fp8", "bf16", "nvfp4"), inject="pair")
    return Case(*hyper_mix_arguments(*layer.arguments, **layer.options), joined(*layer.expected()), joined, 5e-3)


def mixed(normed, gates):
    normed, gates = (torch.from_numpy(array.astype(np.float64)) for array in (normed, gates))
    return (gates.sigmoid() * normed).mean(1).numpy()


def hyper_gates():
    def meaning(gates, logits, residual, normed):
        return joined(mixed(normed, gates), logits, residual)

    return hyper_mix()._replace(meaning=meaning)


def mix_streams():
    arrays = [normal(5, 3, 40), normal(5, 3, 40, dtype=np.float32, seed=1)]
    return Case(arrays, (), mixed(*arrays), tolerance=5e-3)


def mhc():
    layer = Mhc(5, iterations=3)
    return Case(*mhc_arguments(*layer.arguments, **layer.options), joined(*layer.expected()), joined, 5e-3)


CASES = {"hyper_mix": hyper_mix, "hyper_gates": hyper_gates, "mix_streams": mix_streams, "mhc": mhc}
