"""When a model's memory is freed, and what Ctrl-C leaves of the pools that its contexts share."""

import gc
import signal
import sys
import weakref
from itertools import count

import numpy as np
import pytest

import nybble
from nybble.layers import Linear, find
from nybble.runtime.arena import Region
from support.engine import CONFIGS, HYBRID, case, prefilled
from support.models import arrays_of, oracle_logits, random_model, random_tokens, relative_error


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def ctrl_c():
    """``ctrl_c(n, call, files)`` presses it at the n-th call or return in those files, and says if there was one."""

    def press(n, call, files):
        events = count()

        def profile(frame, event, _):
            if event != "c_call" and frame.f_code.co_filename.endswith(files) and next(events) == n:
                signal.raise_signal(signal.SIGINT)

        try:
            sys.setprofile(profile)
            result = call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        del result
        return False

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    yield press
    signal.signal(signal.SIGINT, inherited)


def check_weights_go_with_the_model(make):
    model = make()
    model.generate([1, 2, 3, 4, 5], max_tokens=2)
    linears = [weakref.ref(linear) for linear in find(Linear, model._architecture)]
    del model
    assert linears
    assert not any(linear() for linear in linears)


def test_the_cpu_frees_a_model_at_once(no_collector):
    arrays = arrays_of(random_model(CONFIGS[HYBRID]))
    check_weights_go_with_the_model(lambda: nybble.Model.from_arrays(CONFIGS[HYBRID], arrays, device="cpu"))


def test_a_gpu_frees_a_model_at_once(device, no_collector):
    check_weights_go_with_the_model(case(HYBRID).model)


def test_a_stream_in_a_cycle_ends_its_kernel_before_its_memory_is_freed(device):
    model = case("llama").model()
    cycle, engine = [model.stream([1, 2], max_tokens=59000), model], weakref.ref(model._engine)
    cycle.append(cycle)
    request, thread = cycle[0]._request, model._engine._thread
    request.wait(3)
    del cycle, model
    gc.collect()
    thread.join()
    assert (request.finish_reason, engine()) == ("cancelled", None)


def cpu_model():
    oracle, tokens = random_model(CONFIGS[HYBRID]), random_tokens(CONFIGS[HYBRID], 4)
    model = nybble.Model.from_arrays(CONFIGS[HYBRID], arrays_of(oracle), device="cpu")
    return model, tokens, oracle_logits(oracle, tokens)


def test_ctrl_c_while_a_pool_grows_spares_the_other_contexts(ctrl_c):
    model, tokens, expected = cpu_model()
    for n in count():
        kept = [prefilled(model, tokens[:3])[0] for _ in range(2)]  # which fill both pools
        pressed = ctrl_c(n, kept[0].copy, "pools.py")
        assert relative_error(kept[1].step(tokens[3]), expected[3]) < 1e-3
        del kept
        assert model._backend.pages.used == model._backend.states.used == 0
        if not pressed:
            break
    assert n > 10


def test_ctrl_c_in_a_reset_leaves_all_tokens_or_none(ctrl_c):
    model, tokens, expected = cpu_model()
    for n in count():
        context, _ = prefilled(model, tokens[:3])
        pressed = ctrl_c(n, context.reset, ("pools.py", "sequence.py"))
        assert relative_error(context.prefill(tokens[len(context) :]), expected[3]) < 1e-3
        if not pressed:
            break
    assert n > 2


def test_ctrl_c_leaves_a_region_as_large_as_its_mappings(device, ctrl_c):
    """The driver refuses to map an address twice, so a region that lost count could never grow again."""

    def resize():
        region.grow(1, "a test")
        region.shrink(0)

    for n in count():
        region = Region(device)
        pressed = ctrl_c(n, resize, ("arena.py", "driver.py"))
        assert region.nbytes == sum(extent.nbytes for extent in region._extents)
        region.grow(4, "a test")
        device.upload(region.address, np.int32([n]))
        device.download(word := np.empty(1, np.int32), region.address)
        assert word == n
        if not pressed:
            break
    assert n > 4
