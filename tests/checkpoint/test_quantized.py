"""Quantized safetensors checkpoints, with tensors named as each producer names them."""

import ml_dtypes
import numpy as np
import pytest
import torch

import nybble
from support.checkpoints import write_json, write_model
from support.conversions import to_torch
from support.errors import refused
from support.exports import assert_values
from support.weights import BF16, E4M3, random_stored, to_words

MODULE = "model.layers.0.mlp.down_proj"
NAME = f"{MODULE}.weight"
E8M0 = ml_dtypes.float8_e8m0fnu
MODELOPT = {"quant_method": "modelopt", "config_groups": {"group_0": {"weights": {"num_bits": 4, "type": "float"}}}}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
FP8 = {"quant_method": "fp8"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int", "iters": 50}


def write(folder, settings, parts, prefix=f"{MODULE}.", shards=None):
    tensors = {prefix + name: to_torch(array) for name, array in parts.items()}
    return write_model(folder, {"quantization_config": settings} if settings else {}, tensors, shards)


def open_module(folder, settings, parts):
    return nybble.open_checkpoint(write(folder, settings, parts))[NAME]


def nvfp4(seed=0):
    _, given, values = random_stored("nvfp4", 24, 64, seed)
    scales = {"weight_scale": given["scales"].view(E4M3), "weight_scale_2": given["global_scale"]}
    return {"weight": given["codes"], **scales}, values


def words(name, n=24, k=256):
    _, given, values = random_stored(name, n, k)
    return {key: value for key, value in given.items() if isinstance(value, np.ndarray)}, values


def without(parts, name):
    return {key: value for key, value in parts.items() if key != name}


@pytest.mark.parametrize("settings", [MODELOPT, None])
def test_modelopt_nvfp4(tmp_path, settings):
    parts, values = nvfp4()
    tensors = nybble.open_checkpoint(write(tmp_path, settings, parts | {"bias": np.ones(24, BF16)}))
    assert (set(tensors), len(tensors)) == ({NAME, f"{MODULE}.bias"}, 2)
    assert tensors[NAME].format == "nvfp4"
    assert_values(tensors[NAME], values)
    assert f"{NAME}_scale" not in tensors
    with pytest.raises(KeyError):
        tensors[f"{NAME}_scale"]


def test_experts_keep_their_own_global_scales_whatever_their_input_scales(tmp_path):
    experts, parts = [nvfp4(seed) for seed in range(5)], {}
    for i, input_scale in enumerate([0.5, None, 0, 1e-42, np.inf]):
        extra = {} if input_scale is None else {"input_scale": np.float32(input_scale)}
        parts |= {f"experts.{i}.{name}": array for name, array in (experts[i][0] | extra).items()}
    tensors = nybble.open_checkpoint(write(tmp_path, MODELOPT, parts, prefix=""))
    stack = nybble.Weight.concat([tensors[f"experts.{i}.weight"] for i in range(5)], axis=-3)
    assert_values(stack, np.stack([values for _, values in experts]))


@pytest.mark.parametrize(
    ("name", "settings", "scale_name", "stored_as"),
    [
        ("fp8-tensor", FP8, "weight_scale", np.asarray),
        ("fp8-tensor", MODELOPT, "weight_scale", np.ravel),
        ("fp8", MODELOPT, "weight_scale", np.ravel),
        ("fp8", FP8, "weight_scale", np.asarray),
        ("fp8-block", FP8 | {"weight_block_size": [128, 128]}, "weight_scale_inv", np.asarray),
        ("fp8-block", FP8 | {"weight_block_size": [128, 128]}, "scale", np.asarray),
        ("fp8-block", MODELOPT, "weight_scale", lambda scales: scales[:, None, :, None]),
        ("mxfp8", MODELOPT, "weight_scale", np.asarray),
        ("mxfp8", {"quant_method": "mxfp8"}, "weight_scale_inv", lambda scales: scales.view(E8M0)),
    ],
)
def test_fp8(tmp_path, name, settings, scale_name, stored_as):
    _, given, values = random_stored(name, 576, 288)
    weight = open_module(
        tmp_path, settings, {"weight": given["codes"].view(E4M3), scale_name: stored_as(given["scales"])}
    )
    assert weight.format == name.partition("-")[0]
    assert_values(weight, values)


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16, E8M0])
def test_the_dtype_of_block_scales_says_how_to_read_them(tmp_path, dtype):
    parts = {"weight": np.full((130, 128), 1.5, E4M3), "weight_scale_inv": np.float32([[0.25], [8]]).astype(dtype)}
    weight = open_module(tmp_path, FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}, parts)
    assert_values(weight, np.repeat([0.375, 12], [128, 2])[:, None] * np.ones(128))


def test_gptqmodels_fp8_scales_divide(tmp_path):
    parts = {"weight": np.full((2, 128), 1.5, E4M3), "weight_scale_inv": np.float32([4, 0.5])}
    weight = open_module(tmp_path, FP8 | {"weight_scale_method": "row", "weight_scale_semantics": "inverse"}, parts)
    assert_values(weight, np.float32([[0.375], [3]]) * np.ones(128))


def test_auto_rounds_floats(tmp_path):
    _, given, values = random_stored("mxfp4", 8, 96)
    parts = {"weight_packed": given["codes"], "weight_scale": given["scales"]}
    settings = AUTO_ROUND | {"packing_format": "auto_round:llm_compressor", "group_size": 32}
    assert_values(open_module(tmp_path / "float", settings | {"data_type": "mx_fp"}, parts), values)
    with refused("data_type is 'mx_int'"):
        open_module(tmp_path / "int", settings | {"data_type": "mx_int"}, parts)


def test_symmetric_awq_without_zero_points(tmp_path):
    codes = np.random.default_rng(0).integers(0, 16, (8, 128))
    parts = {"qweight": to_words(codes[[0, 2, 4, 6, 1, 3, 5, 7]].T, 4), "scales": np.ones((1, 8), np.float16)}
    assert_values(open_module(tmp_path, AWQ | {"zero_point": False}, parts), codes - 8.0)


def test_a_rotation_in_the_side_file_alone(tmp_path):
    write_json(write(tmp_path, GPTQ | {"rotation": None}, GPTQ_PARTS) / "quantize_config.json", {"rotation": "random"})
    with refused("'rotation' set to 'random'"):
        nybble.open_checkpoint(tmp_path)


def test_mxfp4_experts_in_an_fp8_model(tmp_path):
    _, given, values = random_stored("mxfp4", 8, 96)
    parts = {"weight": given["codes"].view(np.int8), "scale": given["scales"].view(E8M0)}
    assert_values(open_module(tmp_path, FP8 | {"weight_block_size": [128, 128]}, parts), values)


@pytest.mark.parametrize("stem", ["mlp.experts.gate_up_proj_", "block.0.mlp.mlp1_weight."])
def test_gpt_oss(tmp_path, stem):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks, scales = rng.integers(0, 256, (3, 10, 90, 16), np.uint8), rng.integers(110, 130, (3, 10, 90), np.uint8)
    expected = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32).mT
    settings = {"quant_method": "mxfp4"} if stem.endswith("_") else None
    tensors = nybble.open_checkpoint(write(tmp_path, settings, {"blocks": blocks, "scales": scales}, stem))
    assert list(tensors) == [stem[:-1]]
    assert_values(tensors[stem[:-1]], expected.cpu().numpy())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("awq", AWQ),
        ("awq", AWQ | {"zero_point": False}),
        ("awq", AWQ | {"backend": "autoawq", "do_fuse": False, "fuse_max_seq_len": 512}),
        ("awq", AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
        ("gptq", AUTO_ROUND),
        ("gptq", AUTO_ROUND | {"packing_format": "auto_round:auto_gptq", "extra_config": {"attn": {"bits": 8}}}),
        ("gptq-act-order-g32", AUTO_ROUND | {"model_free": True, "extra_config": {"down_proj": {"group_size": 32}}}),
        ("gptq-8bit-v2", AUTO_ROUND | {"packing_format": "auto_round", "extra_config": {MODULE: {"bits": 8}}}),
        ("gptq-act-order-g32", AUTO_ROUND | {"extra_config": {".*down_proj.*": {"group_size": 32}}}),
        ("gptq", GPTQ | {"rotation": None, "adapter": {}, "meta": {"quantizer": ["gptqmodel"]}, "damp_percent": 0.1}),
        ("gptq", GPTQ),
        ("gptq", GPTQ | {"desc_act": True, "checkpoint_format": "gptq"}),
        ("gptq-act-order", GPTQ | {"desc_act": True}),
        ("gptq-act-order-g32", GPTQ | {"desc_act": False, "group_size": 32}),
        ("gptq-8bit-v2", GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}),
        ("gptq-8bit-v2", GPTQ | {"bits": 8, "format": "gptq_v2"}),
        ("gptq-act-order-g32", GPTQ | {"dynamic": {r"-:.*attn": {}, r"+:.*\.mlp\.": {"group_size": 32}}}),
    ],
)
@pytest.mark.parametrize("k", [256, 192])
def test_awq_and_gptq(tmp_path, name, settings, k):
    parts, values = words(name, k=k)
    tensors = nybble.open_checkpoint(write(tmp_path, settings, parts))
    assert list(tensors) == [NAME]
    assert tensors[NAME].format == name.partition("-")[0]
    assert_values(tensors[NAME], values)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq-8bit-v2", "quantize_config.json", {"bits": 8, "group_size": 128, "checkpoint_format": "gptq_v2"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, name, file, settings):
    parts, values = words(name)
    write_json(write(tmp_path, None, parts) / file, settings)
    assert_values(nybble.open_checkpoint(tmp_path)[NAME], values)


def test_settings_under_text_config(tmp_path):
    parts, values = words("awq")
    write_json(write(tmp_path, None, parts) / "config.json", {"text_config": {"quantization_config": AWQ}})
    assert_values(nybble.open_checkpoint(tmp_path)[NAME], values)


@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("bits", "stored_zero"), [(4, 7), (4, 8), (8, 127), (8, 128)])
def test_symmetric_gptq_under_either_label(tmp_path, label, bits, stored_zero):
    codes = np.random.default_rng(0).integers(0, 2**bits, (8, 128))
    zeros = to_words(np.full((1, 8), stored_zero), bits)
    parts = {"qweight": to_words(codes, bits).T, "qzeros": zeros, "scales": np.ones((1, 8), np.float16)}
    weight = open_module(tmp_path, GPTQ | {"bits": bits, "sym": True, "checkpoint_format": label}, parts)
    assert_values(weight, codes - 2.0 ** (bits - 1))


@pytest.mark.parametrize("symmetric", [True, False])
def test_act_order_and_unpacked_zero_points_in_older_compressed_tensors(tmp_path, symmetric):
    rng = np.random.default_rng(0)
    codes, g_idx = rng.integers(0, 16, (8, 256)), rng.permutation(np.arange(256, dtype=np.int32) // 128)
    scales = rng.uniform(1, 2, (8, 2)).astype(np.float16)
    parts = {"packed": to_words(codes, 4), "scale": scales, "g_idx": g_idx, "shape": np.array([8, 256])}
    zeros = parts["zero_point"] = rng.integers(-8, 8, (8, 2), np.int8) * (not symmetric)
    weights = {"num_bits": 4, "group_size": 128, "actorder": "group", "symmetric": symmetric}
    group = {"targets": ["Linear"], "weights": weights}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    tensors = nybble.open_checkpoint(write(tmp_path, settings, parts, f"{NAME}_"))
    assert_values(tensors[NAME], (codes - 8.0 - zeros[:, g_idx]) * scales[:, g_idx])


def test_dense_tensors_are_arrays(tmp_path):
    matrix = random_stored("bf16", 3, 5).arguments["matrix"]
    folder = write(tmp_path, None, {"weight": matrix})
    for source in (folder, str(folder), folder / "model.safetensors"):
        array = nybble.open_checkpoint(source)[NAME]
        assert (array.dtype, array.tolist(), array.flags.writeable) == (BF16, matrix.tolist(), False)


def test_parts_in_different_shards_are_read_only_when_asked_for(tmp_path):
    parts, values = nvfp4()
    write(tmp_path, MODELOPT, parts | {"bias": np.ones(24, BF16)}, shards=4)
    next(tmp_path.glob("*00004-of*")).unlink()
    tensors = nybble.open_checkpoint(tmp_path)
    assert len(tensors) == 2
    assert_values(tensors[NAME], values)
    with refused("has no model.safetensors-00004-of-00004"):
        tensors[f"{MODULE}.bias"]


def test_a_lone_shard_is_not_taken_for_the_model(tmp_path):
    write(tmp_path, None, {"weight": np.ones((2, 2), BF16), "bias": np.ones(2, BF16)}, shards=2)
    next(tmp_path.glob("*00002-of*")).unlink()
    (tmp_path / "model.safetensors.index.json").unlink()
    with refused("has neither model.safetensors nor model.safetensors.index.json"):
        nybble.open_checkpoint(tmp_path)


NVFP4_PARTS, AWQ_PARTS, GPTQ_PARTS = nvfp4()[0], words("awq")[0], words("gptq")[0]
FP8_PARTS = {"weight": np.ones((8, 256), E4M3), "weight_scale": np.float32(1)}
UNREADABLE = {
    "scaled inputs": (MODELOPT, NVFP4_PARTS | {"pre_quant_scale": np.ones(64, BF16)}, "pre_quant_scale"),
    "low rank": (MODELOPT, NVFP4_PARTS | {"svdquant_lora_a": np.ones((2, 64), BF16)}, "svdquant_lora_a"),
    "no global scale": (MODELOPT, without(NVFP4_PARTS, "weight_scale_2"), "scale_2 tensor is missing"),
    "no block scales": (MODELOPT, without(NVFP4_PARTS, "weight_scale"), "scale tensor is missing"),
    "no scales": (MODELOPT, {"weight": NVFP4_PARTS["weight"]}, "uint8, but has no scales"),
    "nan scale": (MODELOPT, NVFP4_PARTS | {"weight_scale_2": np.float32("nan")}, "global_scale holds NaN"),
    "modelopt int4": (MODELOPT, {**FP8_PARTS, "weight": np.ones((4, 256), np.uint8)}, "no format that nybble reads"),
    "e5m2": (FP8, FP8_PARTS | {"weight": np.ones((8, 256), ml_dtypes.float8_e5m2)}, "float8_e5m2"),
    "fnuz": (FP8, FP8_PARTS | {"weight": np.ones((8, 256), ml_dtypes.float8_e4m3fnuz)}, "float8_e4m3fnuz"),
    "fp8 zero point": (FP8, FP8_PARTS | {"weight_zero_point": np.float32(1)}, "zero points"),
    "fp8 two scales": (FP8, FP8_PARTS | {"weight_scale_inv": np.float32(2)}, "scale tensor, for which fp8"),
    "fp8 global scale": (FP8, FP8_PARTS | {"weight_scale_2": np.float32(2)}, "scale_2 tensor, for which fp8"),
    "nvfp4 two global scales": (MODELOPT, NVFP4_PARTS | {"weight_global_scale": np.float32(2)}, "global_scale tensor"),
    "nvfp4 g_idx": (MODELOPT, NVFP4_PARTS | {"weight_g_idx": np.zeros(64, np.int32)}, "g_idx tensor, for which"),
    "awq g_idx": (AWQ, AWQ_PARTS | {"g_idx": np.arange(256, dtype=np.int32) % 2}, "g_idx tensor, for which awq"),
    "fp8 narrow blocks": (FP8 | {"weight_block_size": [64, 64]}, FP8_PARTS, "multiple of 128"),
    "fp8 as awq": (AWQ, FP8_PARTS, "float8_e4m3fn with scales beside it, but quant_method is 'awq'"),
    "nvfp4 as gptq": (GPTQ, NVFP4_PARTS, "uint8 with scales beside it, but quant_method is 'gptq'"),
    "awq gemv": (AWQ | {"version": "gemv"}, AWQ_PARTS, "version .* is 'gemv'"),
    "awq marlin": (AWQ | {"version": "Marlin"}, AWQ_PARTS, "version .* is 'marlin'"),
    "awq 3 bits": (AWQ | {"bits": 3}, AWQ_PARTS, "bits .* is 3"),
    "awq no zeros": (AWQ, without(AWQ_PARTS, "qzeros"), "qzeros tensor is missing"),
    "awq as gptq": (GPTQ, AWQ_PARTS, "qweight has shape"),
    "gptq as awq": (AWQ, GPTQ_PARTS, "qweight has shape"),
    "gptq 3 bits": (GPTQ | {"bits": 3}, GPTQ_PARTS, "bits .* is 3"),
    "gptq wrong bits": (GPTQ | {"bits": 8}, GPTQ_PARTS, "qzeros has shape"),
    "gptq wrong groups": (GPTQ | {"group_size": 64}, GPTQ_PARTS, "scales has 2 groups"),
    "gptq marlin": (GPTQ | {"checkpoint_format": "marlin"}, GPTQ_PARTS, "is 'marlin'"),
    "gptq old marlin": (GPTQ | {"is_marlin_format": True}, GPTQ_PARTS, "is_marlin_format"),
    "gptq 16-bit words": (GPTQ, GPTQ_PARTS | {"qweight": np.ones((64, 24), np.int16)}, "qweight is int16"),
    "gptq bad pattern": (GPTQ | {"dynamic": {"+:(": {}}}, GPTQ_PARTS, "no regular expression"),
    "one target": (
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"g": {"targets": "Linear", "weights": {"type": "float"}}},
        },
        FP8_PARTS,
        "targets .* must be a JSON array",
    ),
    "no settings": (None, GPTQ_PARTS, "quant_method .* is None"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_a_matrix_that_cannot_be_read_is_named_and_spares_the_others(tmp_path, case):
    settings, parts, message = UNREADABLE[case]
    tensors = nybble.open_checkpoint(write(tmp_path, settings, parts | {"bias": np.float32([1, 2])}))
    with refused(f"tensor {NAME}.*{message}"):
        tensors[NAME]
    assert tensors[f"{MODULE}.bias"].tolist() == [1, 2]


ROTATION = {"config_groups": {"u": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method .* is 'bitsandbytes'"),
        (GPTQ | {"rotation": "hadamard"}, "'rotation' set to 'hadamard'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "'adapter' set to"),
        (GPTQ | {"dynamic": {".*": {"unheard_of": 1}}}, "'unheard_of' set to 1"),
        (AWQ | {"backend": "llm-awq"}, "backend .* is 'llm-awq'"),
        (AUTO_ROUND | {"spinquant_config": {"r4": True}}, "'spinquant_config' set to"),
        (AUTO_ROUND | {"extra_config": {MODULE: {"rotation_config": {"block_size": 32}}}}, "'rotation_config' set to"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format .* is 'auto_round:mlx'"),
        ({"quant_method": "compressed-tensors", "moe_sparsity_config": {"method": "novice"}}, "replaces experts"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"sub_block_structure": [1, 8]}}},
            },
            "'sub_block_structure' set to",
        ),
        ("awq", "quantization_config .* must be a JSON object"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        ({"quant_method": "compressed-tensors", "transform_config": ROTATION}, "rotates activations"),
        (
            {"transform_config": {"config_groups": {"u": {"apply": {"location": "input"}}}}},
            "apply .* must be a JSON array",
        ),
    ],
)
def test_a_checkpoint_that_cannot_be_read(tmp_path, settings, message):
    with refused(message):
        nybble.open_checkpoint(write(tmp_path, settings, FP8_PARTS))


def test_a_matrix_stored_twice(tmp_path):
    with refused(f"{NAME} both quantized and not"):
        open_module(tmp_path, AWQ, AWQ_PARTS | {"weight": np.ones((24, 256), BF16)})


def test_bad_sources(tmp_path):
    with refused("source is 3", TypeError):
        nybble.open_checkpoint(3)
    for name in ("absent.gguf", "absent.safetensors", "absent"):
        with refused("no such f"):
            nybble.open_checkpoint(tmp_path / name)
    with refused("has neither"):
        nybble.open_checkpoint(tmp_path)
    file = write(tmp_path, FP8, FP8_PARTS) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with refused("model.safetensors is truncated"):
        nybble.open_checkpoint(tmp_path)


def test_an_empty_source_is_not_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, FP8, FP8_PARTS))
    with refused("source is ''"):
        nybble.open_checkpoint("")


def first_shard(folder, settings, parts, *elsewhere):
    """Of two, where the second holds the parts that are named."""
    files = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    placed = {name: files[name in elsewhere] for name in parts}
    for file in files:
        write(folder, settings, {name: array for name, array in parts.items() if placed[name] == file})
        (folder / "model.safetensors").rename(folder / file)
    write_json(folder / "model.safetensors.index.json", {"weight_map": {f"{MODULE}.{n}": f for n, f in placed.items()}})
    return nybble.open_checkpoint(folder / files[0])


def test_one_shard_takes_the_rest_of_its_matrices_from_the_others(tmp_path):
    parts, values = words("gptq-act-order")
    parts |= {"bias": np.ones(24, BF16)}
    tensors = first_shard(tmp_path / "codes", GPTQ | {"desc_act": True}, parts, "g_idx", "bias")
    assert list(tensors) == [NAME]
    assert_values(tensors[NAME], values)
    assert list(first_shard(tmp_path / "scales", GPTQ, parts, "qweight")) == [f"{MODULE}.bias"]


def test_one_shard_does_not_hide_what_makes_a_matrix_unreadable(tmp_path):
    settings, parts, _ = UNREADABLE["scaled inputs"]
    with refused("it comes with pre_quant_scale"):
        first_shard(tmp_path, settings, parts, "pre_quant_scale")[NAME]


def test_a_file_that_the_index_does_not_name_stands_alone(tmp_path):
    first_shard(tmp_path, MODELOPT, UNREADABLE["scaled inputs"][1], "pre_quant_scale")
    parts, values = nvfp4(seed=1)
    assert_values(nybble.open_checkpoint(write(tmp_path, MODELOPT, parts) / "model.safetensors")[NAME], values)
