"""The engine's thread, when a request, the process or its parent ends."""

import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from support.command_line import write_chat_model
from support.engine import CONFIGS, ONE_LAYER
from support.errors import refused
from support.models import arrays_of
from support.replies import load
from support.scripted import dictate, is_idle


@pytest.fixture
def model():
    return load(ONE_LAYER)[0]


def test_a_cancelled_prompt_is_not_read_to_the_end_of_its_chunk(monkeypatch):
    model, _ = load(CONFIGS["llama3"])
    request, layer = model._request([1] * 300, {}), type(model._architecture.layers[0])
    calls, forward = [], layer.__call__
    monkeypatch.setattr(layer, "__call__", lambda *arguments: (calls.append(request.cancel()), forward(*arguments)))
    assert list(model._as_completed([request])) == [request]
    assert (len(calls), request.finish_reason) == (1, "cancelled")
    assert is_idle(model)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_generates(model):
    expected, results = model.generate([1, 2], max_tokens=3), multiprocessing.get_context("fork").SimpleQueue()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: results.put(model.generate([1, 2], max_tokens=3))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert results.get() == expected


def test_a_program_may_end_in_the_middle_of_a_reply(tmp_path):
    program = "import nybble, sys; stream = nybble.load(sys.argv[1], device='cpu').stream('Hi', max_tokens=60000)"
    command = [sys.executable, "-c", f"{program}; next(stream)", write_chat_model(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_reply_that_the_end_of_the_program_cuts_off_is_an_error(model):
    dictate(model, lambda _: time.sleep(0.001) or 1)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(model.generate, [1], max_tokens=60000)
        while not model._engine.statistics().running:
            time.sleep(0.001)
        model._engine.shut_down()
        for call in (reply.result, lambda: model.generate([1])):
            with refused("the program is ending", RuntimeError):
                call()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_within_a_step_gets_errors_and_does_not_hang(model):
    def child():
        for call in (lambda: list(stream), lambda: model.generate([1]), model.context, lambda: context.step(1)):
            with refused("forked while the model was in use", RuntimeError):
                call()

    context, inside, go = model.context(), threading.Event(), threading.Event()
    dictate(model, lambda _: inside.set() or (go.wait() and 1))
    stream = model.stream([1], max_tokens=2)
    inside.wait()
    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    go.set()
    process.join(60)
    assert (process.exitcode, list(stream), stream.reply.tokens) == (0, [], [1, 1])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("stage", "busy"), [("reload", "model"), ("forward", "model"), ("_draw", "context")])
def test_nor_does_one_that_is_forked_within_an_update_or_a_call_of_a_context(monkeypatch, stage, busy):
    def child():
        for call in [lambda: context.step(1), *([lambda: model.generate([1]), model.context] * (busy == "model"))]:
            with refused("forked while the (model|context) was in use", RuntimeError):
                call()
        assert busy == "model" or model.context().step(1).size

    (model, oracle), inside, go = load(ONE_LAYER), threading.Event(), threading.Event()
    (context := model.context()).step(1)
    work = getattr(owner := context._sequence if busy == "context" else model._backend, stage)
    monkeypatch.setattr(owner, stage, lambda *arguments: (inside.set(), go.wait(), work(*arguments))[-1])
    with ThreadPoolExecutor() as pool:
        call = pool.submit(model.update, arrays_of(oracle)) if stage == "reload" else pool.submit(context.decode, 1)
        inside.wait()
        (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
        go.set()
    process.join(60)
    assert (process.exitcode, call.exception()) == (0, None)


def test_another_process_needs_a_model_of_its_own(model):
    for each in (model, model.context()):
        with refused(f"a {type(each).__name__} cannot be pickled", TypeError):
            pickle.dumps(each)


@pytest.mark.parametrize("is_sticky", [False, True])
def test_a_failed_gpu_refuses_later_requests(device, monkeypatch, is_sticky):
    def fail(*_):
        raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    model, _ = load(ONE_LAYER, "cuda")
    with monkeypatch.context() as patch:
        patch.setattr(model._backend, "forward", fail)
        if is_sticky:
            patch.setattr(device, "synchronize", fail)
        with refused("CUDA_ERROR_ILLEGAL_ADDRESS", RuntimeError):
            model.generate([1, 2])
        assert is_idle(model)
    with refused("has failed, and the program must be", RuntimeError) if is_sticky else nullcontext():
        assert len(model.generate([1, 2], max_tokens=1).tokens) == 1
