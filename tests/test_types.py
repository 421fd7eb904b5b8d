"""What a type checker is told of nybble is true, and enough to find a user's mistakes."""

import ast
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import nybble
from nybble import _core

ROOT = Path(__file__).parents[1]
PACKAGE = Path(nybble.__file__).parent
STUB = (PACKAGE / "_core.pyi").read_text()

PROGRAM = """
from typing import assert_type

import numpy as np

import nybble

model = nybble.load("folder", device="cpu")
assert_type(model, nybble.Model)
assert_type(model.generate([{"role": "user", "content": "Hi"}], top_k=5, stop=["."]).text, str)
with model.stream("Hi", temperature=0.5) as stream:
    for piece in stream:
        assert_type(piece, str)
assert_type(model.context(capacity=8).decode(4), list[int])
w = nybble.quantize(np.ones((8, 32), np.float32), "nvfp4")
assert_type(w.slice(0, 0, 4).shape, tuple[int, ...])
assert_type(nybble.device_info().capability, tuple[int, int])
nybble.linear(np.ones((1, 32)), [w, w], activation="swiglu")

nybble.linear(np.ones((1, 32)), w, activation=3)  # arg-type
model.generate("Hi", max_token=3)  # call-arg
model.generate("Hi").txt  # attr-defined
nybble.lode("folder")  # attr-defined
"""


def shape_of(function):
    """How a function is called. Parameters that cannot be passed by name may have any."""
    arguments = function.args
    named = [a.arg for a in arguments.args if a.arg != "self"]
    unnamed = [a for a in arguments.posonlyargs if a.arg != "self"]
    return len(unnamed), named, [a.arg for a in arguments.kwonlyargs], [ast.unparse(d) for d in arguments.defaults]


def in_stub(body, prefix=""):
    found = {}
    for node in body:
        if isinstance(node, ast.ClassDef):
            found |= {node.name: "class"} | in_stub(node.body, f"{node.name}.")
        elif isinstance(node, ast.AnnAssign):
            found[prefix + node.target.id] = "value"
        elif isinstance(node, ast.FunctionDef):
            is_property = "property" in map(ast.unparse, node.decorator_list)
            found[prefix + node.name] = "value" if is_property else shape_of(node)
    return found


def in_module(owner, prefix=""):
    """mypy's stubtest cannot read nanobind's signatures, so it would compare only the names."""
    found = {}
    for name, member in vars(owner).items():
        if hasattr(member, "__nb_signature__"):
            ((text, _, defaults),) = member.__nb_signature__
            for i, default in enumerate(defaults or ()):
                text = text.replace(f"\\{i}", repr(default))
            found[prefix + name] = shape_of(ast.parse(f"{text}: ...").body[0])
        elif not name.startswith("_"):
            is_class = inspect.isclass(member)
            found |= {name: "class"} | in_module(member, f"{name}.") if is_class else {prefix + name: "value"}
    return found


def test_the_stub_describes_the_native_module():
    assert in_stub(ast.parse(STUB).body) == in_module(_core)


def public_functions():
    for module in (nybble, import_module("nybble.torch")):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value):
                yield value
            elif inspect.isclass(value):
                members = (getattr(value, key) for key in vars(value) if not key.startswith("_"))
                yield from filter(None, (getattr(m, "fget", m if inspect.isroutine(m) else None) for m in members))


@pytest.mark.parametrize("function", list(public_functions()), ids=lambda function: function.__qualname__)
def test_public_functions_are_annotated(function):
    assert set(inspect.signature(function).parameters) - {"self"} | {"return"} == set(function.__annotations__)


def test_mypy_finds_a_users_mistakes_and_nothing_else(tmp_path):
    assert (PACKAGE / "py.typed").exists()
    (tmp_path / "program.py").write_text(PROGRAM)
    # The project's settings are strict, and keep mypy out of the frameworks.
    command = [sys.executable, "-m", "mypy", "--config-file", ROOT / "pyproject.toml", "program.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    expected = [(str(i), line.split("# ")[1]) for i, line in enumerate(PROGRAM.split("\n"), 1) if "# " in line]
    assert re.findall(r"^program.py:(\d+): error: .*\[(\S+)\]$", result.stdout, re.MULTILINE) == expected, result
