import json

import pytest
import torch
from safetensors.torch import save_file

from nybble.checkpoint import Checkpoint
from nybble.checkpoint.safetensors import Safetensors
from support.checkpoints import write_json, write_model
from support.errors import refused

DTYPES = ["bool", "uint8", "int8", "int16", "uint16", "int32", "int64", "float16", "float32", "float64", "bfloat16"]


def raw_file(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.parametrize("dtype", [*DTYPES, "float8_e4m3fn", "float8_e5m2"])
def test_every_type_is_mapped_without_a_copy(tmp_path, dtype):
    expected = torch.arange(15).reshape(3, 5).to(getattr(torch, dtype))
    save_file({"x": expected, "scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}, tmp_path / "f", {"by": "a test"})
    tensors = Safetensors(tmp_path / "f")
    assert set(tensors) == {"x", "scalar", "empty"}
    assert tensors["x"].dtype.name == dtype
    assert tensors["x"].astype(float).tolist() == expected.double().tolist()
    assert not tensors["x"].flags.owndata
    assert not tensors["x"].flags.writeable
    assert tensors["scalar"] == 2.5
    assert tensors["empty"].shape == (0, 3)


def test_four_bit_types_stay_packed(tmp_path):
    (tmp_path / "f").write_bytes(raw_file({"x": {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]}}, b"abcd"))
    assert Safetensors(tmp_path / "f")["x"].tolist() == [[97, 98], [99, 100]]


def entry(shape, offsets):
    return {"x": {"dtype": "F32", "shape": shape, "data_offsets": offsets}}


BROKEN = {
    "empty": b"",
    "short": b"\x10\x00",
    "huge header": (2**62).to_bytes(8, "little") + b"{}",
    "cut header": raw_file(entry([2], [0, 8]))[:20],
    "cut data": raw_file(entry([2], [0, 8]), bytes(7)),
    "wrong size": raw_file(entry([3], [0, 8]), bytes(8)),
    "huge shape": raw_file(entry([2**62, 2**62], [0, 8]), bytes(8)),
    "negative shape": raw_file(entry([-2], [0, 8]), bytes(8)),
    "no object": raw_file([1, 2]),
    "web page": b"<!DOCTYPE html><html></html>",
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_are_named(tmp_path, name):
    (tmp_path / "weights").write_bytes(BROKEN[name])
    with refused("weights is truncated or is not a safetensors file"):
        Safetensors(tmp_path / "weights")


def test_lfs_pointer(tmp_path):
    (tmp_path / "f").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with refused("git lfs pull"):
        Safetensors(tmp_path / "f")


def test_a_shard_is_needed_only_when_it_is_read(tmp_path):
    write_model(tmp_path, {}, {"a": torch.ones(2), "b": torch.zeros(3)}, shards=2)
    next(tmp_path.glob("*00002-of*")).unlink()
    tensors = Checkpoint(tmp_path).tensors()
    assert "b" in tensors
    assert tensors["a"].tolist() == [1, 1]
    with refused("has no model.safetensors-00002-of-00002"):
        tensors["b"]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({}, "no weight_map"),
        ({"weight_map": {"b": "../other"}}, "in its folder"),
        ({"weight_map": {"b": 3}}, "in its folder"),
        ({"weight_map": {"b": "shard.safetensors"}}, "does not hold it"),
    ],
)
def test_bad_index(tmp_path, index, message):
    write_model(tmp_path, {}, {"a": torch.ones(2)})
    (tmp_path / "model.safetensors").rename(tmp_path / "shard.safetensors")
    write_json(tmp_path / "model.safetensors.index.json", index)
    with refused(message):
        Checkpoint(tmp_path).tensors()["b"]


@pytest.mark.parametrize("unlisted", ["proj.g_idx", "lm_head.weight"])
def test_an_index_that_leaves_out_part_of_the_model(tmp_path, unlisted):
    write_model(tmp_path, {}, {name: torch.ones(2) for name in ("proj.weight", "mtp.fc.weight", unlisted)})
    (tmp_path / "model.safetensors").rename(tmp_path / "shard.safetensors")
    index, placed = tmp_path / "model.safetensors.index.json", {"proj.weight": "shard.safetensors"}
    write_json(index, {"weight_map": placed})
    with refused(f"holds tensor '{unlisted}', but .* does not list it"):
        Checkpoint(tmp_path).tensors()["proj.weight"]
    write_json(index, {"weight_map": placed | {unlisted: "shard.safetensors"}})
    assert Checkpoint(tmp_path).tensors()["proj.weight"].tolist() == [1, 1]
