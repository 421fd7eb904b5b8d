import copy
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from safetensors.torch import save_file

import nybble
from support.errors import refused
from support.frameworks import in_each
from support.ngram import FORMATS, WIDTH, Oracle, random_batch, random_rows, store


@pytest.fixture
def stored(tmp_path):
    return store(tmp_path)


@pytest.mark.parametrize("cache_rows", [0, 1, 100, 4096])
@pytest.mark.parametrize("format", FORMATS)
def test_rows_and_their_values(tmp_path, format, cache_rows):
    stored = store(tmp_path, format)
    table, rng = stored.open(cache_rows=cache_rows), np.random.default_rng(0)
    assert (table.shape, table.format) == ((2500, WIDTH), format)
    # The last collide in any cache here.
    for ids in (np.arange(2500), rng.integers(0, 2500, (300, 16)), np.arange(40) % 20 * 104):
        assert_array_equal(table.gather(ids), stored.raw[ids], strict=True)
        assert_array_equal(table.gather(ids, dequantize=True), stored.values[ids], strict=True)


def test_files_in_the_home_folder(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    table = stored._replace(paths=[f"~/{path.name}" for path in stored.paths]).open()
    assert_array_equal(table.gather(np.array([0, 2499])), stored.raw[[0, 2499]], strict=True)


def test_ids_of_any_shape_and_integer_type(stored):
    table, ids = stored.open(), np.arange(12).reshape(3, 4)
    for each in (ids[:0], ids.T, ids[::-1, ::2], np.array(5), ids.astype(np.uint8), ids.astype(">i4")):
        assert_array_equal(table.gather(each), stored.raw[each], strict=True)


@in_each(["torch", "jax", "dlpack"])
def test_frameworks(framework, stored):
    ids = np.int32([[2499, 0], [700, 699]])
    assert_array_equal(framework.get(stored.open().gather(framework.put(ids), dequantize=True)), stored.values[ids])


def test_the_whole_embedding_matches_transformers(tmp_path):
    model, (tokens, _, _) = Oracle(), random_batch([30])
    stored = store(tmp_path, "IQ4_NL", model.rows)
    model.module.ngram_embedding.weight.data = torch.from_numpy(stored.values)
    embedded = stored.open().gather(nybble.ngram_ids(tokens, **model.hash), dequantize=True)
    assert_array_equal(embedded.reshape(1, 30, -1), model.module(torch.from_numpy(tokens)[None], None).detach())


def test_rows_past_four_gigabytes(tmp_path):
    path, (raw, _), rows = tmp_path / "sparse.bin", random_rows("fp8", 2), 2**25
    with path.open("wb") as file:
        file.seek((rows - 2) * WIDTH)
        file.write(raw.tobytes())
    table = nybble.NgramTable(path, format="fp8", width=WIDTH, rows=rows)
    assert_array_equal(table.gather(np.int32([rows - 2, rows - 1])), raw)


def test_threads_share_a_table(stored):
    table, batches = stored.open(cache_rows=64), np.random.default_rng(0).integers(0, 2500, (16, 2000))
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(table.gather, batches)), stored.raw[batches])


def write_safetensors(folder, raw, format, numbers=range(12)):
    """Twelve shards, which do not sort by name, in three files with other tensors."""
    parts = torch.from_numpy(raw).view(FORMATS[format]).tensor_split(12)
    for file in range(3):
        tensors = {f"table.shard_{i}.weight": parts[i].clone() for i in numbers if i % 3 == file}
        save_file({**tensors, f"other{file}": torch.ones(5)}, folder / f"model-{file}.safetensors")


@pytest.mark.parametrize("format", ["fp8", "bfloat16", "float16"])
def test_shards_in_safetensors(tmp_path, format):
    raw, values = random_rows(format, 100)
    write_safetensors(tmp_path, raw, format)
    table = nybble.NgramTable(tmp_path, tensor="table.shard_*.weight", rows=100)
    assert (table.shape, table.format) == ((100, WIDTH), format)
    assert_array_equal(table.gather(np.arange(100), dequantize=True), values)


@pytest.mark.parametrize(("format", "type"), [("IQ4_NL", "IQ4_NL"), ("bfloat16", "BF16"), ("float16", "F16")])
def test_a_tensor_in_gguf(tmp_path, format, type):
    (raw, values), path = random_rows(format, 100), tmp_path / "model.gguf"
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("other", np.ones((5, 3), np.int32))
    writer.add_tensor("table.weight", raw, raw_dtype=gguf.GGMLQuantizationType[type])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    assert_array_equal(nybble.NgramTable(path, tensor="table.weight").gather(np.arange(100), dequantize=True), values)
    with refused(r"tensor other is I32\[5, 3\]"):
        nybble.NgramTable(path, tensor="other")
    os.truncate(path, path.stat().st_size - 200)
    with refused("truncated"):
        nybble.NgramTable(path, tensor="table.weight")


def test_bad_checkpoints(tmp_path):
    name, first = "table.shard_*.weight", tmp_path / "model-0.safetensors"
    write_safetensors(tmp_path, random_rows("fp8", 120)[0], "fp8", range(11))
    with refused("rows is 120, but the files have 110"):
        nybble.NgramTable(tmp_path, tensor=name, rows=120)
    with refused("format is 'IQ4_NL', but the files have 'fp8'"):
        nybble.NgramTable(tmp_path, tensor=name, format="IQ4_NL")
    with refused("no tensor table.shard_1.weight"):
        nybble.NgramTable(first, tensor=name)
    with refused("no tensor absent"):
        nybble.NgramTable(tmp_path, tensor="absent")
    with refused("is in both"):
        nybble.NgramTable([first, first], tensor=name)
    save_file({"table.shard_11.weight": torch.ones(2, WIDTH).half()}, tmp_path / "model-3.safetensors")
    with refused("160 of float16 and 160 of fp8"):
        nybble.NgramTable(tmp_path, tensor=name)
    os.truncate(first, first.stat().st_size - 1)
    with refused("truncated"):
        nybble.NgramTable(tmp_path, tensor=name)


@pytest.mark.parametrize("shard", [0, 1, 3])
@pytest.mark.parametrize("size", [0, 10 * WIDTH, 10 * WIDTH + 1])
def test_a_short_shard(stored, shard, size):
    os.truncate(stored.paths[shard], size)
    with refused(stored.paths[shard].name):
        stored.open()


@pytest.mark.parametrize("size", [0, 4096, 699 * WIDTH, 700 * WIDTH - 1])
def test_a_shard_that_is_truncated_after_opening(stored, size):
    table = stored.open()
    os.truncate(stored.paths[1], size)
    with refused("shard700.bin was truncated after it was opened"):
        table.gather(np.int32([0, 1399]))
    assert_array_equal(table.gather(np.int32([0, 1400])), stored.raw[[0, 1400]])


def test_a_path_that_is_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"\xff.bin")
    path.write_bytes(b"\1\2")
    table = nybble.NgramTable(path, format="fp8", width=1, rows=2)
    os.truncate(path, 1)
    assert table.gather(np.array(0)) == 1
    with refused("truncated"):
        table.gather(np.array(1))


@pytest.mark.parametrize("id", [-1, 2500, 2**62])
def test_an_id_past_the_table(stored, id):
    with refused(f"ids holds {id}, but the table's rows are 0 to 2499"):
        stored.open().gather(np.array([0, id]))


@pytest.mark.parametrize(
    ("format", "tail"),
    [("fp8", b"\xff"), ("bfloat16", b"\x80\x7f"), ("float16", b"\0\xfe"), ("IQ4_NL", b"\0\x7c" + bytes(16))],
)
def test_a_row_that_is_not_finite(tmp_path, format, tail):
    stored = store(tmp_path, format, 10)
    stored.paths[0].write_bytes(stored.raw.tobytes()[: -len(tail)] + tail)
    table = stored.open()
    for _ in range(2):  # nor does it get into the cache
        with refused("row 9 holds a NaN or an infinity"):
            table.gather(np.arange(10))


def test_files_are_closed_with_the_table(stored):
    def held():
        return {link.resolve() for link in Path("/proc/self/fd").iterdir()} & set(stored.paths)

    table = stored.open()
    assert len(held()) == 4
    del table
    assert not held()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"format": "int4"}, ValueError, "format is 'int4'"),
        ({"format": "IQ4_NL", "width": 40}, ValueError, "width is 40, but IQ4_NL needs a multiple of 32"),
        ({"rows": None}, TypeError, "raw files need"),
        ({"rows": 2499}, ValueError, "rows is 2499, but the files have 2500"),
        ({"width": 0}, ValueError, "width is 0"),
        ({"cache_rows": -1}, ValueError, "cache_rows is -1"),
        ({"tensor": "*.*"}, TypeError, "at most one"),
        ({"tensor": "table"}, ValueError, "not a GGUF file"),
    ],
)
def test_bad_options(stored, options, kind, message):
    with refused(message, kind):
        stored.open(**options)


def test_other_bad_input(stored, tmp_path):
    for files, kind in (([], TypeError), (3, TypeError), (tmp_path, ValueError), (tmp_path / "absent", ValueError)):
        with refused("files", kind):
            stored._replace(paths=files).open()
    for ids in ([1], np.ones(2), np.ones(2, bool), np.ones(2, np.uint64)):
        with refused("gather: ids", TypeError):
            stored.open().gather(ids)
    with refused("cannot be pickled", TypeError):
        copy.copy(stored.open())
