"""Greedy decoding of several prompts at once from paged caches, with each step in one `jax.jit`.

It runs SmolLM2, or another Llama with a tied head and plain rotary positions: python paged_decode_jax.py [MODEL]
"""

import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import nybble

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Sunlight is a mixture of all colors, and the air scatters the short waves most. That is why",
]
PAGE = 16
Tree = Any  # of dicts, lists and tuples, with arrays and Weights for leaves


@partial(jax.jit, static_argnums=0, donate_argnums=3)
def step(eps: float, weights: Tree, rotary: jax.Array, caches: Tree, *batch: jax.Array) -> Tree:
    """Appends some tokens to each request. Returns each token's logits and likeliest successor, and the caches."""
    tokens, positions, slots, table, lengths, offsets = batch
    x = weights["embedding"][tokens]
    residual, (kv_heads, dim) = jnp.zeros(x.shape, np.float32), caches[0][0].shape[2:]
    for i, (w, (keys, values)) in enumerate(zip(weights["layers"], caches, strict=True)):
        y, residual = nybble.rms_norm(x, w["input_layernorm"], eps=eps, residual=residual)
        qkv = nybble.linear(y, [w[f"self_attn.{name}_proj"] for name in "qkv"]).reshape(len(x), -1, dim)
        q, k, v = qkv[:, : -2 * kv_heads], qkv[:, -2 * kv_heads : -kv_heads], qkv[:, -kv_heads:]
        q, keys, values = nybble.qk_norm_rope_cache(q, k, v, positions, rotary, slots, keys, values)
        y = nybble.paged_attention(q, keys, values, table, lengths, offsets=offsets)
        x = nybble.linear(y.reshape(len(x), -1), w["self_attn.o_proj"])
        y, residual = nybble.rms_norm(x, w["post_attention_layernorm"], eps=eps, residual=residual)
        y = nybble.linear(y, (w["mlp.gate_proj"], w["mlp.up_proj"]), activation="swiglu")
        x = nybble.linear(y, w["mlp.down_proj"])
        caches[i] = keys, values
    y, _ = nybble.rms_norm(x, weights["norm"], eps=eps, residual=residual)
    logits = nybble.linear(y, weights["head"], out_dtype=np.float32)
    return logits, nybble.topk(logits, 1)[1], caches


def load(model: str) -> tuple[dict[str, Any], Tokenizer, Tree]:
    def file(name: str) -> str:
        return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

    def put(array: np.ndarray) -> jax.Array | nybble.Weight:
        return jnp.asarray(array) if array.ndim == 1 else nybble.Weight.from_dense(array).to(here)

    config, tensors = json.loads(Path(file("config.json")).read_text()), nybble.open_checkpoint(model)
    here, layers = jnp.zeros(1), [{} for _ in range(config["num_hidden_layers"])]
    for name in tensors:
        if found := re.fullmatch(r"model\.layers\.(\d+)\.(.+)\.weight", name):
            layers[int(found[1])][found[2]] = put(tensors[name])
    embedding, norm = tensors["model.embed_tokens.weight"], put(tensors["model.norm.weight"])
    weights = {"embedding": jnp.asarray(embedding), "layers": layers, "norm": norm, "head": put(embedding)}
    return config, Tokenizer.from_file(file("tokenizer.json")), weights


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 20) -> tuple[list[list[int]], Tree]:
    """Prints the texts. Returns each one's tokens, and the logits after all but the last of them."""
    config, tokenizer, weights = load(model)
    texts = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    pages = (max(map(len, texts)) + steps) // PAGE + 1
    table = np.arange(pages * len(texts), dtype=np.int32).reshape(pages, -1).T  # any order of pages will do
    dim = config["hidden_size"] // config["num_attention_heads"]
    shape, dtype = (table.size, PAGE, config["num_key_value_heads"], dim), weights["embedding"].dtype
    caches = [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in weights["layers"]]
    angles = np.outer(np.arange(pages * PAGE), config["rope_theta"] ** -(np.arange(0, dim, 2) / dim))
    rotary = jnp.asarray(np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32))

    history = [[] for _ in texts]
    for _ in range(steps):  # the first takes the whole prompts, and the others one token of each text
        new = [(n, at, text[at]) for n, text in enumerate(texts) for at in range(len(history[n]), len(text))]
        requests, positions, tokens = np.int32(new).T
        slots = table[requests, positions // PAGE] * PAGE + positions % PAGE
        lengths, offsets = np.int32([len(text) for text in texts]), np.searchsorted(requests, range(len(texts) + 1))
        batch = tokens, positions, slots, table, lengths, offsets
        logits, best, caches = step(config["rms_norm_eps"], weights, rotary, caches, *batch)
        logits, best = jax.device_get((logits, best))
        for n, text in enumerate(texts):
            history[n].extend(logits[offsets[n] : offsets[n + 1]])
            text.append(int(best[offsets[n + 1] - 1, 0]))
    for text in texts:
        print(repr(tokenizer.decode(text)))
    return texts, history


if __name__ == "__main__":
    main(*sys.argv[1:2])
