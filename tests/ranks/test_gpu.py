"""Ranks that share one GPU, real or emulated. A real one gives them turns, so these tests take few steps."""

import gc
import math
import os
import signal
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import emulator
import nybble
from nybble.collectives import exchanges
from nybble.dispatch import choices
from support import emulated_ranks, qwen4
from support.accuracy import Case
from support.checkpoints import write_model
from support.collectives.launch import finish
from support.errors import refused
from support.families import FAMILIES
from support.models import random_model, relative_error
from support.ranks import FORMATS, KINDS, case_of, followers, is_alive, logits_of, written
from support.servers import eventually

OTHERS = ["gpt_oss", "gemma4-experts", "deepseek_v3", "deepseek_v4", "glm5_next"]


@pytest.fixture
def emulated(emulate, emulated_tiers, monkeypatch, tmp_path):
    device = emulator.EmulatedDevice(emulate(90))
    yield partial(emulated_ranks.lead, monkeypatch, device, emulated_tiers(90), tmp_path)
    gc.collect()  # while the stand-ins for the driver are in place


def load(source, ranks, **options):
    return nybble.load(source, device="cuda:" + ",".join("0" * ranks), tensor_parallel=ranks, **options)


def check(source, case, ranks):
    model = load(source, ranks)
    logits, alone = logits_of(model, case.tokens), logits_of(nybble.load(source, device="cuda"), case.tokens)
    case.check(logits)
    assert relative_error(logits, alone) <= 1.5 * case.bf16_error
    return model


def check_batch(model, case):
    """Its steps take their tokens from rank 0's GPU."""
    prompts = [case.tokens[:length] for length in (1, 9, 20)]
    for prompt, reply in zip(prompts, model.generate_batch(prompts, max_tokens=4, logprobs=0), strict=True):
        logits = model.context(32).prefill(prompt + reply.tokens, all_logits=True)[len(prompt) - 1 :]
        expected = [row[token] - np.logaddexp.reduce(row) for row, token in zip(logits, reply.tokens, strict=False)]
        assert [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_logits(tmp_path, any_gpu, kind, format, ranks):
    source, oracle = written(tmp_path, KINDS[kind], format)
    check(source, case_of(kind, oracle, 40), ranks)


def test_emulated_logits(tmp_path, emulated):
    emulated()
    source, oracle = written(tmp_path, KINDS["mixture"], "nvfp4")
    case = case_of("mixture", oracle, 6)
    case.check(logits_of(load(source, 4), case.tokens, steps=1))


def test_ngrams(tmp_path, any_gpu):
    """Every rank looks up the n-grams of tokens that only rank 0's GPU has drawn."""
    case = qwen4.case_of("qwen4_exp", 68)
    case = replace(case, tokens=case.tokens[:24], logits=case.logits[:24])
    check_batch(check(write_model(tmp_path, case.config, case.arrays), case, 2), replace(case, tokens=case.tokens[:12]))


def check_family(folder, config, length):
    """At the median position, since rounding now and then changes a choice of experts or of keys."""
    random_model(config).save_pretrained(folder)
    case = Case.random(config, length)
    errors = list(map(relative_error, logits_of(load(folder, 2), case.tokens), case.logits))
    assert np.median(errors) <= 1.5 * case.bf16_error


@pytest.mark.parametrize("name", OTHERS)
def test_other_kinds_of_layers(tmp_path, any_gpu, name):
    check_family(tmp_path, FAMILIES[name], 40)


def check_gated_streams(folder, monkeypatch):
    """A step's sums are within `hyper_mix`, and those of a longer prompt before it."""
    case, names, run = qwen4.case_of("qwen4", 68), set(), nybble.Communicator._run
    monkeypatch.setattr(
        nybble.Communicator, "_run", lambda self, name, *rest: names.add(name) or run(self, name, *rest)
    )
    case.check(logits_of(load(write_model(folder, case.config, case.arrays), 2), case.tokens[:14], steps=2))
    assert {"all_reduce", "all_reduce_hyper_mix"} <= names


def test_gated_streams(tmp_path, any_gpu, monkeypatch):
    check_gated_streams(tmp_path, monkeypatch)


def test_emulated_gated_streams(tmp_path, emulated, monkeypatch):
    emulated()
    check_gated_streams(tmp_path, monkeypatch)


def olmo(folder):
    """Its norms span the ranks' heads, and follow the sums."""
    config = FAMILIES["olmo2"] | {"vocab_size": 284}
    random_model(config).save_pretrained(folder)
    return Case.random(config, 24)


def check_death(model):
    (pid,), stream = followers(model), model.stream([1, 2], max_tokens=4000, stop_tokens=())
    eventually(lambda: model._engine.statistics().running)
    os.kill(pid, signal.SIGSTOP)  # so that rank 0 is waiting within a kernel
    time.sleep(0.3)
    os.kill(pid, signal.SIGKILL)
    with refused("rank 1 of 2 was killed by signal 9", RuntimeError):
        list(stream)
    assert not is_alive(pid)


def check_a_life(folder):
    case = olmo(folder)
    check_batch(model := check(folder, case, 2), case)
    communicator = model._backend.exchange._communicator
    check_death(model)
    communicator.check()  # so it was not the timeout that ended the wait
    case.check(logits_of(nybble.load(folder, device="cuda"), case.tokens))  # the GPU is as good as before


def test_a_batch_and_then_a_death(tmp_path, any_gpu):
    check_a_life(tmp_path)


def test_an_emulated_batch_and_then_a_death(tmp_path, emulated):
    emulated()
    check_a_life(tmp_path)


def test_a_prompt_that_takes_several_messages(tmp_path, any_gpu):
    config = KINDS["dense"] | {"vocab_size": 8192, "num_hidden_layers": 1, "hidden_size": 4096}
    random_model(config).bfloat16().save_pretrained(tmp_path)
    check(tmp_path, Case.random(config, 1100, device="cpu"), 2)


def test_emulated_gpus_without_peer_access(tmp_path, emulated):
    emulated(has_peer_access=False)
    backend = check(tmp_path, olmo(tmp_path), 2)._backend
    assert isinstance(backend.exchange, exchanges._ThroughNccl)
    assert backend.verifies_exactly()
    backend.exchange.is_batch_invariant = False  # as with more ranks
    assert not backend.verifies_exactly()


def test_the_other_ranks_take_the_tuned_choices(tmp_path, emulated, monkeypatch):
    """Rank 0 here only notes its GEMMs, so a new order of sums can show in the other rank's logits alone."""
    problems = set()

    def note(name, shape, integers):
        if name == "linear":
            problems.add(choices.problem(math.prod(shape[:-1]), integers))
        return integers

    emulated()
    monkeypatch.setattr(choices, "TUNED", {(1 << 20,): (0, 0)})  # so that each call asks
    monkeypatch.setattr(choices, "tuned", note)
    random_model(KINDS["dense"] | {"vocab_size": 64, "num_hidden_layers": 1, "hidden_size": 256}).save_pretrained(
        tmp_path
    )
    before = load(tmp_path, 2).context(8).prefill([1, 2, 3])
    choices.TUNED.update(dict.fromkeys(problems, (4, 1)))
    assert 0 < relative_error(load(tmp_path, 2).context(8).prefill([1, 2, 3]), before) < 1e-2


def test_nccl(tmp_path, any_gpu):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk over loopback."""
    case = olmo(tmp_path)
    script = f"""if True:
        import os, numpy, nybble
        from nybble.engine import team
        team.PROGRAM = "import os; os.environ['NCCL_HOSTID'] = 'second'; " + team.PROGRAM
        model = nybble.load({str(tmp_path)!r}, device="cuda:0,0", tensor_parallel=2)
        context, tokens = model.context(), {case.tokens}
        logits = [*context.prefill(tokens[:-2], all_logits=True), *map(context.step, tokens[-2:])]
        numpy.save({str(tmp_path / "logits.npy")!r}, logits)
        stream = model.stream(tokens, max_tokens=4000, stop_tokens=())
        model._backend.team._processes[0].kill()
        list(stream)
    """
    settings = {"NCCL_HOSTID": "first", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_DEBUG": "WARN"}
    output, errors = finish([sys.executable, "-c", script], 40, NYBBLE_COLLECTIVES="nccl", **settings)
    if "NCCL was not found" in errors:
        pytest.skip("NCCL is not installed")
    assert (tmp_path / "logits.npy").exists(), output + errors
    case.check(np.load(tmp_path / "logits.npy"))
    assert "rank 1 of 2 was killed by signal 9" in errors
    assert not errors.startswith("stopped after")
