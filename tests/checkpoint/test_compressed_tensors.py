"""Checkpoints that compressed-tensors itself has quantized, packed and described."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import nybble
from support.checkpoints import write_json, write_model
from support.errors import refused
from support.exports import assert_values

pytest.importorskip("compressed_tensors")

from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

N, K = 200, 384


def preset(name, target="Linear"):
    return quantization.preset_name_to_scheme(name, [target])


def weights_only(**settings):
    return quantization.QuantizationScheme(targets=["Linear"], weights=quantization.QuantizationArgs(**settings))


def ranges(matrix, args):
    """The least and the greatest value under each scale."""
    sizes = {"tensor": (N, K), "channel": (1, K), "block": args.block_structure}
    height, width = sizes.get(args.strategy, (1, args.group_size))
    return [sign * torch.max_pool2d(sign * matrix[None], (height, width), ceil_mode=True)[0] for sign in (-1, 1)]


def write_compressed(folder, schemes, dtype=torch.float32, modules=("proj",), compress=True):
    """Returns the values that the library gives each module's weight."""
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(K, N, dtype=dtype) for name in (*modules, "lm_head")})
    model.requires_grad_(False)
    groups = {f"group_{i}": scheme for i, scheme in enumerate(schemes)}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    expected = {}
    for name in modules:
        layer, outer = model[name], None
        layer.weight.mul_(torch.rand(N, K // 32).repeat_interleave(32, 1) * 4).add_(0.01)
        args = layer.quantization_scheme.weights
        low, high = ranges(layer.weight, args)
        if hasattr(layer, "weight_global_scale"):
            outer = layer.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
        scale, zero = calculate_qparams(low, high, args, outer)
        layer.weight_scale.copy_(scale.reshape(layer.weight_scale.shape))
        layer.weight_zero_point.copy_(zero.reshape(layer.weight_scale.shape))
        arguments = layer.weight_scale, layer.weight_zero_point, args
        codes = quantization.quantize(layer.weight, *arguments, global_scale=outer)
        scale, zero = layer.weight_scale.float(), layer.weight_zero_point
        expected[name] = quantization.dequantize(codes.float(), scale, zero, args, global_scale=outer).numpy()
        if not compress:
            expected[name] = (
                quantization.fake_quantize(layer.weight, *arguments, global_scale=outer).to(dtype).float().numpy()
            )
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=None if compress else "dense")
    if compress:
        compressor.compress_model(model)
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    write_json(folder / "config.json", {})
    compressor.update_config(folder)
    return expected


SCHEMES = {
    "NVFP4": "nvfp4",
    "NVFP4A16": "nvfp4",
    "MXFP4": "mxfp4",
    "MXFP8": "mxfp8",
    "FP8": "fp8",
    "FP8_DYNAMIC": "fp8",
    "FP8_BLOCK": "fp8",
    "W4A16": "int4",
    "W4A16_ASYM": "int4",
    "W8A16": "int8",
    "W8A8": "int8",
    "W4AFP8": "int8",  # stored a byte to a code
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SCHEMES)
def test_presets(tmp_path, name, dtype):
    expected = write_compressed(tmp_path, [preset(name)], dtype)
    tensors = nybble.open_checkpoint(tmp_path)
    assert {key for key in tensors if "input_" not in key} == {
        "proj.weight",
        "proj.bias",
        "lm_head.weight",
        "lm_head.bias",
    }
    assert tensors["proj.weight"].format == SCHEMES[name]
    assert_values(tensors["proj.weight"], expected["proj"])
    assert isinstance(tensors["lm_head.weight"], np.ndarray)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("grouping", [{"group_size": 32}, {"strategy": "channel"}, {"strategy": "tensor"}], ids=str)
def test_integers(tmp_path, bits, symmetric, grouping):
    expected = write_compressed(tmp_path, [weights_only(num_bits=bits, symmetric=symmetric, **grouping)], torch.float16)
    assert_values(nybble.open_checkpoint(tmp_path)["proj.weight"], expected["proj"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*SCHEMES, "W3A16"])
def test_weights_saved_uncompressed_are_rounded_as_the_library_does(tmp_path, name, dtype):
    expected = write_compressed(tmp_path, [preset(name)], dtype, compress=False)
    assert_values(nybble.open_checkpoint(tmp_path)["proj.weight"], expected["proj"])


@pytest.mark.parametrize("status", ["frozen", "compressed", "decompressed"])
def test_floats_that_are_on_the_grid_already(tmp_path, status):
    rng = np.random.default_rng(0)
    scales, g_idx = rng.uniform(1, 2, (8, 2)).astype(np.float32), rng.permutation(np.arange(64) // 32)
    values = np.ascontiguousarray(rng.integers(-8, 8, (8, 64)).astype(np.float32) * scales[:, g_idx])
    parts = {"": values, "_scale": scales, "_g_idx": g_idx}
    tensors = {f"proj.weight{suffix}": torch.tensor(part) for suffix, part in parts.items()}
    groups = {"g": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups, "quantization_status": status}
    write_model(tmp_path, {"quantization_config": settings | {"format": "dense"}}, tensors)
    assert_values(nybble.open_checkpoint(tmp_path)["proj.weight"], values)


def test_floats_in_a_checkpoint_that_calls_itself_packed(tmp_path):
    write_compressed(tmp_path, [preset("FP8")], compress=False)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= {"format": "float-quantized", "quantization_status": "compressed"}
    write_json(tmp_path / "config.json", config)
    with refused("it is float32, but the config says that it is 'float-quantized'"):
        nybble.open_checkpoint(tmp_path)["proj.weight"]


def test_fp8_in_groups(tmp_path):
    expected = write_compressed(tmp_path, [weights_only(num_bits=8, type="float", group_size=128)])
    assert_values(nybble.open_checkpoint(tmp_path)["proj.weight"], expected["proj"])


def test_mixed_precision(tmp_path):
    schemes = [preset("W8A16"), preset("NVFP4A16", "re:.*_proj$"), preset("W4A16", "up_proj"), preset("FP8_BLOCK", "o")]
    formats = {"other": "int8", "gate_proj": "nvfp4", "up_proj": "int4", "o": "fp8"}
    expected = write_compressed(tmp_path, schemes, modules=formats)
    tensors = nybble.open_checkpoint(tmp_path)
    for name, format in formats.items():
        assert tensors[f"{name}.weight"].format == format
        assert_values(tensors[f"{name}.weight"], expected[name])


@pytest.mark.parametrize("name", ["W2A16", "W3A16", "W6A16", "MXFP6A16"])
def test_other_widths_are_refused(tmp_path, name):
    write_compressed(tmp_path, [preset(name)])
    with refused(r"tensor proj.weight: num_bits .* is \d, but must be 4"):
        nybble.open_checkpoint(tmp_path)["proj.weight"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("W4A16", {"num_bits": 8}, "packed has shape"),
        ("NVFP4A16", {"group_size": 32}, "the config's group_size is 32"),
        ("NVFP4A16", {"type": "int"}, "the config's type is 'int'"),
        ("W8A16", {"num_bits": 4}, "packed has shape"),
        ("W4A16", {"group_size": 64}, "scales has 3 groups"),
        ("W4A16", {"symmetric": False}, "zero_point tensor is missing"),
        ("W4A16_ASYM", {"symmetric": True}, "has zero points.* symmetric"),
        ("W4A16", {"actorder": "group"}, "g_idx tensor is missing"),
        ("MXFP4", {"group_size": 16}, "group_size is 16, but weight_scale is uint8"),
        ("FP8", {"type": "int"}, "type .* is 'int', but must be float"),
        ("FP8", {"num_bits": 4}, "num_bits .* is 4, but must be 8"),
        ("FP8_BLOCK", {"block_structure": [64, 128]}, "scales has shape"),
    ],
)
def test_a_configuration_that_contradicts_the_tensors(tmp_path, name, change, message):
    write_compressed(tmp_path, [preset(name)])
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"] |= change
    write_json(tmp_path / "config.json", config)
    with refused(f"tensor proj.weight: .*{message}"):
        nybble.open_checkpoint(tmp_path)["proj.weight"]


def test_a_quantized_module_that_the_config_ignores(tmp_path):
    write_compressed(tmp_path, [preset("W4A16")])
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["ignore"] = ["re:pro.*"]
    write_json(tmp_path / "config.json", config)
    with refused("the config's ignore list has 're:pro"):
        nybble.open_checkpoint(tmp_path)["proj.weight"]
