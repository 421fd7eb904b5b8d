"""A checkpoint passes through the host a piece at a time."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import nybble
from nybble.layers import Tensor
from nybble.loading import pieces
from nybble.loading.pieces import Pieces, pieces_of, share_of
from support.checkpoints import stored_as, write_model
from support.errors import refused
from support.families import FAMILIES
from support.gguf_models import write_file
from support.models import MOE, arrays_of, random_model
from support.ranks import KINDS, written
from support.weights import random_weight


def stored_bytes(source, **options):
    """Of all matrices on the GPU. Gains carry a mark of the size of what was imported, so those bits are left out."""
    backend, found = nybble.load(source, device="cuda", **options)._backend, []
    for linear in backend._matrices:
        for data, factors, *_ in (weight._arrays for weight in linear.weights):
            found += [np.empty(data.shape, np.uint8), np.empty(factors.shape, np.uint32)]
            backend.gpu.download(found[-2], data.address)
            backend.gpu.download(found[-1], factors.address)
            found[-1][..., 1] >>= 4
    return [array.tobytes() for array in found]


def check_pieces(source, monkeypatch, **options):
    expected, made, make = stored_bytes(source, **options), [], Pieces.__init__
    monkeypatch.setattr(pieces, "_MOST_PARAMETERS", 6500)
    monkeypatch.setattr(Pieces, "__init__", lambda self, *given: made.append(given[0]) or make(self, *given))
    assert stored_bytes(source, **options) == expected
    return {len(tensor.shape) for tensor in made}


@pytest.mark.parametrize("format", ["nvfp4", "gptq-act-order", "gguf"])
def test_pieces_of_low_bit_tensors(tmp_path, monkeypatch, device, format):
    source, _ = written(tmp_path, KINDS["mixture"] | {"num_hidden_layers": 1}, format)
    assert check_pieces(source, monkeypatch) == {2, 3}


@pytest.mark.parametrize("name", ["phi3", "gpt_oss"])
def test_pieces_of_fused_and_transposed_floats(tmp_path, monkeypatch, device, name):
    random_model(FAMILIES[name]).bfloat16().save_pretrained(tmp_path)
    assert 2 + (name == "gpt_oss") in check_pieces(tmp_path, monkeypatch)


def test_pieces_that_are_quantized_while_loading(tmp_path, monkeypatch, any_gpu):
    random_model(FAMILIES["gpt_oss"]).bfloat16().save_pretrained(tmp_path)
    assert check_pieces(tmp_path, monkeypatch, quantize="nvfp4") == {2, 3}


def test_errors_are_about_whole_tensors(tmp_path, monkeypatch, device):
    config = MOE["qwen3_moe"]
    arrays = {name: array.clone() for name, array in stored_as("one by one", arrays_of(random_model(config))).items()}
    monkeypatch.setattr(pieces, "_MOST_PARAMETERS", 6500)
    with refused(r"has shape \[409, 88\], but the config needs \[409, 80\]"):
        nybble.load(write_model(tmp_path, config | {"hidden_size": 80}, arrays), device="cuda")
    name = "model.layers.0.mlp.experts.7.up_proj.weight"
    arrays[name] = arrays[name].half()
    with refused("expert 7 is float16, but expert 6 is float32"):
        nybble.load(write_model(tmp_path, config, arrays), device="cuda")


def test_pieces_of_another_format_are_refused():
    experts = [nybble.Weight.concat([random_weight(name, 8, 256)[0]], -3) for name in ("Q4_K", "Q4_K", "Q6_K")]
    with refused("expert 2 is a Weight in Q6_K, but expert 0 is a Weight in Q4_K"):
        list(Pieces(Tensor("up", (3, 8, 256)), lambda rows: experts[rows.start], 1))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_share_of_pieces(axis):
    weight, values = random_weight("Q4_K", 256, 256)
    whole, runs, read = Tensor("up", (256, 256)), (range(20, 70), range(148, 198)), []
    source = Pieces(whole, lambda rows: read.extend(rows) or weight.slice(0, rows.start, rows.stop), 16)
    share = share_of(whole.cut(axis, runs), lambda _: source)
    joined = np.concatenate([nybble.dequantize(piece) for _, piece in pieces_of(share)])
    np.testing.assert_allclose(joined, values.take([*runs[0], *runs[1]], axis), atol=1e-6)
    assert (min(read), max(read)) == ((0, 255) if axis else (20, 197))


def resident_megabytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.parametrize("container", ["safetensors", "gguf"])
def test_a_files_pages_go_with_the_last_view(tmp_path, container):
    arrays = {f"tensor{i}": np.full((1024, 4096), i, np.float32) for i in range(6)}
    if container == "gguf":
        write_file(tmp_path / "model.gguf", "llama", {}, arrays)
    else:
        write_model(tmp_path, {}, {name: torch.from_numpy(array) for name, array in arrays.items()})
    tensors = nybble.open_checkpoint(tmp_path)
    held, before = tensors["tensor0"][1:], resident_megabytes()
    for i in range(6):
        view = tensors[f"tensor{i}"].T
        assert view.max() == i
        assert resident_megabytes() > before + 10
        del view
        assert resident_megabytes() < before + 8
    assert not held.any()
