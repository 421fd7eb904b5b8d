"""The ops on paged caches on the host. The kernels' tests run here on the references."""

import jax
import numpy as np
import pytest
import torch
from transformers import Qwen3_5TextConfig
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import nybble
from ops.test_paged_kernels import *  # noqa: F403
from ops.test_paged_prefill_kernel import *  # noqa: F403
from support import paged
from support.experts import F16, F32
from support.frameworks import ALL, JAX, error, in_each, normal
from support.kernels import HOST, check_rounded_once
from support.rows import check_refusals
from support.weights import E4M3

del test_rope_of_many_tokens  # noqa: F821  (it is about the kernel's warps, and slow on the host)


@pytest.fixture
def tier():
    return HOST


@torch.no_grad()
def test_a_prompt_and_then_drafts_give_the_attention_of_qwen3_5():
    config = Qwen3_5TextConfig(hidden_size=40, num_attention_heads=6, num_key_value_heads=2, head_dim=32)
    config._attn_implementation = "eager"
    layer, tokens = qwen.Qwen3_5Attention(config, 0), 23
    for seed, weight in enumerate(layer.parameters()):
        weight.copy_(torch.tensor(normal(*weight.shape, dtype=F32, seed=seed) / 4))
    x, rotary = torch.tensor(normal(tokens, 40, dtype=F32, seed=9)), torch.tensor(paged.rotary_table(tokens, 8))
    angles = [half.repeat(1, 2)[None] for half in rotary.chunk(2, 1)]
    expected = layer(x[None], angles, torch.full((tokens, tokens), -torch.inf).triu(1))[0][0]

    caches, table = torch.full((2, 7, 4, 2, 32), torch.nan), torch.tensor([[5, 0, 6, 2, 1, 3]])
    norms = {"q_weight": layer.q_norm.weight, "k_weight": layer.k_norm.weight, "offset": 1}
    for at in torch.arange(tokens).split(18):
        q, gate = layer.q_proj(x[at]).view(-1, 6, 2, 32).unbind(2)
        k, v = (projection(x[at]).view(-1, 2, 32) for projection in (layer.k_proj, layer.v_proj))
        q, *caches = nybble.qk_norm_rope_cache(q, k, v, at, rotary, table[0, at // 4] * 4 + at % 4, *caches, **norms)
        y = nybble.paged_attention(q, *caches, table, at[-1:] + 1, gate=gate)
        assert error(layer.o_proj(y.flatten(1)), expected[at]) < 1e-5


def test_latents_are_those_of_deepseek_v4():
    inputs = paged.latent_inputs(1, heads=3) | {"slots": np.int32([16 + 5]), "cache": np.zeros((2, 584 * 16), np.uint8)}
    embedding = deepseek.DeepseekV4RotaryEmbedding(deepseek.DeepseekV4Config())
    turns = torch.outer(torch.arange(len(inputs["rotary"])), embedding.main_inv_freq)
    inputs["rotary"] = torch.cat([turns.cos(), turns.sin()], 1).numpy()
    q, cache = nybble.mla_cache_insert(**inputs)
    queries, kv = (torch.tensor(inputs[name].astype(F32)).view(1, -1, 1, 512) for name in ("q", "kv"))
    angles = embedding(kv, torch.tensor(inputs["positions"])[None], "main")
    expected = deepseek.apply_rotary_pos_emb(deepseek.DeepseekV4UnweightedRMSNorm()(queries), *angles)
    check_rounded_once(q, expected[:, :, 0].numpy(), slack=1e-6)
    kv = deepseek.apply_rotary_pos_emb(kv, *angles).flatten().numpy()
    token, scales = cache[1, 576 * 5 : 576 * 6], cache[1, 576 * 16 + 8 * 5 :][:8]
    codes = (kv[:448].reshape(7, 64) / np.exp2(scales[:7, None] - 127.0)).astype(E4M3)
    assert token[:448].tobytes() == codes.tobytes()
    assert (np.abs(codes.astype(F32)).max(1) >= 224).all()
    check_rounded_once(token[448:].view(q.dtype), kv[448:], slack=1e-6)


def step(inputs, table, lengths):
    q, keys, values = nybble.qk_norm_rope_cache(**inputs, offset=1.0)
    return q, keys, values, nybble.paged_attention(q, keys, values, table, lengths)


def check_step(framework, function):
    inputs, table, lengths = paged.rope_inputs(4, 32, 16, heads=4), np.int32([[2, 0], [1, 2]]), np.int32([7, 5])
    expected = paged.expected_rope(**inputs)
    del inputs["offset"]
    *results, y = map(framework.get, function(*jax.tree.map(framework.put, (inputs, table, lengths))))
    assert max(map(error, results, expected)) < 5e-3
    assert error(y, paged.expected_attention(*results, table, lengths)) < 5e-3


@in_each([name for name in ALL if name not in ("dlpack", "cuda-python")])
def test_in_each_framework(framework):
    check_step(framework, step)


@in_each(JAX)
def test_under_jit(framework):
    check_step(framework, jax.jit(step))


@in_each(["torch"])
def test_under_torch_compile(framework):
    torch.compiler.reset()
    check_step(framework, torch.compile(step, fullgraph=True, backend="aot_eager"))


@in_each(["torch"])
@pytest.mark.parametrize("heads", [None, 4])
def test_one_compiled_insert_of_latents_serves_any_number_of_tokens(framework, heads):
    torch.compiler.reset()
    compiled = torch.compile(nybble.mla_cache_insert, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for tokens in (5, 7, 9):
            inputs = paged.latent_inputs(tokens) | {"heads": heads}
            q, _ = compiled(**{name: framework.put(x) if np.ndim(x) else x for name, x in inputs.items()})
            assert error(framework.get(q), paged.expected_latents(**inputs)[0]) < 5e-3


@pytest.mark.parametrize(
    ("function", "inputs", "states"),
    [
        (nybble.qk_norm_rope_cache, lambda: paged.rope_inputs(3, 16, 8), ["key_cache", "value_cache"]),
        (nybble.mla_cache_insert, lambda: paged.latent_inputs(3), ["cache"]),
    ],
)
def test_out_and_the_caches_are_written_in_place(function, inputs, states):
    expected, given = function(**inputs()), inputs()
    given["out"] = np.full_like(given["q"], np.nan)
    for result, name, values in zip(function(**given), ["out", *states], expected, strict=True):
        assert result is given[name]
        assert result.tobytes() == values.tobytes()


def test_bad_inserts():
    good = paged.rope_inputs(3, 16, 8)
    q, k, rotary, keys, slots = (good[name] for name in ("q", "k", "rotary", "key_cache", "slots"))
    before = keys.copy()
    values = [
        ({"q": q[0]}, r"q has shape \[3, 16\]"),
        ({"k": k[1:]}, r"k has shape \[2, 2, 16\]"),
        ({"v": k[:, 1:]}, r"v has shape \[3, 1, 16\]"),
        ({"positions": slots[1:]}, r"positions has shape \[2\]"),
        ({"slots": np.tile(slots, 2)}, r"slots has shape \[6\]"),
        ({"rotary": rotary[:, 1:]}, "rotary"),
        ({"rotary": paged.rotary_table(5, 18)}, "rotary"),
        ({"key_cache": keys[..., :8]}, "key_cache has shape"),
        ({"value_cache": keys[1:].copy()}, "value_cache has shape"),
        ({"value_cache": np.asfortranarray(keys)}, "last axis must be contiguous"),
        ({"value_cache": np.broadcast_to(keys[0].copy(), keys.shape)}, "read-only"),
        ({"k_weight": normal(8)}, r"k_weight has shape \[8\]"),
        ({"eps": -1}, "eps is -1"),
    ]
    types = [
        ({"k": k.astype(F16)}, "k is float16"),
        ({"key_cache": keys.astype(F32)}, "key_cache is float32"),
        ({"slots": slots.astype(np.int16)}, "slots is int16"),
        ({"positions": [0, 1, 2]}, "positions: got a list"),
        ({"value_cache": None}, "value_cache: got a NoneType"),
    ]
    check_refusals(nybble.qk_norm_rope_cache, good, values, types)
    assert keys.tobytes() == before.tobytes()


def test_bad_attention():
    good = paged.attention_inputs([20, 3], 2)
    q, keys, table, lengths = (good[name] for name in ("q", "key_cache", "page_table", "lengths"))
    values = [
        ({"q": q[1:]}, "offsets|multiple"),
        ({"q": q[:, 1:]}, "heads"),
        ({"key_cache": keys[..., :8]}, "key_cache has shape"),
        ({"value_cache": keys[:, 1:]}, "value_cache has shape"),
        ({"page_table": table[0]}, "page_table has shape"),
        ({"lengths": lengths[1:]}, r"lengths has shape \[1\]"),
        ({"offsets": lengths}, r"offsets has shape \[2\]"),
        ({"gate": q[1:]}, "gate has shape"),
        ({"scale": -1}, "scale is -1"),
        ({"out": q}, "out overlaps an input"),
    ]
    types = [
        ({"key_cache": keys.astype(F16)}, "key_cache is float16"),
        ({"lengths": lengths.astype(F32)}, "lengths is float32"),
        ({"page_table": table.tolist()}, "page_table: got a list"),
    ]
    check_refusals(nybble.paged_attention, good, values, types)


def test_bad_latents():
    good = paged.latent_inputs(3)
    q, kv, cache = good["q"], good["kv"], good["cache"]
    values = [
        ({"kv": kv[1:]}, r"kv has shape \[2, 512\]"),
        ({"q": q[..., :32]}, "a head has 32 dimensions and rotary 64"),
        ({"kv_weight": kv[0, :12]}, r"kv_weight has shape \[12\]"),
        ({"cache": q[..., 8:], "page_size": None}, r"cache has shape \[3, 2, 504\]"),
        ({"page_size": None}, "page_size is None"),
        ({"rotary": paged.rotary_table(5, 32)}, "64"),
        ({"slots": np.arange(4)}, "slots"),
        ({"cache": cache[:, :-8]}, "cache"),
        ({"page_size": 17}, "cache"),
        ({"page_size": 0}, "page_size is 0"),
        ({"heads": 1}, "heads"),
        ({"heads": 0}, "heads is 0"),
    ]
    types = [
        ({"kv": kv.astype(F16)}, "kv is float16"),
        ({"q": q.astype(F32), "kv": kv.astype(F32)}, "q is float32"),
        ({"cache": cache.view(np.int8)}, "cache is int8"),
    ]
    check_refusals(nybble.mla_cache_insert, good, values, types)


@pytest.mark.parametrize(
    ("requests", "queries", "context", "tiled"),
    [
        (1, 15, 64, False),
        (1, 16, 64, True),
        (4, 15, 64, False),
        (1, 16, 2048, True),
        (1, 383, 2064, False),
        (1, 384, 2064, True),
    ],
)
def test_the_choice_of_kernel_is_the_documented_one(requests, queries, context, tiled):
    inputs = paged.attention_inputs([1] * requests, queries, kv_heads=2, group=4, spare=context // 16 - 1)
    assert paged.is_tiled(inputs) == tiled


def test_frequencies_turn_as_the_rotary_embedding_of_qwen3_5():
    embedding = qwen.Qwen3_5TextRotaryEmbedding(Qwen3_5TextConfig(head_dim=32))
    inputs = paged.rope_inputs(5, 32, 8, dtype=F32) | {"q_weight": None, "k_weight": None, "offset": 0}
    q = torch.tensor(inputs["q"])[None]
    cos, sin = embedding(q, torch.tensor(inputs["positions"]).expand(3, 1, -1))
    expected = qwen.apply_rotary_pos_emb(q, q, cos, sin, unsqueeze_dim=2)[0][0]
    assert error(nybble.qk_norm_rope_cache(**inputs | {"rotary": embedding.inv_freq.numpy()})[0], expected) < 1e-5
