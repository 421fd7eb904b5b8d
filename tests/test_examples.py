import ast
import re
import runpy
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nybble
from support.frameworks import ALL, in_each
from support.frameworks import framework as framework
from support.models import SMOL, relative_error

EXAMPLES = Path(__file__).parents[1] / "examples"
NAMES = [name for name in ALL if name != "dlpack"]
DECODERS = ["jax", "jax-gpu", "cupy"]
LIMIT = 0.025  # on these texts, transformers' own bf16 is from 0.027 to 0.054 away from float32


def script_for(name, stem="with"):
    return EXAMPLES / f"{stem}_{name.removesuffix('-gpu').replace('-', '_')}.py"


def on_its_device(framework, name):
    return jax.default_device(framework.devices[0]) if name.startswith("jax") else nullcontext()


def test_every_example_is_run():
    decoders = {script_for(name, "paged_decode") for name in DECODERS}
    split = {script_for(name, "tensor_parallel") for name in ("torch", "jax")}  # by collectives/test_examples.py
    of_ops = {EXAMPLES / f"{name}.py" for name in ("experts_in_parts", "encoder_attention", "cheaper_heads")}
    assert set(EXAMPLES.glob("*.py")) == set(map(script_for, NAMES)) | decoders | split | of_ops


def ops_called_by(path):
    """Those that it takes from nybble, and then calls or gives to `partial`."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("nybble"))
    imported = {alias.name for node in imports for alias in node.names}
    calls = (node for node in nodes if isinstance(node, ast.Call))
    called = {ast.unparse(call.args[0] if ast.unparse(call.func) == "partial" else call.func) for call in calls}
    return called & imported | {name.removeprefix("nybble.") for name in called if name.startswith("nybble.")}


def test_every_op_is_called_where_its_row_says():
    """test_docs.py holds that every op has a row."""
    docs = EXAMPLES.parent / "docs"
    rows = re.findall(r"^\| \[`(\w+)`\].* \| ([^|]+) \|$", (docs / "ops.md").read_text("utf-8"), re.MULTILINE)
    assert rows
    for op, users in rows:
        files = re.findall(r"\]\((\S+\.py)\)", users)
        assert files, op
        for file in files:
            assert op in ops_called_by(docs / file), file


def results_of(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def test_experts_in_parts():
    run = results_of("experts_in_parts")
    x, gate_up, down = map(torch.from_numpy, (run.x, nybble.dequantize(run.gate_up), nybble.dequantize(run.down)))
    logits, ids = (x @ torch.from_numpy(run.router).T).topk(2)
    gate, up = torch.einsum("tenk,tk->ten", gate_up[ids], x).chunk(2, -1)
    expected = torch.einsum("tenk,tek,te->tn", down[ids], F.silu(gate) * up, logits.softmax(-1))
    assert relative_error(run.y, expected.numpy()) < 1e-5


def test_encoder_attention():
    """FP8 rounds the input by about 3%, which the scores and the values each pass on."""
    run = results_of("encoder_attention")
    qkv = (torch.from_numpy(run.x @ nybble.dequantize(w).T).view(run.y.shape).transpose(0, 1) for w in run.projections)
    assert 0.01 < relative_error(run.y, F.scaled_dot_product_attention(*qkv).transpose(0, 1).numpy()) < 0.06


def test_cheaper_heads():
    run = results_of("cheaper_heads")
    ranked = np.argsort(-run.matrix @ run.x[0]).tolist()
    assert run.best[0].tolist() == ranked[:5]
    assert run.drafts[0].tolist() == [*ranked[:2], *(token for token in ranked[2:] if token < 256)][:5]


@in_each(NAMES)
def test_example(framework, request, capsys, monkeypatch):
    name = request.node.callspec.params["framework"]
    if name == "torch":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with on_its_device(framework, name):
        runpy.run_path(str(script_for(name)), run_name="__main__")
    printed = capsys.readouterr().out
    # NVFP4 rounds normal values by about 9%, and the errors of a model's layers add up.
    assert 0.05 < float(re.search(r"relative error: (\S+)", printed)[1]) < 0.2
    if name.startswith("torch"):
        first, *_, last = map(float, re.findall(r"loss: (\S+)", printed))
        assert last < first / 2


@in_each(DECODERS)
@pytest.mark.filterwarnings("error:Some donated buffers")
def test_paged_decoding_gives_the_engines_logits(framework, request, capsys):
    name = request.node.callspec.params["framework"]
    with on_its_device(framework, name):
        texts, logits = runpy.run_path(str(script_for(name, "paged_decode")))["main"](
            SMOL, 20 if framework.on_gpu else 3
        )
    assert "Paris" in capsys.readouterr().out
    assert len(set(map(len, texts))) == 3
    model = nybble.load(SMOL, device="cpu")
    for text, rows in zip(texts, logits, strict=True):
        expected = model.context(len(text)).prefill(text[:-1], all_logits=True)
        assert relative_error(rows, expected) < LIMIT
        assert max(map(relative_error, rows, expected)) < 4 * LIMIT
        assert text[-3:] == np.argmax(rows[-3:], 1).tolist()
