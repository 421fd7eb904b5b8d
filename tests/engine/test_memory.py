"""Models that do not fit, on hosts whose /proc and /sys are made up."""

from types import SimpleNamespace

import pytest

import nybble
from nybble.engine import memory
from nybble.engine.devices import Placement
from nybble.models import describe
from nybble.runtime import driver
from support.checkpoints import write_json, write_model
from support.errors import refused
from support.models import MOE, TINY, arrays_of, random_model

GIB = 1 << 30


def meminfo(total, anonymous=0, swap=0):
    """In KiB. The page cache has filled all that is left."""
    fields = {"MemTotal": total, "MemFree": 0, "Active(anon)": anonymous // 2, "Inactive(anon)": anonymous // 2}
    fields |= {"Active(file)": total - anonymous, "SwapTotal": 2 * swap, "SwapFree": swap}
    return {"proc/meminfo": "".join(f"{key}:{value:>16} kB\n" for key, value in fields.items())}


def version2(group, limit, anonymous=0, swap=None):
    files = {"max": limit, "stat": f"file {9 * GIB}\nactive_anon {anonymous}\ninactive_anon 0"}
    files |= {} if swap is None else {"swap.max": swap, "swap.current": 0}
    return {f"sys/fs/cgroup/{group}/memory.{name}": f"{value}\n" for name, value in files.items()}


def version1(limit, with_swap):
    """As Docker mounts it: the container's group is the root, while /proc has the host's name for it."""
    stat = f"hierarchical_memory_limit {limit}\nhierarchical_memsw_limit {with_swap}\ntotal_inactive_anon {GIB}\n"
    return {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
        "sys/fs/cgroup/memory/memory.stat": stat,
    }


@pytest.fixture
def host(tmp_path, monkeypatch):
    def make(files):
        for name, text in files.items():
            (path := tmp_path / "host" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    monkeypatch.setattr(memory, "_ROOT", tmp_path / "host")
    return make


NESTED = {"proc/self/cgroup": "0::/pod/container\n"}


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        ({}, 64 - 10 + 4),
        ({"proc/meminfo": ""}, float("inf")),
        ({"proc/self/cgroup": "0::/\n"} | version2("", 8 * GIB, GIB, swap=0), 7),
        (NESTED | version2("pod/container", "max") | version2("pod", 8 * GIB, 3 * GIB, swap=GIB), 6),
        (NESTED | version2("pod/container", 2 * GIB, swap="max") | version2("pod", 8 * GIB), 6),
        (NESTED | version2("pod/container", 999 * GIB) | version2("other", GIB), 58),
        (version1(8 * GIB, 9 * GIB), 8),
        (version1(8 * GIB, 2**63 - 4096), 11),
    ],
)
def test_what_the_host_can_give(host, files, gibibytes):
    host(meminfo(64 << 20, 10 << 20, 4 << 20) | files)
    assert memory.available() == gibibytes * GIB


def test_the_real_host_has_a_limit():
    assert 0 < memory.available() < 2**50


@pytest.mark.parametrize("config", [TINY["llama3"], MOE["qwen3_5_moe"]], ids=["tied", "experts"])
def test_a_model_is_refused_only_if_it_cannot_fit(host, tmp_path, config):
    oracle = random_model(config)
    arrays, needed = arrays_of(oracle), 4 * oracle.num_parameters()
    folder = write_model(tmp_path / "model", config, arrays)
    for load in (
        lambda: nybble.load(folder, device="cpu"),
        lambda: nybble.Model.from_arrays(config, arrays, device="cpu"),
    ):
        host({"proc/self/cgroup": "0::/\n"} | version2("", needed))
        assert load().device == "cpu"
        host(version2("", needed - 1))
        with refused("needs", MemoryError):
            load()
        host(version2("", 512 << 10))
        with refused(f"needs {needed / 2**20:.1f} MiB .* only 512.0 KiB is available", MemoryError):
            load()


def test_a_huge_model_is_refused_before_its_weights_are_looked_for(tmp_path):
    write_json(tmp_path / "config.json", TINY["llama"] | {"hidden_size": 1 << 20, "intermediate_size": 1 << 20})
    with refused("needs 24,.* GiB", MemoryError):
        nybble.load(tmp_path, device="cpu")


def test_rounded_copies_count(host):
    oracle = random_model(config := TINY["llama"])
    host({"proc/self/cgroup": "0::/\n"} | version2("", int(4.6 * oracle.num_parameters())))
    assert nybble.Model.from_arrays(config, arrays_of(oracle), device="cpu", quantize="int4").device == "cpu"
    with refused("needs", MemoryError):
        nybble.Model.from_arrays(config, arrays_of(oracle), device="cpu", quantize="int8")


def test_a_gpu_has_its_own_limits_and_not_the_hosts(host, monkeypatch):
    host(meminfo(1))
    monkeypatch.setattr(driver.Device, "get", lambda index: SimpleNamespace(index=index))
    Placement("cuda", None).check(describe(TINY["llama"]))
    with refused("head_dim is 10"):
        Placement("cuda", None).check(describe(TINY["llama"] | {"head_dim": 10}))
