"""`nybble chat`, under a pseudo-terminal and on a pipe. Its replies must be those of the Python API."""

import io
import os
import shlex
import stat
import sys
from contextlib import contextmanager

import pexpect
import pytest

import nybble
from nybble.cli import editor
from support.command_line import COMMAND, ENDLESS, lines, message, replies_to, run_command, write_chat_model

UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"
READY = "\x1b[?2004h"  # the editor turns on bracketed paste each time that it starts to read


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def model(folder):
    return nybble.load(folder, device="cpu")


@contextmanager
def terminal(folder, state, *flags, replies=None):
    """A chat at its first prompt, which must have ended well by the end. `replies` is a file for its stdout."""
    command = shlex.join([*COMMAND, "chat", "-m", str(folder), "--device", "cpu", *flags])
    script = f"umask 0; exec {command}" + (f" > {shlex.quote(str(replies))}" if replies else "")
    settings = {"XDG_STATE_HOME": str(state), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONUTF8": "1"}
    with pexpect.spawn("sh", ["-c", script], env=os.environ | settings, timeout=120) as child:
        child.expect_exact(READY)
        yield child
        child.expect(pexpect.EOF)
        assert child.wait() == 0


def press(child, keys, expected="tokens/s"):
    child.send(keys)
    child.expect_exact(expected)
    child.expect_exact(READY)


def test_editing_pasting_and_commands(folder, model, tmp_path):
    with terminal(folder, tmp_path, "--max-tokens", "6", "--system", "Brief", replies=tmp_path / "out") as child:
        press(child, f"Oé{LEFT}n\r")
        press(child, "\x1b[200~Two\r/bye\r  lines\x1b[201~\r")
        press(child, "/help\r", "/clear")
        press(child, "/set parameter\r", "/set is no command")
        press(child, f"never sent{CTRL_C}", "")
        press(child, CTRL_C, "Ctrl-D")
        press(child, b"\xff\r", "that message is left out")
        press(child, '"""/clear\rthis"""\r')
        press(child, "/clear\r", "forgotten")
        press(child, "a\x1b\rb\r")
        press(child, "/etc/hosts\r")
        child.send("/bye\r")
    options = {"opening": [message("system", "Brief")], "max_tokens": 6}
    before = replies_to(model, ["Oné", "Two\n/bye\n  lines", "/clear\nthis"], **options)
    after = replies_to(model, ["a\nb", "/etc/hosts"], **options)
    assert (tmp_path / "out").read_bytes().decode() == lines(before + after)


def test_history_is_private_and_outlasts_the_chat(folder, model, tmp_path):
    history = tmp_path / "nybble/history"
    for flags, keys in ([], "Secret\r"), (["--no-history"], "Unsaved\r"), ([], f"{UP}\r"):
        with terminal(folder, tmp_path, "--max-tokens", "6", *flags, replies=tmp_path / "out") as child:
            if UP in keys:  # the history is read after the prompt appears
                press(child, CTRL_C, "Ctrl-D")
            press(child, keys)
            child.send(CTRL_D)
        if not flags:
            assert [stat.S_IMODE(path.stat().st_mode) for path in (history.parent, history)] == [0o700, 0o600]
            history.chmod(0o644)
    assert "Unsaved" not in history.read_text()
    assert (tmp_path / "out").read_bytes().decode() == lines(replies_to(model, ["Secret"], max_tokens=6))


def test_ctrl_c_ends_the_reply_and_not_the_chat(folder, tmp_path):
    (tmp_path / "no folder").touch()  # a history that cannot be saved does not end it either
    with terminal(folder, tmp_path / "no folder", "--max-tokens", "60000") as child:
        assert b"will not be saved" in child.before
        for _ in range(2):
            child.send("Hi\r")
            child.expect_exact("\ufffd".encode())  # random bytes are often no character
            press(child, CTRL_C, "")
        child.send(CTRL_D)


@pytest.mark.parametrize("shown", [0, 1])
def test_what_an_interrupted_turn_leaves(folder, model, capsys, monkeypatch, shown):
    """The part of a reply that was shown stays in the conversation. A message that was still being read does not."""
    take, pieces = nybble.Stream._take, []

    def take_until_interrupted(stream):
        if len(pieces) == shown:
            monkeypatch.setattr(nybble.Stream, "_take", take)
            raise KeyboardInterrupt
        pieces.extend(filter(None, [piece := take(stream)]))
        return piece

    first = next(model.stream([message("user", "One")])) * shown
    earlier = [message("user", "One"), message("assistant", first)] * shown
    expected = [first, *replies_to(model, ["Two"], earlier, max_tokens=6)]
    monkeypatch.setattr(nybble.Stream, "_take", take_until_interrupted)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(editor, "entries", lambda *_: ["One", "Two"])
    assert run_command(capsys, "chat", "-m", folder, "--device", "cpu", "--max-tokens", 6)[:2] == (0, lines(expected))


@pytest.fixture
def piped(capsys, monkeypatch):
    def run(folder, data, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "ascii", newline="\n"))
        return run_command(capsys, "chat", "-m", folder, "--device", "cpu", "--max-tokens", 6, *flags)

    return run


def test_a_pipe_is_one_turn_a_line(folder, model, piped, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    data = '\ufeffOné\r\n\n/usr\n"""Two"""\n/clear\nThree\n/bye\nFour'.encode()
    expected = replies_to(model, ["Oné", "/usr", '"""Two"""'], max_tokens=6) + replies_to(
        model, ["Three"], max_tokens=6
    )
    assert piped(folder, data)[:2] == (0, lines(expected))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("positions", "context"), [(200, 200), (4096, 193)], ids=["positions", "cache"])
def test_a_full_context_forgets_the_oldest_turns(piped, tmp_path, positions, context):
    folder = write_chat_model(tmp_path, max_position_embeddings=positions)
    model, system = nybble.load(folder, device="cpu"), message("system", "Brief")
    flags = ["--cache-memory", model._backend.memory.bytes_for(context - 1)] if context < positions else []
    turns, kept, expected = [f"Question number {i}" for i in range(6)] + ["Long." * 30], [], []
    for turn in turns:
        kept.append(message("user", turn))
        while len(model.tokenize([system, *kept])) + 6 > context:
            del kept[:2]
        expected.append(model.generate([system, *kept], max_tokens=6).text)
        kept.append(message("assistant", expected[-1]))
    status, out, err = piped(folder, lines(turns).encode(), "--system", "Brief", *flags)
    assert (status, out) == (0, lines(expected))
    assert "the oldest turn is forgotten" in err
    assert "turns are forgotten" in err


def test_a_reply_takes_what_the_cache_has_left(folder, model, piped):
    chat = [message("user", "Why?")]
    expected = model.generate(chat, max_tokens=65 - len(model.tokenize(chat))).text
    flags = "--cache-memory", model._backend.memory.bytes_for(64), "--max-tokens", 100
    assert piped(folder, b"Why?", *flags)[:2] == (0, lines([expected]))


def test_a_line_without_a_reply_is_a_failure_but_costs_no_turns(piped, tmp_path):
    folder = write_chat_model(tmp_path, max_position_embeddings=200)
    status, out, err = piped(folder, f"One\n{'x' * 200}\nTwo\n".encode())
    assert (status, out) == (1, lines(replies_to(nybble.load(folder, device="cpu"), ["One", "Two"], max_tokens=6)))
    assert "within the model's 200; that message is left out" in err
    assert "forgotten" not in err


def test_a_chat_that_cannot_start(folder, piped, tmp_path, capsys, monkeypatch):
    status, out, err = piped(write_chat_model(tmp_path, template=None), b"")
    assert (status, out, "no chat template" in err) == (1, "", True)
    status, out, err = piped(folder, "One\nTwo\n".encode("utf-16"))
    assert (status, out, "not UTF-8" in err) == (1, "", True)
    monkeypatch.setattr(sys, "stdin", None)
    assert run_command(capsys, "chat", "-m", folder)[::2] == (
        1,
        "nybble: stdin is closed, but chat reads its turns from there\n",
    )


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
@pytest.mark.parametrize(("flags", "opening"), [([], "Maybe"), (["--think"], "Yes"), (["--no-think"], "No")])
def test_thinking(model, piped, capsys, tmp_path, switch, flags, opening):
    choice = f"{{{{ 'Maybe' if {switch} is undefined else 'Yes' if {switch} else 'No' }}}}"
    folder = write_chat_model(tmp_path / "switched", ENDLESS + choice)
    fixed = nybble.load(write_chat_model(tmp_path / "fixed", ENDLESS + opening), device="cpu")
    expected = replies_to(fixed, ["One", "Two"], max_tokens=6)
    generated = run_command(capsys, "generate", "One", "-m", folder, "--device", "cpu", "--max-tokens", 6, *flags)
    assert generated[:2] == (0, lines(expected[:1]))
    assert piped(folder, b"One\nTwo\n", *flags)[:2] == (0, lines(expected))


@pytest.mark.parametrize("flag", ["--think", "--no-think"])
def test_a_template_with_no_switch_for_thinking(piped, tmp_path, flag):
    status, out, err = piped(write_chat_model(tmp_path, "{# enable_thinking #}" + ENDLESS), b"One\n", flag)
    assert (status, out) == (1, "")
    assert "has no switch for thinking" in err
