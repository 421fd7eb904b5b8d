import subprocess
import sys
import tomllib
from pathlib import Path

import nybble
from support.checkpoints import CHATML, write_model, write_tokenizer
from support.models import TINY, arrays_of, random_model


def modules_after(code):
    script = f"import sys, nybble; {code}; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_public_names():
    assert set(nybble.__all__) == {"load", "Model", "Context", "Reply", "Stream", "__version__"}
    assert all(hasattr(nybble, name) for name in nybble.__all__)


def test_version_is_the_project_version():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert nybble.__version__ == project["version"]


def test_import_leaves_slow_libraries_for_later():
    slow = {"cuda", "huggingface_hub", "jinja2", "ml_dtypes", "rich", "tokenizers", "torch", "typer"}
    assert not slow & modules_after("pass")


def test_generating_needs_no_framework(tmp_path):
    write_model(tmp_path, TINY["llama"], arrays_of(random_model(TINY["llama"])))
    write_tokenizer(tmp_path, chat_template=CHATML)
    chat = [{"role": "user", "content": "Hi"}]
    modules = modules_after(f"nybble.load({str(tmp_path)!r}, device='cpu').generate({chat}, max_tokens=2)")
    assert "jinja2" in modules
    assert not {"torch", "transformers", "jax", "cupy"} & modules
