"""What is particular to the tiers without bf16. On a GPU, all other tests run on them too."""

import numpy as np
import pytest
import torch

from nybble.dispatch.choices import with_choice
from nybble.ops.attention import arguments as attention_arguments
from nybble.ops.linear import arguments as linear_arguments
from nybble.ops.moe import moe_arguments
from nybble.ops.recurrent import delta_rule_arguments
from support import kernels, sequences
from support.accuracy import Case
from support.engine import HYBRID, ONE_LAYER
from support.experts import random_layer
from support.families import FAMILIES
from support.frameworks import error, normal, product
from support.kernels import check_rows, run_kernels
from support.models import TINY, random_model, random_tokens
from support.weights import random_weight

OLD = ["emulated-70", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("sm_75", "sm_70"))]
on_old_tiers = pytest.mark.parametrize("tier", OLD, indirect=True)
on_old_devices = pytest.mark.parametrize("device", OLD, indirect=True)


def delta_rule():
    *inputs, state = sequences.delta_inputs(70, 24, 16)
    arrays, integers = delta_rule_arguments(*inputs, normalize=True)
    return [*arrays, state], integers, sequences.expected_delta_rule(*inputs, state, normalize=True)[0]


def attention():
    arrays = sequences.attention_inputs(20, 40, 24)
    return *attention_arguments(*arrays), sequences.expected_attention(*arrays)


def linear():
    x, (w, values) = normal(3, 256), random_weight("nvfp4", 24, 256)
    return *linear_arguments(x, w, None, None, None, 2), product(x, values)


def moe():
    layer = random_layer(20, 256, 32)
    return *moe_arguments(*layer.arguments), layer.expected()


@on_old_tiers
@pytest.mark.parametrize("op", [linear, moe, attention, delta_rule])
def test_a_matmul_refuses_bf16_and_takes_fp16(tier, op, monkeypatch):
    arrays, integers, expected = op()
    assert error(run_kernels(tier, op.__name__, arrays, integers)[0], expected) < 1e-2
    monkeypatch.setattr(kernels, "PRODUCTS", ())  # so that nothing casts for the op
    with pytest.raises(
        TypeError, match=rf"{op.__name__}: the activations are bfloat16, .* sm_7\d take only float16; cast"
    ):
        run_kernels(tier, op.__name__, arrays, integers)


@on_old_tiers
@pytest.mark.parametrize("name", ["bf16", "nvfp4", "Q8_0", "IQ1_M"])
def test_every_tile(tier, name):
    x, (w, values) = normal(37, 512, dtype=np.float16), random_weight(name, 77, 512)
    arrays, integers = linear_arguments(x, w, None, None, None, 1)
    for tile in range(1, tier.kernels.linear_tiles + 1):
        check_rows(run_kernels(tier, "linear", arrays, with_choice(integers, (tile, 0)))[0], product(x, values), 5e-3)


def check_both_paths(config, model, **weights):
    case = Case.of(config, model, random_tokens(config, 6))
    case.arrays |= weights
    ours = case.model()
    stepped = ours.context(8)
    case.check(np.stack([stepped.step(token) for token in case.tokens[:2]]))
    context = ours.context(8)
    case.check(np.vstack([context.prefill(case.tokens[:-1], all_logits=True), context.step(case.tokens[-1])]))


@on_old_devices
def test_a_hybrid_model(device):
    check_both_paths(TINY[HYBRID], random_model(TINY[HYBRID]))


@on_old_devices
@pytest.mark.parametrize("name", ["gemma3", "olmo2"])
def test_branches_beyond_the_range_of_fp16_before_their_norms(device, name):
    model = random_model(FAMILIES[name])
    for tensor, weight in model.named_parameters():
        weight.mul_(2.0**18 if tensor.split(".")[-2] in ("o_proj", "down_proj") else 1)
    check_both_paths(FAMILIES[name], model)


@on_old_devices
@pytest.mark.parametrize("exponent", [24, -24])
def test_weights_and_activations_beyond_the_range_of_fp16(device, exponent):
    """The residual stream is 2^24 times its usual size, and the MLP's hidden vector that or its inverse."""
    config = ONE_LAYER | {"tie_word_embeddings": False}
    model = random_model(config)
    shifts = {"embed_tokens": 24, "o_proj": 24, "up_proj": exponent, "down_proj": 24 - exponent}
    for name, weight in model.named_parameters():
        weight.mul_(2.0 ** shifts.get(name.split(".")[-2], 0))
    check_both_paths(config, model)


@on_old_devices
def test_gate_times_up_of_different_formats_beyond_the_range_of_fp16(device):
    config = ONE_LAYER | {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, (gate, values) = random_model(config), random_weight("nvfp4", config["intermediate_size"], 64)
    layer = model.model.layers[0]
    layer.mlp.gate_proj.weight.copy_(torch.from_numpy(values))
    layer.post_attention_layernorm.weight.mul_(2.0**10)
    layer.mlp.down_proj.weight.mul_(2.0**-20)
    check_both_paths(config, model, **{"model.layers.0.mlp.gate_proj.weight": gate})
