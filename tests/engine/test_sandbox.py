"""A chat template cannot use more than its share of anything."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from nybble.text import sandbox
from support.errors import refused

LOOPS = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"
# Two lists that each hold 2^60 items, in a few bytes.
TWINS = (
    "{% set n = namespace(a=[], b=[]) %}"
    "{% for _ in range(60) %}{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}"
)


def run(source, **variables):
    return sandbox.run(source, variables, datetime(2001, 2, 3))


@pytest.fixture
def impatient(monkeypatch):
    sandbox.stop_workers()
    monkeypatch.setattr(sandbox, "_SECONDS", 0.2)
    yield
    sandbox.stop_workers()


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("source", [LOOPS, "{{ 9 ** (9 ** 9) }}", TWINS + "{{ n.a == n.b }}"])
def test_time_is_limited_in_python_while_compiling_and_in_c(source):
    with refused("limit of 0.2 seconds"):
        run(source)
    assert run("{{ strftime_now('%Y') }}") == "2001"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ ('a' * 10 ** 9) | length }}", "limit of 512 MiB"),
        ("{% for _ in range(100000) %}{{ 'a' * 100 }}{% endfor %}", "characters of output"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        pytest.param("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "recursion", id="nesting"),
        ("{{ raise_exception('\\x1b[2J' + 'a' * 10000) }}", r"prompt: \[2Ja"),
    ],
)
def test_the_other_limits(source, message):
    with refused(message):
        run(source)


@pytest.mark.usefixtures("impatient")
def test_a_chat_that_does_not_fit_the_memory(monkeypatch):
    monkeypatch.setattr(sandbox, "_MEMORY", 64 << 20)
    with refused("limit of 64 MiB"):
        run("", text="a" * (64 << 20))


def test_a_long_chat_is_within_the_limits():
    assert run("{{ text }}{{ text }}", text="é" * 2_000_000) == "é" * 4_000_000


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda i: run("{{ i }}", i=i), range(200))) == list(map(str, range(200)))


def test_an_interrupted_call_leaves_no_answer_for_the_next(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        run(LOOPS)
    assert run("next") == "next"


def test_a_worker_that_was_killed_is_replaced():
    run("")
    process = sandbox._idle.queue[-1]._process
    process.kill()
    process.wait()
    assert run("again") == "again"


def test_a_forked_process_has_workers_of_its_own():
    program = """
import datetime, os
from nybble.text import sandbox
ask = lambda i: sandbox.run("{{ i }}", {"i": i}, datetime.datetime.now())
ask(0)
child = os.fork()
assert all(ask(child + i) == str(child + i) for i in range(300))
assert not child or os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)
