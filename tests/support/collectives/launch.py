"""Starts `python -m support.collectives`, once for all the tests that ask about its scenarios."""

import functools
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

# Streams share 8 hardware queues by default, and one rank's waiting kernel would hold up another's.
ENVIRONMENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def finish(command, seconds, **environment):
    """Its output and its errors. If the time runs out, the command ends with all that it has started."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([*map(str, command)], env=os.environ | ENVIRONMENT | environment, **options) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            errors = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if errors is None:
            output, errors = process.communicate()
            errors = f"stopped after {seconds} s\n{errors}"
    return output, errors


@functools.cache
def _reports(setup, ranks, names, library, seconds, tier):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "support.collectives", setup, ranks, ",".join(names), library]
    output, errors = finish(command, seconds, PYTHONPATH=path)
    return [json.loads(line) for line in output.splitlines() if line.startswith('["')], errors


def expect_to_pass(name, setup, ranks, names, *, library="", seconds):
    """`name` is one of the scenarios `names`, which share the processes."""
    reports, errors = _reports(setup, ranks, tuple(names), library, seconds, os.environ.get("NYBBLE_TIER"))
    own = [report for report in reports if report[0] == name]
    print("seconds:", [taken for _, _, taken in own])
    for _, failure, _ in own:
        if failure:
            pytest.fail(failure, pytrace=False)
    survivors = 1 if setup == "streams" else ranks - ("dead" in name)
    if len(own) != survivors:
        pytest.fail(f"{len(own)} of {survivors} processes got through it\n{errors[:6000]}", pytrace=False)
