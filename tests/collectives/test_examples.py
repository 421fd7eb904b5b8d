import re
import sys
from pathlib import Path

import pytest

from support.collectives.launch import finish

EXAMPLES = Path(__file__).parents[2] / "examples"


def torchrun(ranks, *command):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--local-addr", "127.0.0.1"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    return finish([*launcher, *rendezvous, *command], 300, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_layer_under_torchrun(ranks):
    output, errors = torchrun(ranks, EXAMPLES / "tensor_parallel_torch.py")
    found = dict(re.findall(rf"rank (\d) of {ranks}, difference from the whole layer: (\S+)", output))
    assert sorted(map(int, found)) == list(range(ranks)), errors
    (difference,) = set(found.values())
    assert float(difference) < 5e-3  # each rank's part is rounded to bfloat16


def test_the_layer_under_shard_map():
    command = [sys.executable, EXAMPLES / "tensor_parallel_jax.py"]
    output, errors = finish(command, 300, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    found = re.search(r"4 devices, difference from the whole layer: (\S+)", output)
    assert found, errors
    assert float(found[1]) < 1e-3


def test_the_benchmark_agrees_with_its_peer():
    output, errors = torchrun(2, EXAMPLES.parent / "benchmarks/collectives.py", "--cpu", "--tokens", 3, "--calls", 1)
    ops = ["all_reduce"] * 4 + ["all_reduce_norm", "sharded_rms_norm", "all_gather", "all_argmax"]
    assert [line.split()[0] for line in output.splitlines()[2:]] == ops, errors
