"""The native table and server under ThreadSanitizer."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    flags = ["-std=c++20", "-g1", "-pthread", "-fsanitize=thread", f"-I{ROOT / 'cpp'}", f"-I{ROOT / 'cuda'}"]
    source, program = Path(__file__).with_name("threads.cpp"), folder / "threads"
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
    # Older sanitizers cannot start where addresses are as random as recent kernels make them.
    fixed = ["setarch", "-R"] if shutil.which("setarch") and not subprocess.call(["setarch", "-R", "true"]) else []
    options = {"capture_output": True, "text": True, "timeout": 120, "env": os.environ | {"TSAN_OPTIONS": ""}}
    return lambda *arguments: subprocess.run([*fixed, program, folder / "rows.bin", *arguments], **options)


def test_there_is_no_race(run):
    result = run()
    assert (result.stderr, result.stdout, result.returncode) == ("", "done\n", 0)


def test_a_client_that_does_not_wait_is_caught(run):
    result = run("race")
    assert result.returncode == 66
    assert "ThreadSanitizer: data race" in result.stderr
    assert "nybble-ngram" in result.stderr
