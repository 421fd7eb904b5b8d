import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import nybble
from support.checkpoints import CHATML, byte_tokenizer, write_model, write_tokenizer
from support.gguf_models import tokenizer_keys, write_gguf
from support.models import SMOL, TINY, arrays_of, random_model

ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("docs/*.md"))
EVERY_PAGE = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *PAGES]
ENGINE = {"load", "Model", "Context", "Reply", "Logprob", "Stream", "open_checkpoint"}
VALUES = {"Weight", "Activations", "NgramServer"}
NO_OPS = {*ENGINE, *VALUES, "tune", "device_info", "DeviceInfo", "pinned_array", "device_view"}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_op_has_a_row():
    rows = re.findall(r"^\| \[`(\w+)`\]\(\S+\)(?: \| [^|]+){4} \|$", prose(ROOT / "docs/ops.md"), re.MULTILINE)
    assert sorted(rows) == sorted(set(nybble.__all__) - NO_OPS - {"__version__"})


def test_the_worked_example_is_the_file_itself():
    assert (ROOT / "python/nybble/models/smollm3.py").read_text() in (ROOT / "docs/extending.md").read_text("utf-8")


def test_the_index_links_every_page():
    index = ROOT / "docs/index.md"
    assert set(PAGES) - {index.parent / path for path, _ in links(index)} == {index}


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: page.name)
def test_named_files_exist(page):
    paths = re.findall(r"`((?:python|cpp|cuda|cmake|tests|benchmarks|examples|\.ci|\.github)/[\w./]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


class Block(NamedTuple):
    language: str
    code: str

    @property
    def needs_gpu(self):
        return self.code.startswith("# Needs a GPU")


def programs(text):
    """The blocks to run. Refuses any other that is not declared to be text."""
    fence = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
    if stray := re.search(r"```|~~~|<pre|\n\n(?: {4}|\t)", fence.sub("", text)):
        raise ValueError(f"{stray[0]!r} starts a block that would not be run; fence it at the margin")
    blocks = [Block(*found) for found in fence.findall(text) if found[0] not in ("text", "mermaid")]
    if unknown := [block for block in blocks if block.language not in RUNNERS]:
        raise ValueError(f"{unknown[0]} would not be run; make it python, sh, text or mermaid")
    return blocks


def run(command, folder):
    environment = os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
    if "PYTHONPATH" in environment:
        environment["PYTHONPATH"] = ":".join(str(Path(path).absolute()) for path in os.environ["PYTHONPATH"].split(":"))
    result = subprocess.run(command, cwd=folder, env=environment, input="Hello\n", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_python(code, folder):
    (folder / "page.py").write_text(code, "utf-8")
    printed = run([sys.executable, "page.py"], folder).splitlines()
    promised = re.findall(r"^ *print\(.*\)  # (?:.*: )?(.+)", code, re.MULTILINE)
    remaining = iter(printed)
    assert [line for line in promised if line not in remaining] == [], printed


def run_shell(code, folder):
    """What a test cannot do, such as install nybble or run the tests, is left to .ci/run if that does just the same."""
    in_ci = {line for line in (ROOT / ".ci/run").read_text().splitlines() if not line.startswith("nybble ")}
    lines = [line.split(" && ") for line in code.splitlines()]
    # A command to a line, since -e overlooks a failure before `&&`.
    script = "\n".join(command for commands in lines for command in commands if command not in in_ci)
    assert not re.search(r"^(pip|pytest|\.ci/run)\b", script, re.MULTILINE), "write it as in .ci/run, or in prose"
    run(["bash", "-euo", "pipefail", "-c", script], folder)


RUNNERS = {"python": run_python, "sh": run_shell}


def run_blocks(blocks, folder):
    for language, runner in RUNNERS.items():
        if code := "\n".join(block.code for block in blocks if block.language == language):
            runner(code, folder)


@pytest.fixture
def folder(tmp_path):
    """A reader's folder, with commands that lead to this interpreter."""
    (tmp_path / "bin").mkdir()
    for name, arguments in {"python": "", "nybble": "-m nybble"}.items():
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    if Path(SMOL).is_dir():  # a folder by the name of a hub id is taken first
        (tmp_path / "HuggingFaceTB").mkdir()
        (tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct").symlink_to(Path(SMOL).resolve())
    return tmp_path


@pytest.fixture
def own_files(folder):
    config = TINY["llama"]
    arrays = arrays_of(random_model(config))
    write_tokenizer(write_model(folder / "my-model", config, arrays), chat_template=CHATML)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["ab"])  # GGUF cannot hold an empty list of merges
    keys = tokenizer_keys(tokenizer, "gpt-2", size=config["vocab_size"], template=CHATML)
    keys["tokenizer.ggml.merges"] = ["a b"]
    write_gguf(folder / "my-model.gguf", config, arrays, keys=keys)
    (folder / "my-text.txt").write_text("Air scatters blue light more than red, and so the sky is blue.")


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: page.name)
def test_blocks_run(page, folder, own_files):
    run_blocks([block for block in programs(page.read_text("utf-8")) if not block.needs_gpu], folder)


@pytest.mark.parametrize(
    "page", [page for page in EVERY_PAGE if "\n# Needs a GPU" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_blocks_run_on_a_gpu(page, any_gpu, folder, own_files):
    run_blocks(programs(page.read_text("utf-8")), folder)


@pytest.mark.parametrize(
    "text",
    ["```\nx\n```", "```py\nx\n```", "~~~sh\nx\n~~~", "- A\n  ```sh\n  x\n  ```", "A:\n\n    x", "```python\nx"],
)
def test_no_block_escapes(text):
    with pytest.raises(ValueError, match="would not be run"):
        programs(text)


@pytest.mark.parametrize(
    "block",
    [
        Block("python", "undefined"),
        Block("python", "print(1)  # 2"),
        Block("sh", "false && true\ntrue"),
        Block("sh", "nybble no-such-command"),
        Block("sh", "pytest --version"),
    ],
)
def test_a_wrong_block_fails(block, folder):
    with pytest.raises(AssertionError):
        run_blocks([block], folder)
