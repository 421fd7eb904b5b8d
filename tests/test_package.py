import re
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

import nybble
from nybble import _core
from support.checkpoints import CHATML, write_model, write_tokenizer
from support.models import TINY, arrays_of, random_model

FRAMEWORKS = {"torch", "transformers", "jax", "cupy"}


def modules_after(code):
    script = f"import sys, nybble; {code}; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_public_names():
    engine = {"load", "Model", "Context", "Reply", "Logprob", "Stream"}
    weights = {"Weight", "quantize", "dequantize", "open_checkpoint"}
    ops = {"linear", "attention", "delta_rule", "causal_conv", "gather_rows"}
    ops |= {"head_linear"}
    ops |= {"moe", "Activations", "route", "moe_sort", "grouped_linear", "moe_combine", "sigmoid_gate"}
    ops |= {"rms_norm", "swiglu", "quantize_activations", "qk_norm_rope_cache", "paged_attention", "mla_cache_insert"}
    ops |= {"mla_attention", "sparse_attention"}
    ops |= {"select_keys", "ngram_gate"}
    ops |= {"sandwich_norm", "geglu", "soft_cap"}
    ops |= {"compress_kv", "layer_norm"}
    ops |= {"hyper_mix", "mhc", "topk", "head_topk", "indexed_logits", "sample", "DraftVocabulary"}
    ops |= {"ngram_ids", "NgramTable", "NgramServer", "pinned_array", "device_view", "Communicator"}
    assert set(nybble.__all__) == {*engine, *weights, *ops, "tune", "device_info", "DeviceInfo", "__version__"}
    assert all(hasattr(nybble, name) for name in nybble.__all__)
    assert set(import_module("nybble.torch").__all__) == {"Linear", "swap_linears"}


def test_version_is_the_project_version():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert nybble.__version__ == project["version"]


def test_import_leaves_slow_libraries_for_later():
    slow = {"cuda", "huggingface_hub", "jinja2", "ml_dtypes", "rich", "tokenizers", "typer"}
    assert not (slow | FRAMEWORKS) & modules_after("pass")


def test_ops_on_numpy_arrays_need_no_framework():
    code = "import numpy; x = numpy.ones((2, 32), 'f4'); nybble.linear(x, nybble.quantize(x, 'int4'))"
    assert not FRAMEWORKS & modules_after(code)


@pytest.mark.parametrize(
    ("framework", "leaves"), [("jax", "jax.tree.leaves"), ("torch", "torch.utils._pytree.tree_leaves")]
)
def test_a_weight_is_a_pytree_of_a_framework_imported_later(framework, leaves):
    weight = "import numpy; w = nybble.quantize(numpy.ones((2, 32), 'f4'), 'int4')"
    check = f"assert {{type(leaf) for leaf in {leaves}(w)}} == {{numpy.ndarray}}"
    assert FRAMEWORKS & modules_after(f"{weight}; import {framework}; {check}") == {framework}


def binutils(*command):
    return subprocess.run([*command, _core.__file__], capture_output=True, text=True, check=True).stdout


def test_the_module_links_only_the_c_and_cpp_runtimes():
    needed = set(re.findall(r"NEEDED\s+(\S+?)\.so", binutils("objdump", "--private-headers")))
    allowed = {"libc", "libm", "libdl", "librt", "libpthread", "libstdc++", "libgcc_s"}
    assert "libc" in needed
    assert {name for name in needed - allowed if not name.startswith("ld-linux")} == set()


def test_the_module_exports_only_its_init_symbol():
    assert binutils("nm", "--dynamic", "--defined-only", "--format=just-symbols").split() == ["PyInit__core"]


def test_generating_needs_no_framework(tmp_path):
    write_model(tmp_path, TINY["llama"], arrays_of(random_model(TINY["llama"])))
    write_tokenizer(tmp_path, chat_template=CHATML)
    chat = [{"role": "user", "content": "Hi"}]
    modules = modules_after(f"nybble.load({str(tmp_path)!r}, device='cpu').generate({chat}, max_tokens=2)")
    assert "tokenizers" in modules
    assert not FRAMEWORKS & modules


def test_torch_is_known_when_another_import_hook_finds_it_first():
    script = """
import importlib.machinery, sys, nybble
sys.meta_path.insert(0, importlib.machinery.PathFinder)
import torch
print(type(nybble.rms_norm(torch.ones(2, 8))))
"""
    assert "torch.Tensor" in subprocess.check_output([sys.executable, "-c", script], text=True)
