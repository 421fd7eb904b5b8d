"""What `nybble quantize` writes, as transformers and nybble read it."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import nybble
from nybble.checkpoint import writer
from support.exports import assert_values, plain
from support.models import SMOL, TINY, arrays_of, oracle_logits, random_model, random_tokens, relative_error
from support.quantizing import (
    CONFIGS,
    ERRORS,
    FORMATS,
    bf16_arrays,
    extreme_matrices,
    quantized,
    values_of,
    write_source,
)

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

BODY = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
BODY |= {"in_proj_qkv", "in_proj_z", "out_proj"}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def open_in_transformers(folder, loader=transformers.AutoModelForCausalLM, **options):
    model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    with torch.no_grad():
        assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()  # the first pass unpacks the weights
    return model


def low_bit(folder):
    return {name for name, tensor in nybble.open_checkpoint(folder).items() if isinstance(tensor, nybble.Weight)}


def body_of(names):
    return {name for name in names if name.split(".")[-2] in BODY and not name.startswith("mtp.")}


def assert_same_weights(folder, model, rename=lambda name: name):
    """transformers rounds a scale and then the product to 16 bits, where nybble keeps float32."""
    theirs = model.state_dict()
    for name, tensor in nybble.open_checkpoint(folder).items():
        if rename(name):
            actual = theirs[rename(name)].float().numpy()
            relative, subnormal = (2**-7, 2**-24) if isinstance(tensor, nybble.Weight) else (0, 0)
            np.testing.assert_allclose(actual, values_of(tensor), rtol=relative, atol=subnormal, err_msg=name)


def oracle_for(folder, config):
    """transformers in float32, holding the same values."""
    tensors = {name.replace("language_model.", ""): tensor for name, tensor in nybble.open_checkpoint(folder).items()}
    oracle = random_model(config | {"tie_word_embeddings": HEAD not in tensors})
    for name, array in arrays_of(oracle).items():
        array.copy_(torch.tensor(values_of(tensors[name if name in tensors else name.removeprefix("model.")])))
    return oracle


def assert_nybble_runs(folder, config):
    oracle, tokens = oracle_for(folder, config), random_tokens(config, 24)
    logits = nybble.load(folder, device="cpu").context(24).prefill(tokens, all_logits=True)
    assert relative_error(logits, oracle_logits(oracle, tokens)) < 1e-3


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", CONFIGS)
def test_both_read_the_same_model(tmp_path, name, format):
    config, arrays = CONFIGS[name], bf16_arrays(CONFIGS[name])
    folder = quantized(write_source(tmp_path / "source", config, arrays, shards=2), tmp_path / "out", format)
    assert low_bit(folder) == body_of(arrays) | (arrays.keys() & {HEAD})
    model = open_in_transformers(folder)
    assert_same_weights(folder, model)
    assert_nybble_runs(folder, config)
    for tensor, array in arrays.items():
        error = relative_error(model.state_dict()[tensor].float(), array.float())
        assert ERRORS[format] / 2 < error < ERRORS[format] if tensor in body_of(arrays) | {HEAD} else error == 0
    at_once = transformers.CompressedTensorsConfig(dequantize=True)
    assert_same_weights(folder, open_in_transformers(folder, quantization_config=at_once))


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "int4"])  # whose scales are searched
def test_the_values_are_those_of_quantize(tmp_path, format):
    source = write_source(tmp_path / "source", CONFIGS["llama"])
    before, after = map(nybble.open_checkpoint, (source, quantized(source, tmp_path / "out", format)))
    head = nybble.open_checkpoint(quantized(source, tmp_path / "head", format, "--keep", "body"))[HEAD]
    assert_values(head, nybble.dequantize(nybble.quantize(before[EMBEDDING], format)))
    for name in (f"model.layers.1.{module}.weight" for module in ("self_attn.o_proj", "mlp.down_proj")):
        assert_values(after[name], nybble.dequantize(nybble.quantize(before[name], format)))


def test_projections_of_one_input_share_a_global_scale(tmp_path):
    arrays = bf16_arrays(CONFIGS["qwen3_5"])
    arrays["model.layers.3.self_attn.k_proj.weight"] = arrays["model.layers.3.self_attn.k_proj.weight"].half() * 3
    source = write_source(tmp_path / "source", CONFIGS["qwen3_5"], arrays)
    stored = load_file(quantized(source, tmp_path / "out", "nvfp4") / "model.safetensors")
    for modules in (
        [f"3.self_attn.{x}_proj" for x in "qkv"],
        ["0.mlp.gate_proj", "0.mlp.up_proj"],
        ["0.linear_attn.in_proj_qkv", "0.linear_attn.in_proj_z"],
    ):
        peak = max(arrays[f"model.layers.{module}.weight"].abs().max().item() for module in modules)
        (scale,) = {stored[f"model.layers.{module}.weight_global_scale"].item() for module in modules}
        assert scale == pytest.approx(6 * 448 / peak)


@pytest.mark.parametrize(
    ("config", "size"),
    [(CONFIGS["llama"], 128), (CONFIGS["qwen3"], 64), (CONFIGS["qwen3_5"], 32), (TINY["qwen3"], None)],
)
def test_integer_groups_divide_every_row(tmp_path, config, size):
    folder = quantized(write_source(tmp_path / "source", config), tmp_path / "out", "int4")
    (group,) = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert group["weights"]["group_size"] == size
    assert_same_weights(folder, open_in_transformers(folder))


def test_matrices_that_a_format_cannot_hold_stay(tmp_path, capsys):
    source = write_source(tmp_path / "source", TINY["llama3"])
    folder = quantized(source, tmp_path / "out", "nvfp4")
    assert "3 of 21 matrices stay" in capsys.readouterr().err
    assert low_bit(folder) == {name for name in body_of(nybble.open_checkpoint(source)) if "down" not in name}
    assert_same_weights(folder, open_in_transformers(folder))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_and_a_matrix_of_zeros(tmp_path, dtype, format):
    arrays = {name: array.to(dtype) for name, array in bf16_arrays(CONFIGS["qwen3"]).items()}
    arrays["model.layers.0.mlp.down_proj.weight"].zero_()
    config = CONFIGS["qwen3"] | {"torch_dtype": str(dtype).removeprefix("torch.")}
    folder = quantized(write_source(tmp_path / "source", config, arrays), tmp_path / "out", format)
    assert plain(nybble.open_checkpoint(folder)[EMBEDDING]) == plain(arrays[EMBEDDING])
    assert_same_weights(folder, open_in_transformers(folder))


@pytest.mark.parametrize("keep", [None, "body", "head"])
@pytest.mark.parametrize("head", ["tied", "tied and stored", "tied but trained apart", "untied"])
def test_heads(tmp_path, head, keep):
    config = CONFIGS["qwen3_5"] | {"tie_word_embeddings": head != "untied"}
    arrays = bf16_arrays(config | {"tie_word_embeddings": head in ("tied", "tied and stored")})
    original = arrays.get(HEAD, arrays[EMBEDDING]).clone()
    arrays |= {HEAD: original} if head == "tied and stored" else {}
    source = write_source(tmp_path / "source", config, arrays)
    folder = quantized(source, tmp_path / "out", "int8", *(["--keep", keep] if keep else []))

    stays_tied = keep != "body" and head in ("tied", "tied and stored")
    keep = "head" if stays_tied else keep
    assert low_bit(folder) == {None: body_of(arrays) | {HEAD}, "body": {HEAD}, "head": body_of(arrays)}[keep]
    model = open_in_transformers(folder)
    assert model.config.tie_word_embeddings == stays_tied == (HEAD not in nybble.open_checkpoint(folder))
    assert relative_error(model.lm_head.weight.detach().float(), original.float()) <= (keep != "head") * ERRORS["int8"]
    assert_same_weights(folder, model)
    assert_nybble_runs(folder, config)


@pytest.mark.parametrize(
    ("format", "tied", "flags"), [("nvfp4", True, []), ("fp8", False, []), ("int4", False, ["--keep", "head"])]
)
def test_the_layout_of_released_qwen3_5(tmp_path, format, tied, flags):
    text = {key: value for key, value in CONFIGS["qwen3_5"].items() if tied or key != "tie_word_embeddings"}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 96}
    config = {"model_type": "qwen3_5", "tie_word_embeddings": tied, "text_config": text, "vision_config": vision}
    torch.manual_seed(0)
    whole = transformers.Qwen3_5ForConditionalGeneration(
        transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    )
    arrays = {name: array.bfloat16() for name, array in arrays_of(whole).items() if ".visual." in name}
    for name, array in bf16_arrays(text | {"tie_word_embeddings": tied}).items():
        arrays[name.replace("model.", "model.language_model.")] = array
        if name.startswith("model.layers.3."):
            arrays[name.replace("model.layers.3.", "mtp.layers.0.")] = array.clone()
    arrays["mtp.fc.weight"] = torch.randn(96, 192).bfloat16()
    source = write_source(tmp_path / "source", config, arrays, shards=1)
    (source / "preprocessor_config.json").write_text('{"patch_size": 16}')
    folder = quantized(source, tmp_path / "out", format, *flags)

    tensors = nybble.open_checkpoint(folder)
    assert low_bit(folder) == body_of(arrays) | (set() if tied or flags else {HEAD})
    assert all(plain(tensors[name]) == plain(arrays[name]) for name in arrays.keys() - low_bit(folder))
    assert (folder / "preprocessor_config.json").read_text() == '{"patch_size": 16}'
    whole = open_in_transformers(folder, transformers.AutoModelForImageTextToText)
    assert_same_weights(folder, whole, lambda name: not name.startswith("mtp.") and name)
    model = open_in_transformers(folder)
    in_text_model = lambda name: "mtp." not in name and "visual." not in name and name.replace("language_model.", "")  # noqa: E731
    assert_same_weights(folder, model, in_text_model)
    assert_nybble_runs(folder, text)


def test_weights_under_a_name_from_the_config(tmp_path):
    source = write_source(tmp_path / "source", CONFIGS["qwen3"] | {"transformers_weights": "own.safetensors"})
    (source / "model.safetensors").rename(source / "own.safetensors")
    folder = quantized(source, tmp_path / "out", "int8")
    assert_same_weights(folder, open_in_transformers(folder))


@pytest.mark.parametrize("format", FORMATS)
def test_extreme_weights_give_finite_tensors(tmp_path, format):
    arrays = {name: array.float() for name, array in bf16_arrays(CONFIGS["llama"]).items()}
    extremes = torch.tensor(extreme_matrices(np.float32, 2.0**126))
    names = sorted(name for name in arrays if name.endswith(("o_proj.weight", "down_proj.weight")))
    for name, matrix in zip(names, extremes[[0, 1, 24, 30, -2, -1]], strict=True):
        arrays[name].zero_()[:6, :64] = matrix
    folder = quantized(write_source(tmp_path / "source", CONFIGS["llama"], arrays), tmp_path / "out", format)
    for name, tensor in load_file(folder / "model.safetensors").items():
        is_exponent = name.endswith("_scale") and tensor.dtype == torch.uint8
        assert (tensor.view(torch.float8_e8m0fnu) if is_exponent else tensor).float().isfinite().all(), name
    assert all(np.isfinite(values_of(tensor)).all() for tensor in nybble.open_checkpoint(folder).values())


def test_tensors_without_a_prefix(tmp_path):
    arrays = {name.removeprefix("model."): array for name, array in bf16_arrays(CONFIGS["qwen3_5"]).items()}
    folder = quantized(write_source(tmp_path / "source", CONFIGS["qwen3_5"], arrays), tmp_path / "out", "nvfp4")
    assert_same_weights(folder, open_in_transformers(folder), lambda name: name if name == HEAD else f"model.{name}")
    assert_nybble_runs(folder, CONFIGS["qwen3_5"])


def test_shards(tmp_path, monkeypatch):
    source = write_source(tmp_path / "source", CONFIGS["qwen3"])
    whole = load_file(quantized(source, tmp_path / "whole", "nvfp4") / "model.safetensors")
    monkeypatch.setattr(writer, "_SHARD_BYTES", 30_000)
    folder = quantized(source, tmp_path / "out", "nvfp4")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    assert len(shards) > 3
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in whole.values())
    for shard in shards.values():
        assert len(shard) == 1 or sum(tensor.nbytes for tensor in shard.values()) <= 30_000
        assert all(
            torch.equal(tensor.view(torch.uint8), whole[name].view(torch.uint8)) for name, tensor in shard.items()
        )
    assert_same_weights(folder, open_in_transformers(folder))
    assert_nybble_runs(folder, CONFIGS["qwen3"])


def test_a_real_model(tmp_path):
    folder = quantized(SMOL, tmp_path / "out", "nvfp4")
    model = nybble.load(folder, device="cpu")
    original, copied = map(transformers.AutoTokenizer.from_pretrained, (SMOL, folder))
    for text in (
        "Où est la forêt, señor?",
        "नमस्ते दुनिया, आप कैसे हैं?",
        "👩‍🚀 🇳🇿 🙂!",
        "def f(x):\n\treturn x**2  # 144\r\n",
    ):
        assert model.tokenize(text) == copied.encode(text) == original.encode(text)
        assert model.detokenize(model.tokenize(text)) == text
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = original.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert model.tokenize(chat) == ids
    assert "Paris" in model.generate(chat, max_tokens=16).text
    assert_same_weights(folder, open_in_transformers(folder), lambda name: "layers.29." in name and name)
