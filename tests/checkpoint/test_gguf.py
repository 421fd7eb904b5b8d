"""Files from the gguf package's writer, and damaged ones."""

import os
import struct

import gguf
import numpy as np
import pytest

import nybble
from support.errors import refused
from support.exports import assert_values
from support.weights import BF16, OLDER_GGUF, random_stored

Type = gguf.GGMLQuantizationType


def write_gguf(path, tensors, alignment=None, **options):
    """`tensors` are arrays, or (blocks, type) pairs."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("words", ["a", "", "héllo"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_float32("epsilon", 1e-5)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(names, n=6, k=512):
    stored = {name: random_stored(name, n, k) for name in names}
    tensors = {name: (stored[name].arguments["blocks"], Type[name]) for name in names}
    return tensors, {name: stored[name].values for name in names}


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_every_type_in_one_file(tmp_path, alignment):
    names = OLDER_GGUF
    tensors, expected = quantized(names)
    opened = nybble.open_checkpoint(write_gguf(tmp_path / "model.gguf", tensors, alignment))
    assert list(opened) == names
    for name, weight in opened.items():
        assert weight.format == name
        assert_values(weight, expected[name])


@pytest.mark.parametrize(("name", "number"), [("Q1_0", 41), ("Q2_0", 42)])
def test_the_newest_types(tmp_path, name, number):
    stored = random_stored(name, 6, 512)
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, 0) + struct.pack("<Q1sIQQIQ", 1, b"w", 2, 512, 6, number, 0)
    (tmp_path / "model.gguf").write_bytes(header.ljust(96, b"\0") + stored.arguments["blocks"].tobytes())
    assert_values(nybble.open_checkpoint(tmp_path)["w"], stored.values)


def test_plain_tensors_are_read_only_arrays(tmp_path):
    dtypes = [np.float32, np.float16, np.float64, np.int8, np.int16, np.int32, np.int64]
    arrays = {np.dtype(dtype).name: np.arange(30, dtype=dtype).reshape(2, 3, 5) for dtype in dtypes}
    arrays["norm"] = np.float32([1, 2, 3])
    halves = np.arange(6).reshape(2, 3).astype(BF16)
    write_gguf(tmp_path / "model.gguf", arrays | {"bf16": (halves.view(np.uint8), Type.BF16)})
    opened = nybble.open_checkpoint(tmp_path)
    for name, array in (arrays | {"bf16": halves}).items():
        assert (opened[name].dtype, opened[name].tolist()) == (array.dtype, array.tolist())
        assert not opened[name].flags.writeable


@pytest.mark.parametrize("scale_name", ["ffn_up_exps.scale", "ffn_up_exps.weight.scale"])
def test_nvfp4_experts_take_their_global_scales(tmp_path, scale_name):
    _, given, values = random_stored("NVFP4", 15, 128)
    scales = np.float32([0.3, 7, 1e-3])
    tensors = {"ffn_up_exps.weight": (given["blocks"].reshape(3, 5, -1), Type.NVFP4), scale_name: scales}
    opened = nybble.open_checkpoint(write_gguf(tmp_path / "model.gguf", tensors))
    assert list(opened) == ["ffn_up_exps.weight"]
    expected = values.reshape(3, 5, 128) * scales[:, None, None]
    assert_values(opened["ffn_up_exps.weight"], expected)
    assert_values(nybble.Weight.from_export(opened["ffn_up_exps.weight"].export()), expected)


@pytest.fixture
def split(tmp_path):
    """Three parts, the first without tensors, and the values that they hold."""
    tensors, expected = quantized(["Q4_K", "IQ1_M", "Q6_K"])
    write_gguf(tmp_path / "model.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    return [tmp_path / f"model-{number:05}-of-00003.gguf" for number in (1, 2, 3)], expected


def test_a_split_model_opens_from_any_part_or_its_folder(split):
    parts, expected = split
    for source in (*parts, parts[0].parent):
        opened = nybble.open_checkpoint(source)
        assert list(opened) == list(expected)
        for name, values in expected.items():
            assert_values(opened[name], values)


def test_a_missing_swapped_or_renamed_part(split):
    (first, second, third), _ = split
    aside = second.rename(second.with_name("aside"))
    with refused("model-00002-of-00003.gguf is missing"):
        nybble.open_checkpoint(first)
    with refused("aside is one of 3 parts"):
        nybble.open_checkpoint(aside)
    third.rename(second), aside.rename(third)
    with refused(r"00002-of-00003.gguf has .* = \(2, 3\), but its name says \(1, 3\)"):
        nybble.open_checkpoint(first)


def test_a_part_of_another_model(split, tmp_path):
    parts, _ = split
    (tmp_path / "other").mkdir()
    tensors, _ = quantized(["Q4_0", "Q4_1", "Q5_0", "Q5_1"])
    write_gguf(tmp_path / "other/model.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    (tmp_path / "other" / parts[2].name).replace(parts[2])
    with refused("promises 3 tensors, but the model's parts hold 4"):
        nybble.open_checkpoint(parts[0])


def test_a_folder_of_several_models_leaves_the_choice_to_the_caller(tmp_path):
    for name in ("Q4_K", "Q8_0"):
        write_gguf(tmp_path / f"model-{name}.gguf", quantized([name])[0])
    with refused("holds several GGUF models.*model-Q4_K.gguf"):
        nybble.open_checkpoint(tmp_path)


def test_a_file_cut_at_any_byte(tmp_path):
    path = write_gguf(tmp_path / "cut.gguf", quantized(["Q4_0", "Q8_0"], 16, 32)[0])
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with refused("cut.gguf is (truncated|not a GGUF file)"):
            nybble.open_checkpoint(path)


def text(value):
    return struct.pack("<Q", len(value)) + value


def record(dimensions=(32, 2), kind=Type.Q8_0, offset=0, name=b"w"):
    return text(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, kind, offset)


def raw(records=(), keys=(), version=3, counts=None):
    header = b"GGUF" + struct.pack("<IQQ", version, *counts or (len(records), len(keys))) + b"".join([*keys, *records])
    return header + bytes(-len(header) % 32 + 1024)


DAMAGED = {
    "tensors": (raw(counts=(2**60, 0)), "claims 1152921504606846976 tensors"),
    "keys": (raw(counts=(0, 2**40)), "claims 1099511627776 keys"),
    "text": (raw(keys=[struct.pack("<Q", 2**50)]), "claims .* bytes of text"),
    "array": (raw(keys=[text(b"k") + struct.pack("<IIQ", 9, 8, 2**63)]), "claims .* elements"),
    "nesting": (raw(keys=[text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000]), "nest too deeply"),
    "key type": (raw(keys=[text(b"k") + struct.pack("<I", 77)]), "type 77"),
    "alignment": (raw(keys=[text(b"general.alignment") + struct.pack("<II", 4, 0)]), "not a power of two"),
    "rank": (raw([record((1,) * 9)]), "9 axes"),
    "size": (raw([record((2**40, 2**40))]), "tensor 'w' of shape"),
    "size without elements": (raw([record((2**30, 2**30, 2**30, 0))]), "tensor 'w' of shape"),
    "offset": (raw([record(offset=2**63)]), "tensor 'w' of shape"),
    "odd offset": (raw([record(offset=2)]), "tensor 'w' is at offset 2"),
    "overlap": (raw([record(), record(offset=32, name=b"v")]), "tensors 'w' and 'v' overlap"),
    "partial block": (raw([record((33, 2))]), "tensor 'w' .* blocks of 32"),
    "twice": (raw([record(), record(offset=96)]), "lists tensor 'w'"),
    "version": (raw(version=1), "has version 1"),
    "big-endian": (raw(version=3 << 24), "big-endian"),
    "web page": (b"<!DOCTYPE html>", "not a GGUF file"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_damaged_headers(tmp_path, case):
    contents, message = DAMAGED[case]
    (tmp_path / "bad.gguf").write_bytes(contents)
    with refused(f"bad.gguf .*{message}"):
        nybble.open_checkpoint(tmp_path / "bad.gguf")


@pytest.mark.parametrize(("kind", "name"), [(Type.Q8_K, "Q8_K"), (Type.Q8_1, "Q8_1"), (999, "number 999")])
def test_an_unsupported_type_spares_the_other_tensors(tmp_path, kind, name):
    (tmp_path / "model.gguf").write_bytes(raw([record(), record((256, 1), kind, 96, b"odd")]))
    opened = nybble.open_checkpoint(tmp_path / "model.gguf")
    assert_values(opened["w"], np.zeros((2, 32)))
    with refused(f"tensor odd: its GGUF type is {name}"):
        opened["odd"]


def test_a_scale_of_nan_names_the_tensor_and_the_row(tmp_path):
    tensors, _ = quantized(["Q4_K"])
    tensors["Q4_K"][0][4, 144:146] = 0xFF
    with refused(r"tensor Q4_K: .*NaN or infinity in the row at \[4\]"):
        nybble.open_checkpoint(write_gguf(tmp_path / "model.gguf", tensors))["Q4_K"]
