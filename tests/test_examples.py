import re
import runpy
from contextlib import nullcontext
from pathlib import Path

import jax
import torch

from support.frameworks import ALL, in_each
from support.frameworks import framework as framework

EXAMPLES = Path(__file__).parents[1] / "examples"
NAMES = [name for name in ALL if name != "dlpack"]


def script_for(name):
    return EXAMPLES / f"with_{name.removesuffix('-gpu').replace('-', '_')}.py"


def test_every_example_is_run():
    assert set(EXAMPLES.glob("*.py")) == set(map(script_for, NAMES))


@in_each(NAMES)
def test_example(framework, request, capsys, monkeypatch):
    name = request.node.callspec.params["framework"]
    if name == "torch":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with jax.default_device(framework.devices[0]) if name.startswith("jax") else nullcontext():
        runpy.run_path(str(script_for(name)), run_name="__main__")
    printed = capsys.readouterr().out
    # NVFP4 rounds normal values by about 9%, and the errors of a model's layers add up.
    assert 0.05 < float(re.search(r"relative error: (\S+)", printed)[1]) < 0.2
    if name.startswith("torch"):
        first, *_, last = map(float, re.findall(r"loss: (\S+)", printed))
        assert last < first / 2
