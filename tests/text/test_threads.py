"""Tokenizing leaves other threads free to run."""

import subprocess
import sys
import threading

from support.dialects import text_of
from support.models import SMOL


def test_another_thread_runs_during_encode():
    text, go, ran = text_of("hermes"), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so only a call that releases the GIL lets it run
    try:
        other.start()
        go.set()
        assert any(text.encode("a kiwi " * 10_000) and ran for _ in range(100))
    finally:
        sys.setswitchinterval(usual)
        other.join()


def test_a_fork_after_encode_prints_nothing(monkeypatch):
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    program = f"""
import os
from nybble.checkpoint import Checkpoint
from nybble.text import Text

text = Text.find(Checkpoint({SMOL!r}))
ids = text.encode("Why?")
os.dup2(1, 2)
if not os.fork():
    print(text.encode("Why?") == ids, flush=True)
    os._exit(0)
os.wait()
"""
    result = subprocess.run([sys.executable, "-Wignore", "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout == "True\n"
