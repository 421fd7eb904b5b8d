"""The cases of hyper-connections for tests/ops/test_declared.py."""

from nybble.ops.hyper import hyper_mix_arguments, mhc_arguments
from support.cases import Case, joined
from support.hyper import HyperMix, Mhc


def hyper_mix():
    layer = HyperMix(5, formats=("fp8", "bf16", "nvfp4"), inject="pair")
    return Case(*hyper_mix_arguments(*layer.arguments, **layer.options), joined(*layer.expected()), joined, 5e-3)


def mhc():
    layer = Mhc(5, iterations=3)
    return Case(*mhc_arguments(*layer.arguments, **layer.options), joined(*layer.expected()), joined, 5e-3)


CASES = {"hyper_mix": hyper_mix, "mhc": mhc}
