"""What the command line reads from stdin, and what it lets reach stdout and stderr."""

import io
import os
import re
import subprocess
import sys
import tty
import unicodedata
import warnings

import pytest

import nybble
from nybble.cli import piped
from nybble.engine.loading import load
from support.checkpoints import IM_END, write_json
from support.command_line import COMMAND, message, run_command, write_chat_model
from support.scripted import dictate

CONTROLS = "".join(chr(code) for code in range(256) if unicodedata.category(chr(code)) == "Cc")
HOSTILE = "\x1b]0;title\x07\x9b2J\x08"
SHOWN = r"\x1b]0;title\x07\x9b2J\x08"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("streams"))


@pytest.fixture
def generate(folder, capsys):
    return lambda *more: run_command(capsys, "generate", "-m", folder, "--device", "cpu", "--max-tokens", 400, *more)


@pytest.fixture
def prompts(monkeypatch):
    """What each run has tokenized first. The reply is empty."""
    seen, tokenize = [], nybble.Model.tokenize

    def recording(self, prompt, **options):
        seen.append(prompt)
        return tokenize(self, prompt, **options)

    monkeypatch.setattr(nybble.Model, "tokenize", recording)
    say("", monkeypatch)
    return seen


@pytest.fixture
def stdin(tmp_path, monkeypatch):
    with (tmp_path / "stdin").open("w+", encoding="ascii", newline="\n") as file:
        monkeypatch.setattr(sys, "stdin", file)
        yield (tmp_path / "stdin").write_bytes


@pytest.mark.parametrize(
    ("data", "arguments", "expected"),
    [
        (b"My name is Zork.\n", ["Who?"], [message("user", "My name is Zork.\n\nWho?")]),
        ("\ufeff  é\r\nb\r\n".encode(), ["Who?"], [message("user", "  é\nb\n\nWho?")]),
        (b"Who?\n", [], [message("user", "Who?")]),
        (b"\n", ["Who?"], [message("user", "Who?")]),
        (b"def f():\n", ["    return", "--raw"], "def f():\n    return"),
    ],
)
def test_piped_text_is_part_of_the_prompt(generate, stdin, prompts, data, arguments, expected):
    stdin(data)
    assert generate(*arguments)[0] == 0
    assert prompts[0] == expected


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"caf\xe9", "not UTF-8 (it has the byte 0xe9)"),
        (b"y\n" * 4_000_001, "more than 8,000,000"),
        ("Why?".encode("utf-16-le"), "NUL characters, as UTF-16"),
        (b"\n", "is empty"),
    ],
    ids=["Latin-1", "endless", "UTF-16", "blank"],
)
def test_piped_text_that_is_refused(generate, stdin, data, expected):
    stdin(data)
    status, out, err = generate()
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert expected in err


def test_text_that_is_far_beyond_the_context_is_not_tokenized(generate, stdin, prompts):
    stdin(b"y\n" * 600_000)
    status, out, err = generate()
    assert (status, out, prompts) == (1, "", [])
    assert "more than 1,048,576 characters, which cannot fit" in err.splitlines()[-1]


def test_a_stdin_that_is_not_read(generate, prompts, monkeypatch):
    """A terminal, the unreadable /dev/null that nohup leaves, and a closed one."""
    master, slave = os.openpty()
    os.write(master, b"typed ahead\n\x04\x04")
    with os.fdopen(master), os.fdopen(slave) as terminal, os.fdopen(os.open(os.devnull, os.O_WRONLY)) as null:
        for stream in (terminal, null, None):
            prompts.clear()
            monkeypatch.setattr(sys, "stdin", stream)
            assert generate("Hi")[0] == 0
            assert prompts[0] == [message("user", "Hi")]


def test_a_silent_pipe_is_waited_for_with_a_note(monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(reader) as stream, os.fdopen(writer, "w") as source:
        monkeypatch.setattr(sys, "stdin", stream)
        monkeypatch.setattr(piped, "_PATIENCE_SECONDS", 0)
        monkeypatch.setattr(piped, "note", lambda text: (source.write(text), source.close()))
        assert "< /dev/null" in piped.text()


def say(text, monkeypatch):
    """Every reply is this text, and then a stop token."""

    def load_and_dictate(*arguments, **options):
        model = load(*arguments, **options)
        model._stop_tokens, tokens = frozenset([IM_END]), iter([*model._text.encode(text), IM_END])
        dictate(model, lambda _: next(tokens))
        return model

    monkeypatch.setattr(nybble, "load", load_and_dictate)


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_a_terminal_shows_controls_and_does_not_obey_them(folder, capsys, monkeypatch, command):
    say(f"{HOSTILE}é\t{CONTROLS}\u202e\rend", monkeypatch)
    master, slave = os.openpty()
    tty.setraw(slave)
    with (
        os.fdopen(master, "rb") as screen,
        os.fdopen(slave, "w", encoding="utf-8") as stdout,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stdin", io.StringIO("Hi"))
        patch.setattr(sys, "stdout", stdout)
        assert run_command(capsys, *command, "-m", folder, "--device", "cpu")[0] == 0
        shown = (screen.readline() + screen.readline()).decode()
    assert shown.startswith(f"{SHOWN}é\t")
    assert shown.endswith("\\x9f\\u202e\\rend\n")
    assert set(shown) & set(CONTROLS) == {"\t", "\n"}


def test_a_pipe_gets_the_reply_unchanged_in_any_locale(generate, folder, monkeypatch):
    say(text := f"{HOSTILE}€{CONTROLS}", monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
        assert generate("Hi")[0] == 0
    assert stdout.buffer.getvalue() == f"{text}\n".encode()


def test_names_and_contents_of_files_are_escaped_in_notes_and_errors(capsys, tmp_path):
    folder = write_chat_model(tmp_path / f"{HOSTILE}\nforged", f"{{{{ raise_exception('{HOSTILE}') }}}}")
    write_json(folder / "generation_config.json", {HOSTILE: 1})
    status, _, err = run_command(capsys, "generate", "Hi", "-m", folder, "--device", "cpu")
    assert status == 1
    assert ["title" in line for line in err.splitlines()] == [True] * 3
    assert set(err) & set(CONTROLS) == {"\n"}
    assert not set(run_command(capsys, "generate", f"--{HOSTILE}")[2].strip()) & set(CONTROLS)


def test_a_warning_is_shown_even_if_loading_then_fails(generate, monkeypatch):
    def load(*_, **__):
        warnings.warn(HOSTILE, stacklevel=1)
        raise ValueError("no")

    monkeypatch.setattr(nybble, "load", load)
    assert generate("Hi") == (1, "", f"nybble: {SHOWN}\nnybble: no\n")


def test_a_traceback_is_escaped():
    fault = "import os, nybble\ndef load(*_, **__): raise Exception(os.environ['TEXT'])\nnybble.load = load\n"
    command = [*COMMAND[:-1], fault + COMMAND[-1], "generate", "Hi"]
    result = subprocess.run(command, env=os.environ | {"TEXT": HOSTILE}, input="", capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch(f"(?s)Traceback.*\nException: {re.escape(SHOWN)}\n", result.stderr)


def test_closed_outputs(generate, folder, monkeypatch):
    say("Hello", monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None)
        assert generate("Hi") == (0, "Hello\n", "")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        assert generate("Hi") == (1, "", "nybble: stdout is closed, so the result would be lost\n")


@pytest.mark.parametrize(
    ("flags", "expected"), [((), "auto"), (("--speculate", "ngram"), "ngram"), (("--speculate", "none"), None)]
)
def test_the_choice_of_drafts_reaches_the_model(folder, capsys, monkeypatch, flags, expected):
    chosen = []
    monkeypatch.setattr(
        nybble, "load", lambda *a, **options: chosen.append(options["speculate"]) or load(*a, **options)
    )
    assert run_command(capsys, "generate", "Hi", "-m", folder, "--device", "cpu", "--max-tokens", 2, *flags)[0] == 0
    assert chosen == [expected]
