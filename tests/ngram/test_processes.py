"""Forks, signals and exits while threads are at work. Each script has a process to itself."""

import subprocess
import sys

import pytest

from support.ngram import store

PRELUDE = """
import gc, os, signal, sys, threading, time
import numpy as np, nybble

raw, ids = np.fromfile(sys.argv[1], np.uint8)[:, None], np.arange(50_000) % 500
open_table = lambda **options: nybble.NgramTable(sys.argv[1], format="fp8", width=1, rows=500, **options)
serve = lambda table, tokens: table.serve(multipliers=[1, 0], sizes=[500], eos=0, max_tokens=tokens, device="cpu")

def repeat(work):
    def loop():
        while True:
            work()
    threading.Thread(target=loop, daemon=True).start()

def slow_server():
    server = serve(open_table(cache_rows=0), 2**23)
    server.request.offsets[1] = 2**23
    server.submit()
    return server
"""

SCRIPTS = {
    "exit with an idle server": "server = serve(open_table(), 1)",
    "exit with a request": "server = slow_server()",
    "exit stops the thread": """
import atexit
atexit.register(lambda: server.flags[1] or os._exit(3))
server = slow_server()
""",
    "exit while daemon threads gather": """
table = open_table()
for _ in range(3):
    repeat(lambda: table.gather(ids))
time.sleep(0.05)
""",
    "exit while daemon threads are in an op": """
w = nybble.quantize(np.ones((256, 1024), np.float32), "int8")
for _ in range(3):
    repeat(lambda: nybble.dequantize(w))
time.sleep(0.05)
""",
    "ctrl-c while waiting": """
signal.signal(signal.SIGALRM, signal.default_int_handler)
server = slow_server()
try:
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    server.wait()
except KeyboardInterrupt:
    assert server.stats().requests == 0
else:
    assert False
""",
    "fork while the cache is locked": """
table = open_table()
repeat(lambda: table.gather(ids))
for _ in range(20):
    time.sleep(0.002)
    if not os.fork():
        signal.alarm(20)
        os._exit(int((table.gather(ids) != raw[ids]).any()))
    assert os.wait()[1] == 0
""",
    "fork with a server": """
def check(server):
    server.request.tokens[0], server.request.offsets[1] = 9, 1
    server.submit(), server.wait()
    assert server.rows[0, 0] == raw[9]

table = open_table()
server, dropped, left = (serve(table, 1) for _ in range(3))
if not os.fork():
    signal.alarm(20)
    for call in (server.submit, server.wait, server.prefetch, server.stats):
        try:
            call()
            os._exit(3)
        except RuntimeError as error:
            assert "parent process" in str(error)
    server.close()
    del dropped
    check(serve(table, 1))
    sys.exit()
assert os.wait()[1] == 0
check(server)
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_ends_cleanly(tmp_path, name):
    (path,) = store(tmp_path, rows=500, width=1).paths
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + SCRIPTS[name], path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
