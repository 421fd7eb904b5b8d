"""Inputs and float64 oracles for hyper-connections."""

import numpy as np
import torch
import torch.nn.functional as F

from support.frameworks import BF16, normal
from support.kernels import check_rows
from support.pools import F32, TOLERANCES
from support.sequences import exact
from support.weights import random_weight


def _rounded(x, dtype):
    return exact(x.numpy().astype(dtype))


def random_residual(tokens, streams, width, dtype=BF16):
    """Each stream of each token has a size of its own."""
    sizes = np.random.default_rng(1).uniform(0.3, 3, (tokens, streams, 1))
    return (sizes * normal(tokens, streams, width, dtype=F32)).astype(dtype)


class HyperMix:
    """`inject` is "rows", "pair" or None, and `formats` are those of down, of a separate inject, and of up."""

    def __init__(
        self, tokens, streams=4, width=32, rank=16, *, dtype=BF16, formats=None, inject="rows", block=True, **options
    ):
        columns, formats = streams * width, formats or ["bf16"] * 3
        shapes = [(rank + streams * (inject == "rows"), columns), (streams, columns), (columns, rank)]
        weights = [random_weight(formats[i], *shapes[i], seed=i) for i in ((0, 1, 2) if inject == "pair" else (0, 2))]
        (*down, self.up), self.values = zip(*weights, strict=True)
        self.down = tuple(down) if inject == "pair" else down[0]
        # A norm that is far from 1 makes up for the division by n, so that the gates are not all near a half.
        norm_weight = (streams * (1 + normal(columns, dtype=F32, seed=2) / 2)).astype(dtype)
        self.arrays, self.options = [random_residual(tokens, streams, width, dtype), norm_weight], options
        if block:
            options["y"] = normal(tokens, width, dtype=dtype, seed=3)
            options["logits"] = streams * normal(tokens, streams, dtype=F32, seed=4)

    @property
    def arguments(self):
        return *self.arrays, self.down, self.up

    def expected(self):
        """x, the logits, which may have no columns, and the residual."""
        (residual, norm_weight), dtype = map(exact, self.arrays), self.arrays[0].dtype
        (_, n, width), (*down, up) = residual.shape, map(exact, self.values)
        if "y" in self.options:
            shares = 2 * (exact(self.options["logits"]) / n).sigmoid()
            residual = _rounded(residual + torch.einsum("mi,md->mid", shares, exact(self.options["y"])), dtype)
        normed = F.rms_norm(residual, [width], eps=self.options.get("eps", 1e-6)) * (1 + norm_weight.view(-1, width))
        normed = _rounded(normed, dtype)
        low = F.linear(normed.flatten(1), torch.cat(down))
        gates = F.linear(_rounded(F.silu(low[:, : up.shape[1]] / n), dtype), up).sigmoid()
        x = torch.einsum("mid,mid->md", gates.view(residual.shape), normed) / n
        return x.numpy(), low[:, up.shape[1] :].numpy(), residual.numpy()

    def check(self, results):
        """Takes the results of the native op, or of the public function."""
        (x, logits, residual), expected, dtype = results, self.expected(), self.arrays[0].dtype
        of_products = TOLERANCES[F32 if dtype == F32 else BF16]  # `linear`'s, since a kernel rounds the weights
        _check(x, expected[0], dtype, of_products)
        if expected[1].shape[1]:
            _check(logits.reshape(1, -1), expected[1].reshape(1, -1), F32, of_products)
        else:
            assert logits is None or logits.shape == (len(x), 0)
        _check_residual(residual, expected[2], self)
        return results


class Mhc:
    def __init__(self, tokens, streams=4, width=32, *, dtype=BF16, block=True, **options):
        rows, columns = streams * (2 + streams), streams * width
        weight, base = normal(rows, columns, dtype=F32, seed=2) * columns**-0.5, normal(rows, dtype=F32, seed=3) / 2
        parameters = [weight, base, np.float32([1.3, 0.6, 0.9]), normal(width, dtype=dtype, seed=4)]
        self.arrays, self.options = [random_residual(tokens, streams, width, dtype), *parameters], options
        if block:
            rng, options["y"] = np.random.default_rng(5), normal(tokens, width, dtype=dtype, seed=6)
            options["post"] = 2 * rng.random((tokens, streams), F32)
            options["comb"] = rng.dirichlet([0.5] * streams, (tokens, streams)).astype(F32)

    @property
    def arguments(self):
        return self.arrays

    def expected(self):
        """x, post, comb and the residual."""
        options = {"iterations": 20, "sinkhorn_eps": 1e-6, "rms_eps": 1e-6, "norm_eps": 1e-6, "post_scale": 2}
        options |= self.options
        residual, weight, base, scale, norm_weight = map(exact, self.arrays)
        (tokens, n, width), eps = residual.shape, options["sinkhorn_eps"]
        if "y" in options:
            y, post, comb = (exact(options[name]) for name in ("y", "post", "comb"))
            residual = torch.einsum("mj,md->mjd", post, y) + torch.einsum("mij,mid->mjd", comb, residual)
        flat, residual = residual.flatten(1), _rounded(residual, self.arrays[0].dtype)
        m = F.linear(flat, weight) / (flat.square().mean(1, keepdim=True) + options["rms_eps"]).sqrt()
        parts = zip(scale, m.split([n, n, n * n], 1), base.split([n, n, n * n]), strict=True)
        pre, post, comb = (factor * part + bias for factor, part, bias in parts)
        comb = comb.reshape(tokens, n, n).softmax(2) + eps
        for iteration in range(options["iterations"]):
            if iteration:
                comb = comb / (comb.sum(2)[:, :, None] + eps)
            comb = comb / (comb.sum(1)[:, None, :] + eps)
        mixed = torch.einsum("mi,mid->md", pre.sigmoid() + eps, residual)
        x = F.rms_norm(mixed, [width], norm_weight, options["norm_eps"])
        return x.numpy(), options["post_scale"] * post.sigmoid().numpy(), comb.numpy(), residual.numpy()

    def check(self, results):
        (x, post, comb, residual), expected, dtype = results, self.expected(), self.arrays[0].dtype
        _check(x, expected[0], dtype, TOLERANCES[dtype])
        _check(post, expected[1], F32, TOLERANCES[F32])
        _check(comb, expected[2], F32, TOLERANCES[F32])
        _check_residual(residual, expected[3], self)
        return results


def _check(result, expected, dtype, tolerance):
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    if result.size:
        check_rows(result, expected, tolerance, axes=result.ndim - 1)


def _check_residual(result, expected, layer):
    old = layer.arrays[0]
    if "y" in layer.options:
        _check(result, expected, old.dtype, TOLERANCES[old.dtype])
    else:
        assert result.shape == (0,) or result.tobytes() == old.tobytes()
