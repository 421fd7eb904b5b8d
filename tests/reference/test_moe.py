"""The references for mixtures of experts, against transformers, compressed-tensors and ml_dtypes."""

from importlib import import_module

import numpy as np
import pytest
import torch
import transformers

import nybble
from nybble.reference import activations, moe, rounding
from support.experts import BAD_SCALES, F32, INPUT_FORMATS, expected_rounding, random_routing
from support.frameworks import BF16, error, normal
from support.weights import E4M3, hard_matrix

HIDDEN, WIDTH, EXPERTS, TOP_K = 40, 24, 6, 3


def modeling(name):
    return import_module(f"transformers.models.{name}.modeling_{name}")


def randomized(module):
    for seed, tensor in enumerate(module.requires_grad_(False).state_dict().values(), 1):
        tensor.copy_(torch.from_numpy(normal(*tensor.shape, dtype=F32, seed=seed)) / tensor.shape[-1] ** 0.5)
    return module


def stacks(experts):
    return [moe.Stack(*w.shape[:2], w.numpy().__getitem__) for w in (experts.gate_up_proj, experts.down_proj)]


@pytest.mark.parametrize("renormalize", [False, True])
def test_a_qwen_block_with_its_router_and_shared_expert(renormalize):
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "shared_expert_intermediate_size": 16}
    config = transformers.Qwen2MoeConfig(
        **sizes, num_experts=EXPERTS, num_experts_per_tok=TOP_K, norm_topk_prob=renormalize
    )
    block, x = randomized(modeling("qwen2_moe").Qwen2MoeSparseMoeBlock(config)), normal(20, HIDDEN, dtype=F32)
    ids, weights = nybble.route(x @ block.gate.weight.numpy().T, TOP_K, renormalize=renormalize)
    shared = moe.sigmoid_gate(block.shared_expert(torch.tensor(x)).numpy(), x, block.shared_expert_gate.weight.numpy())
    assert error(moe.moe(x, ids, weights, *stacks(block.experts)) + shared, block(torch.tensor(x)[None])[0]) < 1e-6


def test_clamped_experts():
    config = transformers.DeepseekV4Config(hidden_size=HIDDEN, moe_intermediate_size=WIDTH, n_routed_experts=EXPERTS)
    experts, x = randomized(modeling("deepseek_v4").DeepseekV4Experts(config)), 10 * normal(20, HIDDEN, dtype=F32)
    ids, weights = random_routing(20, EXPERTS + 1, TOP_K)  # transformers skips the id E too
    expected = experts(torch.tensor(x), torch.tensor(ids).long(), torch.tensor(weights))
    assert error(moe.moe(x, ids, weights, *stacks(experts), limit=config.swiglu_limit), expected) < 1e-6
    assert error(moe.moe(x, ids, weights, *stacks(experts)), expected) > 0.1

    edges = np.float32([0, 9.99, 10, 10.01, 65504])
    h = np.stack(np.meshgrid(*[[*edges, *-edges]] * 2)).reshape(2, -1).T
    np.testing.assert_allclose(activations.swiglu(h, limit=10), experts._apply_gate(torch.tensor(h)), rtol=1e-6)


def test_a_sigmoid_router_with_a_bias():
    options = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True}
    config = transformers.DeepseekV3Config(
        hidden_size=HIDDEN, n_routed_experts=EXPERTS, num_experts_per_tok=TOP_K, **options
    )
    router = randomized(modeling("deepseek_v3").DeepseekV3TopkRouter(config))
    logits, *expected = (result.numpy() for result in router(torch.tensor(normal(20, HIDDEN, dtype=F32))))

    def by_expert(weights, ids):
        return np.einsum("tj,tje->te", weights, np.eye(EXPERTS)[ids])

    ids, weights = nybble.route(logits, TOP_K, scoring="sigmoid", bias=router.e_score_correction_bias.numpy())
    np.testing.assert_allclose(by_expert(weights, ids), by_expert(*expected), rtol=1e-6)


def test_only_the_experts_in_use_are_decoded():
    decoded = []
    stack = moe.Stack(EXPERTS, 2, lambda e: decoded.append(e) or np.ones((2, 2), F32))
    moe.grouped_linear(np.ones((4, 2), F32), stack, np.array([0, 0, 3, 3, 3, 4, 4]))
    assert decoded == [1, 4]


def rounded(x, format, scale=None):
    values, scales = rounding.round_input(x, format, scale if scale is None else np.array(scale, F32))
    assert values.dtype == scales.dtype == F32
    return values * scales.astype(float)


@pytest.mark.parametrize("format", INPUT_FORMATS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_rounding_is_to_the_nearest_level(format, dtype):
    x = hard_matrix(40, 200).astype(dtype).astype(F32)
    for scale in [None] if format == "mxfp8" else [None, 2.0**-6, 1e-3, *BAD_SCALES]:
        np.testing.assert_array_equal(rounded(x, format, scale), expected_rounding(x, format, scale))


def test_fp8_is_the_cast_of_ml_dtypes():
    x = np.arange(2**16, dtype=np.uint16).view(BF16).astype(F32)
    x = x[np.abs(x) <= 448][None]
    np.testing.assert_array_equal(rounded(x, "fp8", 1), x.astype(E4M3).astype(float))
    assert rounded(np.float32([[449, 1e30, -np.inf]]), "fp8", 1).tolist() == [[448, 448, -448]]


def test_nvfp4_is_that_of_compressed_tensors():
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, scale = quantization.preset_name_to_scheme("NVFP4", []).weights, 2.0**-9
    x = normal(64, 256, dtype=F32)
    groups, multiplier = torch.tensor(x).view(64, -1, 16), torch.tensor([1 / scale])
    steps, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme, multiplier)
    expected = quantization.fake_quantize(torch.tensor(x), steps, zeros, scheme, global_scale=multiplier)
    np.testing.assert_array_equal(rounded(x, "nvfp4", scale), expected)
