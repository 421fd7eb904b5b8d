"""What `nybble quantize` makes of mixtures of experts."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import nybble
from support.checkpoints import stored_as
from support.models import MOE, arrays_of, oracle_logits, random_model, random_tokens, relative_error
from support.quantizing import ERRORS, FORMATS, bf16_arrays, quantized, values_of, write_source

SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 96}
CONFIGS = {name: config | SIZES | {"tie_word_embeddings": False} for name, config in MOE.items()}
ROUNDED = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight", "lm_head.weight")
WARNING = "transformers cannot unpack these experts"


def converted(tmp_path, config, form, format, *flags):
    arrays = {name: array.clone().contiguous() for name, array in stored_as(form, bf16_arrays(config)).items()}
    return quantized(write_source(tmp_path / "source", config, arrays, shards=2), tmp_path / "out", format, *flags)


def check(folder, config, format, is_rounded, form="one by one"):
    """Each matrix is near its own original, and nybble runs them as transformers does in float32."""
    oracle, tokens = random_model(config), random_tokens(config, 24)
    tensors = {name.replace("router.layer", "router"): x for name, x in nybble.open_checkpoint(folder).items()}
    arrays = stored_as(form, arrays_of(oracle))
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        assert isinstance(tensors[name], nybble.Weight) == is_rounded(name), name
        assert relative_error(values_of(tensors[name]), array) <= is_rounded(name) * ERRORS[format], name
        array.copy_(torch.tensor(values_of(tensors[name])))
    logits = nybble.load(folder, device="cpu").context(24).prefill(tokens, all_logits=True)
    assert relative_error(logits, oracle_logits(oracle, tokens)) < 1e-3
    return oracle


def check_in_transformers(folder, oracle):
    pytest.importorskip("compressed_tensors")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    oracle_logits(model, [1, 2, 3])  # the first pass unpacks the weights
    for tensor, array in arrays_of(oracle).items():
        torch.testing.assert_close(model.state_dict()[tensor].float(), array, rtol=2**-7, atol=2**-24)


def check_refused_by_transformers(folder):
    pytest.importorskip("compressed_tensors")
    for options in ({}, {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}):
        with pytest.raises(ValueError, match="open these experts with nybble"):
            transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("name", "form"), [("qwen3_5_moe", "fused"), ("qwen3_moe", "one by one"), ("granitemoe", "older granite")]
)
def test_experts_are_written_one_by_one(tmp_path, capsys, name, form, format):
    folder = converted(tmp_path, CONFIGS[name], form, format)
    oracle = check(folder, CONFIGS[name], format, lambda tensor: tensor.endswith(ROUNDED))
    is_warned_of = WARNING in capsys.readouterr().err
    assert is_warned_of == (name == "granitemoe" or format in ("nvfp4", "mxfp8"))
    if is_warned_of:
        check_refused_by_transformers(folder)
    else:
        check_in_transformers(folder, oracle)


def test_each_experts_gate_and_up_share_a_global_scale(tmp_path):
    config = CONFIGS["qwen3_5_moe"]
    arrays, stored = bf16_arrays(config), load_file(converted(tmp_path, config, "apart", "nvfp4") / "model.safetensors")
    at = "model.layers.1.mlp"
    shared = torch.cat([arrays[f"{at}.shared_expert.{part}_proj.weight"] for part in ("gate", "up")])
    experts = {f"experts.{i}": matrix for i, matrix in enumerate(arrays[f"{at}.experts.gate_up_proj"])}
    for module, matrix in (experts | {"shared_expert": shared}).items():
        (scale,) = {stored[f"{at}.{module}.{part}_proj.weight_global_scale"].item() for part in ("gate", "up")}
        assert scale == pytest.approx(6 * 448 / matrix.abs().max().item())


@pytest.mark.parametrize("form", ["fused", "one by one"])
def test_stacks_that_a_format_cannot_hold_stay(tmp_path, capsys, form):
    config = CONFIGS["qwen3_moe"] | {"moe_intermediate_size": 24}
    folder = converted(tmp_path, config, form, "mxfp4")
    assert re.search(f"down_proj.* has 24\n{WARNING}", capsys.readouterr().err)
    check(folder, config, "mxfp4", lambda name: name.endswith(ROUNDED) and not re.search(r"\d\.down_proj", name))
    ignored = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    assert ignored == [r"re:.*\.mlp\.experts\.\d+\.down_proj$", r"re:.*\.mlp\.gate$"]
    check_refused_by_transformers(folder)


@pytest.mark.parametrize(
    ("name", "form"), [("granitemoe", "fused"), ("qwen3_moe", "one by one"), ("qwen3_5_moe", "apart")]
)
def test_experts_that_are_kept_are_stacked(tmp_path, capsys, name, form):
    folder = converted(tmp_path, CONFIGS[name], form, "nvfp4", "--keep", "body")
    assert WARNING not in capsys.readouterr().err
    oracle = check(folder, CONFIGS[name], "nvfp4", lambda tensor: tensor == "lm_head.weight", "fused")
    check_in_transformers(folder, oracle)
