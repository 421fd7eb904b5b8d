"""`gather_rows` as its callers meet it. The kernels' tests run here on the host."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import nybble
from ops.test_gather_kernels import *  # noqa: F403
from support.cases_sampling import integers
from support.errors import refused
from support.experts import F16, F32, random_stack
from support.frameworks import ALL, JAX, TORCH, WRITABLE, error, in_each, normal
from support.kernels import HOST
from support.weights import random_weight

W, VALUES = random_weight("Q4_K", 20, 256)
IDS = integers(0, 20, 7)


@pytest.fixture
def tier():
    return HOST


def embed_and_pick(w, ids, last):
    return nybble.gather_rows(nybble.gather_rows(w, ids, scale=16, out_dtype="float16"), last, out_dtype="float32")


def check_embedding(framework, function, tokens):
    ids, last = integers(0, 20, tokens), np.int32([tokens - 1, 2])
    y = framework.get(function(framework.weight(W), *framework.put_all([ids, last])))
    assert y.dtype == F32
    assert error(y, 16 * F.embedding(torch.tensor(ids), torch.tensor(VALUES))[last.tolist()]) < 5e-4


@in_each([name for name in ALL if name not in ("dlpack", "cuda-python")])
def test_in_each_framework(framework):
    check_embedding(framework, embed_and_pick, 5)


@in_each(JAX)
def test_under_jit(framework):
    check_embedding(framework, jax.jit(embed_and_pick), 5)


@in_each(TORCH)
def test_one_compiled_graph_serves_all_numbers_of_tokens(framework):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(embed_and_pick, fullgraph=True, backend=counter)
    for tokens in (5, 7, 40):
        check_embedding(framework, compiled, tokens)
    assert counter.frame_count == 2  # torch first tries fixed sizes


@in_each(WRITABLE)
def test_out_gives_the_dtype(framework):
    stream = {"stream": framework.stream} if hasattr(framework, "stream") else {}
    for table in framework.weight(W), framework.put(VALUES):
        out = framework.poisoned(7, 256, dtype=F16)
        assert nybble.gather_rows(table, framework.put(IDS), out=out, **stream) is out
        assert error(framework.get(out), VALUES[IDS]) < 5e-4


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"ids": [1]}, TypeError, "ids: got a list"),
        ({"ids": IDS[None]}, ValueError, "ids has shape"),
        ({"ids": normal(7)}, TypeError, "ids is bfloat16"),
        ({"table": [[1.0]]}, TypeError, "table: got a list"),
        ({"table": VALUES[0]}, ValueError, "table has shape"),
        ({"table": IDS[None]}, TypeError, "table is int32"),
        ({"table": random_stack("nvfp4", 2, 8, 64)[0]}, ValueError, "must be one matrix"),
        ({"scale": np.inf}, ValueError, "scale is inf"),
        ({"scale": "2"}, TypeError, "scale is '2'"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype is 'int8'"),
        ({"out": np.empty((7, 255), F32)}, ValueError, "out has shape"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_bad_input(change, kind, message):
    with refused(message, kind):
        nybble.gather_rows(**{"table": W, "ids": IDS} | change)
