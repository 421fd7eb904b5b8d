"""Low-bit weights in the megakernel and in graphs, against transformers holding the same values."""

import re
from itertools import cycle

import numpy as np
import pytest
import torch

import nybble
from support.accuracy import Case
from support.engine import HYBRID, emulated
from support.gguf_models import randomize, write_gguf
from support.low_bit import BLOCKY, MIXTURES, blocky, low_bit_case
from support.models import MOE, TINY, arrays_of, random_model, random_tokens
from support.tiers import REAL
from support.weights import FORMATS, OLDER_GGUF, QUANTIZED

SPARSE = {
    **MOE["qwen3_5_moe"],
    "hidden_size": 256,
    "moe_intermediate_size": 768,
    "shared_expert_intermediate_size": 256,
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
}
EMULATED = ["nvfp4", "gptq-act-order", "IQ3_S", "Q4_K", *MIXTURES]


def check_both_paths(device, case, model):
    tokens = case.tokens[: 5 if emulated(device) else None]
    stepped = model.context(100)
    case.check(np.stack([stepped.step(token) for token in tokens[: 2 if emulated(device) else None]]))
    context = model.context(100)
    case.check(np.vstack([context.prefill(tokens[:-1], all_logits=True), context.step(tokens[-1])]))


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("emulated", name) for name in EMULATED),
        *(pytest.param(tier, n, marks=pytest.mark.gpu) for n in [*FORMATS, *MIXTURES] for tier in REAL),
    ],
    indirect=["device"],
)
def test_every_format(device, name):
    check_both_paths(device, blocky(name), blocky(name).model())


@pytest.mark.parametrize("name", MIXTURES)
def test_mixtures_on_any_grid(device, name):
    if emulated(device):
        device.multiprocessors, device.shared_memory = 9, 55 * 1024
    for blocks in (1, 9):
        context = blocky(name).model(blocks=blocks).context(4)
        blocky(name).check(context.prefill(blocky(name).tokens[:2], all_logits=True))


@pytest.mark.parametrize("name", [HYBRID, "llama3"])
def test_a_gguf_of_mixed_types(device, name, tmp_path):
    """The hybrid has 6 value heads to 2 key heads, in GGUF's order. Llama's rotary rows are permuted."""
    config = TINY[name] | {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    oracle, kinds = random_model(config), cycle(["Q6_K", "Q2_K", "IQ4_XS"] if emulated(device) else OLDER_GGUF)
    types = randomize(config, arrays_of(oracle), lambda _, shape: next(kinds) if shape[1] % 256 == 0 else None)
    path = write_gguf(tmp_path / "model.gguf", config, arrays_of(oracle), types)
    check_both_paths(device, Case.of(config, oracle, random_tokens(config, 40)), nybble.load(path, device="cuda"))


@pytest.mark.parametrize("formats", [["nvfp4"], ["Q6_K", "fp8-block", "bf16"], ["IQ3_S"]], ids="+".join)
def test_experts(device, formats):
    """Each expert has a global scale of its own, and its down projection ends in half a chunk."""
    case = low_bit_case(SPARSE, formats, 40)
    check_both_paths(device, case, case.model())
    if not emulated(device):
        check_both_paths(device, case, case.model(blocks=3))


def test_experts_with_gate_and_up_apart(device):
    case = low_bit_case(SPARSE, ["nvfp4"], 40)
    name, width = "model.layers.0.mlp.experts.", SPARSE["moe_intermediate_size"]
    both = case.arrays.pop(name + "gate_up_proj")
    case.arrays |= {name + "gate_proj": both.slice(1, 0, width), name + "up_proj": both.slice(1, width, 2 * width)}
    check_both_paths(device, case, case.model())
    case.arrays[name + "up_proj"] = nybble.dequantize(case.arrays[name + "up_proj"])
    model = case.model()
    assert re.search(r"gate_proj and \S+up_proj differ in format", model._backend.declined)
    check_both_paths(device, case, model)


@pytest.mark.parametrize("format", ["fp8-block", "int4"])
def test_widths_that_fill_no_block(device, format):
    config = {**TINY[HYBRID], "hidden_size": 35, "intermediate_size": 1100, "tie_word_embeddings": False}
    case = low_bit_case(config, [format], 40)
    check_both_paths(device, case, case.model())


def test_more_chunks_than_the_ring_holds(gpu):
    case = low_bit_case({**BLOCKY, "hidden_size": 1280, "vocab_size": 3001}, ["nvfp4", "Q6_K", "IQ2_XXS"], 12)
    check_both_paths(gpu, case, case.model(blocks=2))


@pytest.mark.parametrize(("config", "format"), [*((BLOCKY, format) for format in QUANTIZED), (SPARSE, "nvfp4")])
def test_quantizing_on_the_gpu_gives_the_weights_that_the_cpu_makes(any_gpu, config, format):
    case = Case.random(config, 20)
    cpu = nybble.Model.from_arrays(case.config, case.arrays, device="cpu", quantize=format)
    case.logits = cpu.context(20).prefill(case.tokens, all_logits=True)
    check_both_paths(any_gpu, case, case.model(quantize=format))


def test_weights_that_live_on_the_gpu(any_gpu):
    place = torch.empty(0, device="cuda")
    for case in (blocky("act-order"), low_bit_case(SPARSE, ["nvfp4"], 40), Case.separated(SPARSE, 40)):
        arrays = {name: value.to(place) for name, value in case.arrays.items()}
        check_both_paths(any_gpu, case, nybble.Model.from_arrays(case.config, arrays))
