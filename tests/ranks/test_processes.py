"""`tensor_parallel` as users meet it: real processes on the CPU, and what happens when one dies."""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import nybble
from nybble.checkpoint import Checkpoint
from nybble.engine import memory, team
from nybble.engine.eager import CpuBackend, CpuSequence
from nybble.runtime import driver
from support import qwen4
from support.checkpoints import write_model
from support.command_line import run_command, write_chat_model
from support.errors import refused
from support.families import FAMILIES
from support.models import TINY, arrays_of, oracle_logits, random_model, random_tokens, relative_error
from support.ranks import KINDS, followers, is_alive, logits_of, on_cpu_ranks, written
from support.servers import Server, eventually, finish

CONFIG = KINDS["hybrid"]
TOKENS = random_tokens(CONFIG, 150)
SHORT_OF_MEMORY = """
from nybble.engine.pools import HostPool

def grow(self, entries, purpose, usual=HostPool._grow):
    if entries > 12:
        raise MemoryError(f"no room for {purpose}")
    usual(self, entries, purpose)

HostPool._grow = grow
"""
FAILED_READ = """
from nybble.engine.eager import CpuBackend

def check_results(self):
    raise ValueError("the disk has failed")

CpuBackend.check_results = check_results
"""


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return written(tmp_path_factory.mktemp("hybrid"), CONFIG, "gguf")


@pytest.fixture(scope="module")
def model(hybrid):
    return nybble.load(hybrid[0], device="cpu", tensor_parallel=2, prefix_cache=True, speculate="ngram")


def greedy(oracle, prompt, reply):
    return oracle_logits(oracle, prompt + reply.tokens)[len(prompt) - 1 : -1].argmax(-1).tolist()


def test_contexts(model, hybrid):
    expected = oracle_logits(hybrid[1], TOKENS)
    assert relative_error(logits_of(model, TOKENS), expected) < 1e-4
    context = model.context()
    context.prefill(TOKENS[:70])
    twin = context.copy()
    context.reset()
    assert relative_error(context.prefill(TOKENS[:5]), expected[4]) < 1e-4
    assert relative_error(twin.step(TOKENS[70]), expected[70]) < 1e-4
    assert repr(model) == "<nybble.Model with 2 layers on cpu, as rank 0 of 2>"


def test_batches_prefixes_and_drafts(model, hybrid):
    prompts = [TOKENS[:1], TOKENS[:62], TOKENS[:140]]
    for prompt, reply in zip(prompts, model.generate_batch(prompts, max_tokens=6, stop_tokens=()), strict=True):
        assert reply.tokens == greedy(hybrid[1], prompt, reply)
    reply = model.generate(TOKENS, max_tokens=4, stop_tokens=())
    assert reply.cached_tokens
    assert reply.tokens == greedy(hybrid[1], TOKENS, reply)
    prompt, options = [5, 9, 9, 5] * 9, {"logit_bias": {5: 50.0, 9: 50.0}, "temperature": 2.0, "seed": 1}
    reply = model.generate(prompt, max_tokens=60, **options)
    alone = nybble.load(hybrid[0], device="cpu", speculate=None)
    assert reply.tokens == alone.generate(prompt, max_tokens=60, **options).tokens
    assert reply.drafted > reply.accepted


def test_an_interrupt_in_a_step_changes_no_rank(model, hybrid, monkeypatch):
    context, run = model.context(), CpuBackend._run
    context.prefill(TOKENS[:9])
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "_run", lambda *arguments: signal.raise_signal(signal.SIGINT) or run(*arguments))
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                context.prefill(TOKENS[100:])
        finally:
            signal.signal(signal.SIGINT, previous)
    assert relative_error(context.prefill(TOKENS[9:12]), oracle_logits(hybrid[1], TOKENS[:12])[-1]) < 1e-4


def test_an_interrupt_after_the_last_step_takes_it_back_on_no_rank(model, hybrid, monkeypatch):
    context, append = model.context(), CpuSequence.append
    with monkeypatch.context() as patch:
        patch.setattr(CpuSequence, "append", lambda *given: (append(*given), signal.default_int_handler(2, None)))
        with pytest.raises(KeyboardInterrupt):
            context.prefill(TOKENS[:9])
    assert relative_error(context.step(TOKENS[9]), oracle_logits(hybrid[1], TOKENS[:10])[-1]) < 1e-4


def test_a_cancelled_request_leaves_the_ranks_in_step(model, hybrid):
    for _ in range(5):
        model.stream(TOKENS[::-1], max_tokens=1000, stop_tokens=()).close()
    assert relative_error(logits_of(model, TOKENS[:9]), oracle_logits(hybrid[1], TOKENS[:9])) < 1e-4


def test_a_fork_and_an_update_are_refused(model):
    with refused("tensor_parallel cannot be updated"):
        model.update({})
    if not (child := os.fork()):
        try:
            model.context().prefill(TOKENS[:3])
        except RuntimeError as error:
            os._exit(0 if "is a fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert np.isfinite(model.context().prefill(TOKENS[:3])).all()


def test_windows_a_rank_without_memory_and_the_end_of_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(team, "PROGRAM", team.PROGRAM.replace("main()", f"exec({SHORT_OF_MEMORY!r}); main()"))
    oracle, prompt = random_model(FAMILIES["gemma4-small"]), random_tokens(FAMILIES["gemma4-small"], 500)
    oracle.save_pretrained(tmp_path)
    model = nybble.load(tmp_path, device="cpu", tensor_parallel=2)
    with refused("rank 1: no room for a context of 4096 tokens", MemoryError):
        model.context().prefill(prompt * 2)
    reply, (pid,) = model.generate(prompt, max_tokens=20, stop_tokens=()), followers(model)
    assert reply.tokens == greedy(oracle, prompt, reply)
    del model
    gc.collect()
    assert not is_alive(pid)


def test_a_rank_whose_step_has_failed_does_not_go_on(hybrid, monkeypatch, capfd):
    monkeypatch.setattr(team, "PROGRAM", team.PROGRAM.replace("main()", f"exec({FAILED_READ!r}); main()"))
    with refused("rank 1 of 2 ended with status 1", RuntimeError):
        nybble.load(hybrid[0], device="cpu", tensor_parallel=2).generate([1])
    assert "the disk has failed" in capfd.readouterr().err


def test_a_rank_that_dies_ends_every_request_and_the_other_ranks(hybrid):
    model = nybble.load(hybrid[0], device="cpu", tensor_parallel=4)
    assert relative_error(logits_of(model, TOKENS[:9]), oracle_logits(hybrid[1], TOKENS[:9])) < 1e-4
    streams, pids = [model.stream(TOKENS[:n], max_tokens=60000, stop_tokens=()) for n in (3, 70, 9)], followers(model)
    eventually(lambda: model._engine.statistics().running == 3)
    os.kill(pids[1], signal.SIGKILL)
    for wait in (*(stream.__iter__ for stream in streams), lambda: [model.generate([1])], model.context):
        with refused("rank 2 of 4 was killed by signal 9", RuntimeError):
            list(wait())
    eventually(lambda: not any(map(is_alive, pids)))


def test_a_killed_parent_leaves_no_rank_even_if_a_fork_keeps_the_sockets(hybrid):
    script = f"""if True:
        import nybble, os, sys
        model = nybble.load({str(hybrid[0])!r}, device="cpu", tensor_parallel=2)
        if os.fork():
            print(model._backend.team._processes[0].pid, flush=True)
            model.generate([1], max_tokens=60000, stop_tokens=())
        sys.stdin.read()
    """
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        assert is_alive(pid)
        parent.kill()
        eventually(lambda: not is_alive(pid))


def test_a_load_that_fails_leaves_no_rank(tmp_path, monkeypatch):
    arrays, started, start = arrays_of(random_model(TINY["llama"])), [], subprocess.Popen
    arrays["model.norm.weight"] = arrays["model.norm.weight"][1:].clone()
    monkeypatch.setattr(
        subprocess, "Popen", lambda *given, **named: started.append(start(*given, **named)) or started[-1]
    )
    with refused("tensor model.norm.weight has shape"):
        nybble.load(write_model(tmp_path, TINY["llama"], arrays), device="cpu", tensor_parallel=2)
    assert [process.returncode is None for process in started] == [False]


def test_a_rank_that_dies_while_loading(hybrid, monkeypatch):
    monkeypatch.setattr(team, "PROGRAM", "import os; os.kill(os.getpid(), 9)")
    with refused("rank 1 of 2 was killed by signal 9", RuntimeError):
        nybble.load(hybrid[0], device="cpu", tensor_parallel=2)


@pytest.mark.parametrize("kind", [SystemExit, TimeoutError])
def test_an_exception_while_rank_0_waits_ends_the_ranks(monkeypatch, kind):
    """As from the handler of a signal. The answer that it has missed would be taken for the next."""

    def receive(*_):
        raise kind("time is up")

    monkeypatch.setattr(team, "PROGRAM", "import time; time.sleep(60)")
    monkeypatch.setattr(team.Team, "_receive", receive)
    (ranks := team.Team(2)).start()
    with pytest.raises(SystemExit if kind is SystemExit else RuntimeError, match="time is up"):
        ranks.ask("grow")
    assert not is_alive(ranks._processes[0].pid)
    with refused("a step failed on rank 0.*time is up", RuntimeError):
        ranks.ask("grow")


def test_the_copies_of_all_ranks_must_fit_the_host(hybrid, monkeypatch):
    """One rank's model fits exactly, but each of two has the embedding."""
    needed = 4 * memory.parameters(nybble.load(hybrid[0], device="cpu")._architecture)
    monkeypatch.setattr(memory, "available", lambda: needed)
    monkeypatch.setattr(memory, "gc", SimpleNamespace(collect=lambda: None))  # which is slow beside torch
    with refused("the model needs .* of memory on the CPU", MemoryError):
        on_cpu_ranks(hybrid[0], 2, lambda model: None)


def test_an_ngram_table_is_downloaded_before_the_ranks_start(tmp_path, monkeypatch):
    config, opened, locate = qwen4.CONFIGS["qwen4_exp"], set(), Checkpoint._locate
    arrays = arrays_of(random_model(config))
    write_model(tmp_path, config, arrays, shards=len(arrays))
    monkeypatch.setattr(Checkpoint, "_locate", lambda self, name: opened.add(name) or locate(self, name))
    monkeypatch.setattr(team.Team, "start", lambda self: sys.exit())
    with pytest.raises(SystemExit):
        nybble.load(tmp_path, device="cpu", tensor_parallel=2)
    assert opened >= {path.name for path in tmp_path.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 0}, "tensor_parallel is 0, but must be from 1 to 64"),
        ({"tensor_parallel": 2, "blocks": 4}, "no megakernel"),
        ({"tensor_parallel": 2, "speculate": "mtp"}, "only 'ngram'"),
        ({"tensor_parallel": 3, "device": "cuda:0,1"}, "with 2 GPUs, but tensor_parallel is 3"),
        ({"device": "cuda:0,1"}, "with 2 GPUs, but tensor_parallel is 1"),
        ({"tensor_parallel": 2, "device": "cuda:1"}, "takes cuda:2, but the GPUs here are numbered 0 to 1.*'cuda:0,0'"),
        ({"tensor_parallel": 3}, "takes cuda:2"),
    ],
)
def test_bad_options_are_refused_before_any_file_is_opened(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(driver, "device_count", lambda: 2)
    with refused(message):
        nybble.load(tmp_path, **options)


def test_the_command_line(tmp_path, capsys):
    command = "generate", "Hi", "--model", write_chat_model(tmp_path), "--device", "cpu", "--max-tokens", 8
    status, text, notes = run_command(capsys, *command, "--temperature", 0, "--tensor-parallel", 2)
    assert (status, text) == (0, run_command(capsys, *command, "--temperature", 0)[1])
    assert "on cpu, as rank 0 of 2, in" in notes


def test_sigterm_is_left_to_rank_0(tmp_path):
    """A server that systemd stops needs its ranks to finish its requests."""
    model = nybble.load(write_chat_model(tmp_path), device="cpu", tensor_parallel=2)
    before = model.generate("Hi", max_tokens=3)
    (pid,) = followers(model)
    os.kill(pid, signal.SIGTERM)
    assert model.generate("Hi", max_tokens=3) == before


def test_a_server_whose_rank_dies(tmp_path):
    flags, body = ("--device", "cpu", "--tensor-parallel", 2), {"prompt": "Hi", "max_tokens": 3}
    with Server(tmp_path / "server", write_chat_model(tmp_path / "model"), *flags, scripted=False) as server:
        assert server.ask("/v1/completions", body).json()["usage"]["completion_tokens"] == 3
        held = server.send("/v1/completions", body | {"max_tokens": 60000})
        server.wait_for_load(1)
        children = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split()
        (rank,) = (pid for pid in children if b"follower" in Path(f"/proc/{pid}/cmdline").read_bytes())
        os.kill(int(rank), signal.SIGKILL)
        assert finish(held).status == 500
        assert server.ask("/health").status == 503
