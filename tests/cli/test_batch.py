"""`nybble generate --batch`."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import time

import pexpect
import pytest
from safetensors.torch import load_file, save_file

import nybble
from support.command_line import COMMAND, lines, message, run_command, write_chat_model

RECORDS = [
    {"id": "a", "prompt": "Why\u2028é?", "metadata": {"answer": 4}},
    {"messages": [message("system", "Own."), message("user", "Hi")], "max_tokens": 2, "logprobs": 1},
    {"prompt": [5, 6, 7], "temperature": 0, "logit_bias": {"65": 100}, "stop": None},
    {"prompt": "Again", "seed": 9.0, "top_k": 0},
]
FLAGS = ["--max-tokens", 5, "--temperature", 1.5, "--seed", 20, "--top-k", 3, "--system", "Shared."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text(lines(json.dumps(r, ensure_ascii=False) for r in RECORDS), "utf-8")
    return path


@pytest.fixture
def run(capsys, folder, prompts):
    return lambda *more: run_command(capsys, "generate", "-m", folder, "--device", "cpu", "--batch", prompts, *more)


def results(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda result: result["index"])


def test_each_line_is_answered_as_it_would_be_alone(run, folder):
    model, shared = nybble.load(folder, device="cpu"), {"max_tokens": 5, "temperature": 1.5, "top_k": 3}
    opening = message("system", "Shared.")
    expected = [
        model.generate([opening, message("user", RECORDS[0]["prompt"])], seed=20, **shared),
        model.generate(RECORDS[1]["messages"], seed=21, **shared | {"max_tokens": 2, "logprobs": 1}),
        model.generate([5, 6, 7], max_tokens=5, logit_bias={65: 100}),
        model.generate([opening, message("user", "Again")], seed=9, **shared | {"top_k": None}),
    ]
    status, out, _ = run(*FLAGS)
    assert status == 0
    assert json.loads(out.splitlines()[0])["index"] == 1  # the shortest
    for result, reply in zip(found := results(out), expected, strict=True):
        fields = ("text", "tokens", "finish_reason", "prompt_tokens")
        assert [result[field] for field in fields] == [getattr(reply, field) for field in fields]
    assert (found[0]["id"], found[0]["metadata"], found[2]["tokens"]) == ("a", {"answer": 4}, [65] * 5)
    assert [entry["logprob"] for entry in found[1]["logprobs"]] == pytest.approx(
        [entry.logprob for entry in expected[1].logprobs], abs=1e-4
    )


def test_a_file_as_an_editor_saves_it(run, prompts):
    clean = run(*FLAGS)[:2]
    prompts.write_text(f"\n{prompts.read_text('utf-8')}".replace("}\n", "} \n\n").rstrip(), "utf-8-sig", newline="\r\n")
    assert run(*FLAGS)[:2] == clean


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b",}', "line 3 of .* is not one JSON object"),
        (b'[\n{"prompt": "a"}\n]', "line 1 of .* starts a JSON array"),
        (b'"a"', "must be an object such as"),
        (b'{"prompt": "a", "temprature": 1}', "has the key 'temprature', but may have only"),
        (b'{"id": 1}', "must have either prompt or messages"),
        (b'{"a": ' + b"[" * 100_000, "line 1 of"),
        ('{"prompt": "é"}'.encode("utf-16"), "is not UTF-8"),
        (b"\n", "has no prompts"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_before_the_model_loads(run, prompts, data, cause):
    prompts.write_bytes(data)
    status, out, err = run()
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert re.search(cause, err)


def test_a_bad_line_harms_no_other_and_can_be_corrected(run, prompts, tmp_path):
    output, good = tmp_path / "results.jsonl", prompts.read_text("utf-8")
    prompts.write_text(good.replace('"max_tokens": 2', '"max_tokens": -2'), "utf-8")
    status, _, err = run(*FLAGS, "-o", output)
    assert (status, [result["index"] for result in results(output.read_text())]) == (1, [0, 2, 3])
    assert "line 2: max_tokens is -2" in err
    assert "1 of the 4 prompts got no result" in err
    prompts.write_text(good, "utf-8")
    assert run(*FLAGS, "-o", output)[0] == 0
    assert [result["index"] for result in results(output.read_text())] == [0, 1, 2, 3]


@pytest.mark.parametrize("cut", [-1, 0, 3, 30])
def test_a_run_resumes_from_any_byte(run, tmp_path, cut):
    output = tmp_path / "results.jsonl"
    run(*FLAGS, "-o", output)
    whole = output.read_text()
    output.write_text(whole[: len(lines(whole.splitlines()[:2])) + cut])
    status, out, err = run(*FLAGS, "-o", output)
    assert (status, out, results(output.read_text())) == (0, "", results(whole))
    assert "2 of 4 results are there already" in err
    assert run(*FLAGS, "-o", output) == (0, "", "4 of 4 results are there already\n")


def test_a_file_of_anything_else_is_left_alone(run, prompts, tmp_path):
    run(*FLAGS, "-o", other := tmp_path / "results.jsonl")
    (notes := tmp_path / "notes.txt").write_text("My only copy")
    for output in (other, prompts, notes):
        before = output.read_bytes()
        status, _, err = run("--max-tokens", 6, "-o", output)
        assert (status, output.read_bytes()) == (1, before)
        assert "is no result of these prompts" in err


def test_a_model_is_the_same_under_another_spelling(run, folder, tmp_path, monkeypatch):
    run(*FLAGS, "-o", tmp_path / "results.jsonl")
    monkeypatch.chdir(folder)
    assert run(*FLAGS, "-o", tmp_path / "results.jsonl", "-m", ".")[2] == "4 of 4 results are there already\n"


def test_a_model_is_known_by_its_files(run, folder, tmp_path):
    run(*FLAGS, "-o", output := tmp_path / "results.jsonl")
    again = *FLAGS, "-o", output, "-m", shutil.copytree(folder, copy := tmp_path / "copy", copy_function=shutil.copy)
    assert run(*again)[2] == "4 of 4 results are there already\n"
    weights = copy / "model.safetensors"
    save_file({name: 2 * array for name, array in load_file(weights).items()}, weights)
    status, _, err = run(*again)
    assert status == 1
    assert "is no result of these prompts with this model" in err


def test_the_output_may_be_a_pipe(run):
    reading, writing = os.pipe()
    assert run(*FLAGS, "-o", f"/dev/fd/{writing}")[0] == 0
    os.close(writing)
    with os.fdopen(reading) as pipe:
        assert pipe.read() == run(*FLAGS)[1]


def test_two_runs_do_not_share_a_file(run, tmp_path):
    with (tmp_path / "results.jsonl").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another run is writing" in run("-o", file.name)[2]


def test_results_are_on_disk_before_the_run_ends(folder, prompts, tmp_path):
    prompts.write_text('{"prompt": "a", "max_tokens": 60000}\n{"prompt": "b", "max_tokens": 1}\n')
    output = tmp_path / "results.jsonl"
    command = [*COMMAND, "generate", "-m", folder, "--device", "cpu", "--batch", prompts, "-o", output]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (output.exists() and output.read_text()):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert (process.returncode, [result["index"] for result in results(output.read_text())]) == (130, [1])


def test_a_terminal_gets_a_bar(folder, prompts, tmp_path):
    command = [*COMMAND, "generate", "-m", folder, "--device", "cpu", "--batch", prompts, "-o", tmp_path / "out"]
    with pexpect.spawn(command[0], list(map(str, command[1:])), env=os.environ | {"TERM": "xterm"}) as child:
        assert child.expect(["Generating.*100%", pexpect.EOF], timeout=120) == 0


@pytest.mark.parametrize(("text", "size"), [("8GB", 8e9), ("1.5 gib", 1.5 * 2**30), ("512M", 512e6), ("100000", 1e5)])
def test_sizes(run, monkeypatch, text, size):
    def load(_, **options):
        raise ValueError(options["cache_memory"])

    monkeypatch.setattr(nybble, "load", load)
    assert run("--cache-memory", text)[2] == f"nybble: {int(size)}\n"
    assert "is no size" in run("--cache-memory", f"-{text}")[2]
