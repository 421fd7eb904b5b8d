import io
import os
import signal
import subprocess
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest

import nybble
from nybble.runtime import driver
from support.checkpoints import write_model, write_tokenizer
from support.command_line import COMMAND, message, run_command, write_chat_model
from support.models import SMOL, TINY, arrays_of, random_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_chat_model(tmp_path_factory.mktemp("cli") / "un modèle"))


@pytest.fixture
def run(capsys):
    return partial(run_command, capsys)


def test_a_real_answer(run):
    status, out, err = run("generate", "What is the capital of France?", "--model", SMOL)
    assert status == 0
    assert "Paris" in out
    assert "tokens/s" in err
    assert "tokens/s" not in out


@pytest.mark.parametrize(
    ("flags", "prompt", "options"),
    [
        ("--raw", "Hi", {}),
        ("--system Brief", [message("system", "Brief"), message("user", "Hi")], {}),
        (
            "--temperature 2 --top-k 40 --top-p 0.8 --repetition-penalty 1.5 --seed 5 --stop e --stop A",
            [message("user", "Hi")],
            {"temperature": 2, "top_k": 40, "top_p": 0.8, "repetition_penalty": 1.5, "seed": 5, "stop": ["e", "A"]},
        ),
    ],
)
def test_flags_reach_the_model(run, folder, flags, prompt, options):
    status, out, _ = run("generate", "Hi", "--model", folder, "--device", "cpu", "--max-tokens", "30", *flags.split())
    assert (status, out) == (
        0,
        nybble.load(folder, device="cpu").generate(prompt, max_tokens=30, **options).text + "\n",
    )


def test_chat_remembers_earlier_turns(run, folder, monkeypatch):
    model, turns = nybble.load(folder, device="cpu"), [message("user", "One")]
    first = model.generate(turns, max_tokens=9).text
    second = model.generate([*turns, message("assistant", first), message("user", "Two")], max_tokens=9).text
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\r\n\nTwo"))
    assert run("chat", "--model", folder, "--device", "cpu", "--max-tokens", "9")[:2] == (0, f"{first}\n{second}\n")


def test_chat_reads_only_what_is_new(run, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{'One ' * 100}\nTwo\n"))
    _, _, err = run(
        "chat", "--model", folder, "--device", "cpu", "--max-tokens", "3", "--top-k", "9999", "--temperature", "1"
    )
    first, second = (int(line.split()[0]) for line in err.splitlines()[1:])
    assert first > 400
    assert second < 50 + 64  # and the rest of a page


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"], ["bench", "--prompt-tokens", "2", "--tokens", "1"]])
def test_quantize_and_keep_reach_the_model(run, folder, monkeypatch, command):
    models, load = [], nybble.load
    monkeypatch.setattr(nybble, "load", lambda *args, **options: models.append(load(*args, **options)) or models[0])
    monkeypatch.setattr(sys, "stdin", io.StringIO(""))
    assert run(*command, "--model", folder, "--device", "cpu", "--quantize", "int4", "--keep", "body")[0] == 0
    expected, plain = (load(folder, device="cpu", quantize="int4", keep=keep) for keep in ("body", None))
    assert (
        models[0].context().step(1).tolist() == expected.context().step(1).tolist() != plain.context().step(1).tolist()
    )


def test_a_warning_is_one_line(run, tmp_path):
    config = TINY["llama"] | {"hidden_size": 160}
    folder = write_tokenizer(write_model(tmp_path, config, arrays_of(random_model(config))))
    status, _, err = run("generate", "Hi", "--raw", "-m", str(folder), "--device", "cpu", "--quantize", "nvfp4")
    assert status == 0
    assert [line.split()[0] for line in err.splitlines()] == ["nybble:", "Loaded", "2"]
    assert "2 of 15 matrices stay" in err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([""], "prompt is empty"),
        (["Hi", "--top-p", "2"], "top_p is 2"),
        (["Hi", "--top-k", "many"], "--top-k"),
        (["Hi", "--max-tokens", "0"], "--max-tokens"),
        (["Hi", "--raw", "--system", "Brief"], "--system"),
        (["Hi", "--device", "tpu"], "device is 'tpu'"),
        (["Hi", "--device", "cpu", "--blocks", "2"], "blocks is 2"),
        (["Hi", "--model", "./no/such/folder"], "neither a folder"),
        (["Hi", "--quantize", "int3"], "quantize is 'int3'"),
        (["Hi", "--keep", "head"], "keep is 'head'"),
        (["Hi", "--model", "absent.gguf"], "no such file"),
        (["Hi", "--colour"], "--colour"),
        ([], "prompt is empty"),
        (["Hi", "--raw", "--no-think"], "--no-think"),
        (["Hi", "--top-k", "-1"], "top_k is -1"),
    ],
)
def test_bad_input_is_one_line(run, folder, arguments, expected):
    status, out, err = run("generate", "--model", folder, *arguments)
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert expected in err


@pytest.mark.parametrize("error", [MemoryError("too\nlittle"), RuntimeError("too little"), OSError("too little")])
def test_failures_are_one_line(run, folder, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(nybble, "load", fail)
    assert run("generate", "Hi", "--model", folder) == (1, "", "nybble: too little\n")


def test_no_arguments_show_the_commands(run):
    status, out, _ = run()
    assert status == 0
    assert all(command in out for command in ("generate", "chat", "bench", "info"))


def test_without_a_gpu(run, folder, monkeypatch):
    monkeypatch.setattr(driver, "device_count", lambda: 0)
    status, out, _ = run("info")
    assert status == 0
    assert nybble.__version__ in out
    assert "No GPU" in out
    assert " on cpu " in run("generate", "Hi", "--model", folder, "--max-tokens", "1")[2]


def test_a_broken_driver_is_named(run, folder, monkeypatch):
    monkeypatch.setattr(driver, "_obstacle", lambda: "the NVIDIA driver did not start (CUDA_ERROR_UNKNOWN)")
    assert "CUDA_ERROR_UNKNOWN" in run("info")[1]
    with pytest.warns(UserWarning, match="CUDA_ERROR_UNKNOWN.* runs on the CPU"):
        assert nybble.load(folder).device == "cpu"


def test_bench(run, folder):
    status, out, _ = run("bench", "--model", folder, "--device", "cpu", "--prompt-tokens", "4", "--tokens", "3")
    assert status == 0
    assert "for 3 tokens after 4" in out
    status, _, error = run("bench", "--model", f"{folder}/missing", "--top-p", "2")
    assert status == 1
    assert "top_p is 2" in error


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_a_long_generation_ends_quietly(folder, ending):
    command = [*COMMAND, "generate", "Hi", "--model", folder, "--max-tokens", "60000"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONUNBUFFERED": ""}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **streams, env=environment) as process:
        assert len(process.stdout.read(20)) == 20
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        else:
            process.stdout.close()
        assert [line.split()[0] for line in process.stderr] == [b"Loaded"]
    assert process.returncode == (130 if ending == "interrupt" else 1)


@pytest.mark.parametrize("flag", ["--version", "-v"])
def test_version(run, flag):
    assert run(flag) == (0, f"nybble {metadata.version('nybble')}\n", "")


@pytest.mark.parametrize("command", [(), ("chat",)])
def test_the_short_flag_for_help(run, command):
    status, out, _ = run(*command, "-h")
    assert status == 0
    assert out.startswith(" ".join(("Usage: nybble", *command)))


def test_help_names_each_flag_in_full(run):
    assert {"--repetition-penalty", "--no-think", "owner/repo:Q4_K_M"} <= set(run("generate", "--help")[1].split())


def test_a_reply_that_is_cut_short_says_why(run, tmp_path):
    command = [
        "generate",
        "Hi",
        "--raw",
        "-m",
        write_chat_model(tmp_path, max_position_embeddings=8),
        "--device",
        "cpu",
    ]
    assert run(*command, "--max-tokens", "3")[2].endswith("cut short by --max-tokens\n")
    assert run(*command)[2].endswith("cut short, since the context is full\n")


def test_a_tilde_is_the_home_folder(run, folder, monkeypatch):
    home = Path(folder).parent
    monkeypatch.setenv("HOME", str(home))
    assert run("generate", "Hi", "--model=~/un modèle", "--device", "cpu", "--max-tokens", "1")[0] == 0
    bench = ["bench", "--model=~/un modèle", "--device", "cpu"]
    assert "needs a GPU" in run(*bench, "--trace=~/trace.json")[2]
    assert run(*bench, "--trace=~/no/a")[2] == f"nybble: --trace is '{home}/no/a', but there is no such folder\n"
