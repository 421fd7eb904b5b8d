"""Hashes as transformers computes them, and tables whose values the gguf package and torch decode."""

import functools
import inspect
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import gguf
import numpy as np
import torch

import nybble
from support.frameworks import BF16, normal

EOS, VOCABULARY, WIDTH = 7, 248320, 160
FORMATS = {
    "fp8": torch.float8_e4m3fn,
    "IQ4_NL": None,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}


class Oracle:
    """`hash` holds the keywords that nybble takes for the same layer."""

    def __init__(self, ngram_size=3, heads_per_ngram=8, base=101, layer=0):
        from transformers.models.qwen4_exp import modeling_qwen4_exp as hf

        config = hf.Qwen4ExpTextConfig(
            vocab_size=VOCABULARY,
            eos_token_id=EOS,
            ngram_size=ngram_size,
            heads_per_ngram=heads_per_ngram,
            ngram_vocab_size_base=base,
        )
        self.heads, self.context = (ngram_size - 1) * heads_per_ngram, ngram_size - 1
        self.module = module = hf.Qwen4ExpTextNGramEmbedding(config, self.heads, 0, layer)
        self.rows = len(module.ngram_embedding.weight)
        module.ngram_embedding.weight.data = torch.arange(self.rows, dtype=torch.float64)[:, None]
        self.hash = {"multipliers": module.layer_multipliers, "sizes": module.ngram_heads_vocab_sizes, "eos": EOS}

    def ids(self, tokens, offsets=None, history=None):
        offsets = [0, len(tokens)] if offsets is None else offsets
        history = np.zeros((len(offsets) - 1, 0), int) if history is None else history
        parts = [np.zeros((0, self.heads))]
        for before, (start, stop) in zip(history, pairwise(offsets), strict=True):
            if stop > start:
                text = torch.tensor([[*before, *tokens[start:stop]]])
                parts.append(self.module(text, None)[0, len(before) :].detach().numpy())
        return np.concatenate(parts).astype(np.int32)


oracle = functools.cache(Oracle)


def random_batch(lengths, seed=0, context=2):
    """Tokens, offsets and history, with an end of text at one place in five."""
    rng = np.random.default_rng(seed)

    def draw(*shape):
        return np.where(rng.random(shape) < 0.2, EOS, rng.integers(0, VOCABULARY, shape)).astype(np.int32)

    return draw(sum(lengths)), np.cumsum([0, *lengths], dtype=np.int32), draw(len(lengths), context)


def random_rows(format, rows, width=WIDTH):
    """Their bytes and their values. Every finite code of FP8 occurs, and subnormal numbers do in all formats."""
    rng = np.random.default_rng(0)
    if format == "IQ4_NL":
        blocks = rng.integers(0, 256, (rows, width // 32, 18), np.uint8)
        blocks[..., 1] &= 0xBF
        raw = blocks.reshape(rows, -1)
        return raw, gguf.dequantize(raw, gguf.GGMLQuantizationType.IQ4_NL)
    dtype = FORMATS[format]
    raw = rng.integers(0, 256, (rows, width, dtype.itemsize), np.uint8)
    raw[~torch.from_numpy(raw).view(dtype).float().isfinite().numpy()[..., 0]] = 0
    raw = raw.reshape(rows, -1)
    return raw, torch.from_numpy(raw).view(dtype).float().numpy()


class Stored(NamedTuple):
    paths: list
    raw: np.ndarray
    values: np.ndarray
    format: str

    def open(self, **options):
        rows, width = self.values.shape
        return nybble.NgramTable(self.paths, **{"format": self.format, "width": width, "rows": rows} | options)


def store(folder, format="fp8", rows=2500, shard_rows=700, width=WIDTH):
    """The last shard is short, and rows lie across pages."""
    raw, values = random_rows(format, rows, width)
    paths = [folder / f"shard{start}.bin" for start in range(0, rows, shard_rows)]
    for i, path in enumerate(paths):
        raw[i * shard_rows :][:shard_rows].tofile(path)
    return Stored(paths, raw, values, format)


def gate_inputs(tokens, streams, hidden, *, has_y=True, dtype=BF16):
    shapes = {"residual": (tokens, streams, hidden), "key": (tokens, streams, hidden), "value": (tokens, hidden)}
    shapes |= {"y": (tokens, hidden), "logits": (tokens, streams)} if has_y else {}
    inputs = {name: normal(*shape, dtype=dtype, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    return inputs | {"weights": list(normal(3, streams * hidden, dtype=np.float32, seed=9) / 3)}


def expected_gate(residual, key, value, weights, y=None, logits=None):
    """By transformers' layer, with its projections and its convolution taken out."""
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextPLELayer, Qwen4ExpTextRMSNorm

    tokens, streams, hidden = residual.shape
    residual, key, value = (torch.tensor(x.astype(np.float32)).reshape(1, tokens, -1) for x in (residual, key, value))
    if y is not None:
        shares = 2 * torch.tensor(logits.astype(np.float32) / streams).sigmoid()
        residual = residual + (shares[..., None] * torch.tensor(y.astype(np.float32))[:, None]).flatten(1)
    layer, normed = SimpleNamespace(hc_count=streams, hidden_size=hidden), []
    for name, weight in zip(("key", "query", "conv"), weights, strict=True):
        setattr(layer, f"norm_{name}", norm := Qwen4ExpTextRMSNorm(streams * hidden, hidden).requires_grad_(False))
        norm.weight.copy_(torch.tensor(weight))
    layer.ple_embedding, layer.key_proj, layer.value_proj = (lambda *_, x=x: x for x in (None, key, value))
    layer._short_conv = lambda x, _: normed.append(x) or 0
    gained = inspect.unwrap(Qwen4ExpTextPLELayer.forward)(layer, residual, None, None)
    return [x.reshape(tokens, streams, hidden).numpy() for x in (normed[0], residual + gained)]
