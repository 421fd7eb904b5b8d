import re
import runpy
from contextlib import nullcontext
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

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
    assert set(EXAMPLES.glob("*.py")) == set(map(script_for, NAMES)) | decoders | split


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
