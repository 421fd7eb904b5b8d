"""`tune` and `device_info`. Without a GPU, a device with a scripted clock stands in for one."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import nybble
from nybble import _core
from nybble.dispatch import choices
from nybble.dispatch.declared import OPS
from nybble.ops import timing
from nybble.ops.linear import arguments
from nybble.runtime import driver
from support.errors import refused
from support.frameworks import GPU, error, in_each, normal, product
from support.weights import FORMATS, random_weight

N, K = 48, 256
TILES = 3
pytestmark = pytest.mark.filterwarnings("error:ignoring the tuning file")


class ScriptedDevice:
    """A matmul takes a second, unless `seconds` has its choice. `launches` has the rows and choice of each."""

    index, name, tier, stream, stream_handle, lock = 0, "a scripted GPU", "sm_90a", None, 0, nullcontext()
    kernels = SimpleNamespace(linear_tiles=TILES, has_bf16=True, read=lambda *_: None)

    def __init__(self):
        self.seconds, self.launches, self.clock = {(2, 4): 0.5, (3, 1): 0.7}, [], 0

    def run(self, views, integers, *_):
        self.launches.append((views[0].shape[0], tuple(integers[4:6])))
        self.clock += self.seconds.get(tuple(integers[4:6]), 1)

    def record(self):
        now = self.clock
        return SimpleNamespace(time=now, seconds_since=lambda start: now - start.time)

    def allocate(self, nbytes, purpose):
        return SimpleNamespace(address=1 << 20)

    def current(self):
        return nullcontext()

    def upload(self, *_):
        pass

    _call = upload


@pytest.fixture(autouse=True)
def _untuned(monkeypatch):
    monkeypatch.setattr(choices, "TUNED", {})


@pytest.fixture
def scripted(monkeypatch):
    device = ScriptedDevice()
    monkeypatch.setattr(driver.Device, "get", lambda index: device)
    monkeypatch.setattr(timing, "OPS", {"linear": SimpleNamespace(plan=OPS["linear"].plan, run=device.run)})
    return device


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


def on_scripted(name="nvfp4", n=N):
    w = random_weight(name, n, K)[0]
    return w._assemble(w._meta, [_core.View.from_address(1 << 30, a.shape, a.dtype.name, 0) for a in w._arrays])


def choice_for(rows, w, swiglu=0):
    return tuple(choices.tuned("linear", (rows, K), (0, swiglu, 0, 0, 0, 0, *w._integers))[4:6])


@pytest.mark.parametrize(
    "options", [{"activation": "swiglu", "order": "interleaved_8"}, {"input_format": "fp16"}], ids=str
)
def test_a_choice_serves_the_order_and_input_format_that_it_was_measured_for(scripted, options):
    w = on_scripted()
    nybble.tune(w, tokens=16, **options)
    activation, input_format, order = (
        options.get("activation"),
        options.get("input_format"),
        options.get("order", "gate_up"),
    )
    assert choices.tuned("linear", (16, K), arguments(None, w, None, activation, input_format, 0, order)[1])[4:6] == (
        2,
        4,
    )
    assert choice_for(16, w) == choice_for(16, w, swiglu=1) == (0, 0)


def test_an_array_is_not_tuned(scripted):
    with refused("the weights must all be on one GPU"):
        nybble.tune(normal(N, K, dtype=np.float32))


def test_the_fastest_choice_serves_like_products_only(scripted):
    w = on_scripted()
    nybble.tune(w, tokens=12)
    assert {choice for _, choice in scripted.launches} >= {(1, 1), (TILES, 8)}
    assert [choice_for(rows, w) for rows in (8, 9, 16, 17)] == [(0, 0), (2, 4), (2, 4), (0, 0)]
    others = choice_for(16, on_scripted("int4")), choice_for(16, on_scripted(n=8)), choice_for(16, w, swiglu=1)
    assert set(others) == {(0, 0)}


def test_a_gain_within_the_noise_keeps_the_heuristic(scripted):
    scripted.seconds = {(1, 1): 0.99}
    nybble.tune(on_scripted(), tokens=1)
    assert list(choices.TUNED.values()) == [(0, 0)]


def test_like_products_are_measured_once(scripted):
    nybble.tune(on_scripted(), tokens=4)
    once = len(scripted.launches)
    nybble.tune(on_scripted(), on_scripted(), tokens=[3, 4])
    assert len(scripted.launches) == once


def test_a_file_saves_measuring_again(scripted, tmp_path):
    w, path = on_scripted(), tmp_path / "new" / "tuning.json"
    nybble.tune(w, tokens=1, path=path)
    assert json.loads(path.read_text())["format"] == "nybble tuning 1"
    choices.TUNED.clear()
    scripted.seconds, scripted.launches = {(1, 2): 0.1}, []

    nybble.tune(w, tokens=[1, 2], path=str(path))
    assert {rows for rows, _ in scripted.launches} == {2}
    choices.TUNED.clear()
    nybble.tune(path=path)
    assert [choice_for(rows, w) for rows in (1, 2)] == [(2, 4), (1, 2)]
    assert list(path.parent.iterdir()) == [path]


def test_a_file_in_the_home_folder(scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    nybble.tune(on_scripted(), tokens=1, path="~/tuning.json")
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "home", tmp_path / "home/tuning.json"]


def test_a_shared_file_keeps_its_links_and_its_mode(scripted, path):
    nybble.tune(on_scripted(), tokens=1, path=path)
    path.chmod(0o660)
    (link := path.with_name("link.json")).symlink_to(path)
    nybble.tune(on_scripted(), tokens=2, path=link)
    (rows,) = json.loads(path.read_text())["sections"].values()
    assert (link.is_symlink(), path.stat().st_mode & 0o777, [row[0] for row in rows]) == (True, 0o660, [1, 2])


def test_choices_of_other_gpus_and_releases_are_kept_but_not_used(scripted, path):
    w = on_scripted()
    older = {f"{scripted.name}, sm_90a, kernels 0123456789abcdef": [[1, 0, 0, *w._integers, 99, 1]]}
    path.write_text(json.dumps({"format": "nybble tuning 1", "sections": older}))
    with pytest.warns(UserWarning, match="no choices for a scripted GPU"):
        nybble.tune(w, tokens=1, path=path)
    assert choice_for(1, w) == (2, 4)
    assert older.items() < json.loads(path.read_text())["sections"].items()

    choices.TUNED.clear()
    scripted.name = "another GPU"
    with pytest.warns(UserWarning, match="no choices for another GPU") as caught:
        nybble.tune(path=path)
    assert caught[0].filename == __file__
    assert choice_for(1, w) == (0, 0)


def with_rows(rows):
    return lambda content: json.dumps(content | {"sections": dict.fromkeys(content["sections"], rows)}).encode()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "cannot be read as JSON"),
        (lambda content: json.dumps(content).encode()[:-9], "cannot be read as JSON"),
        (lambda content: bytes(range(255, 0, -1)), "cannot be read as JSON"),
        (lambda content: b"[" * 100_000, "cannot be read as JSON"),
        (lambda content: b'{"model_type": "llama"}', "its format is not"),
        (lambda content: b"[1]", "its format is not"),
        (lambda content: json.dumps(content | {"format": "nybble tuning 2"}).encode(), "its format is not"),
        (lambda content: json.dumps(content | {"sections": []}).encode(), "sections are damaged"),
        (with_rows(7), "sections are damaged"),
        (with_rows([[1, 0, "2", 1]]), "row .* is damaged"),
        (with_rows([[1, 0, 1, 1], [1, 0, TILES + 1, 1]]), "row .* is damaged"),
        (with_rows([[1, 0, 1, -1]]), "row .* is damaged"),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_and_left_alone(scripted, path, damage, message):
    w = on_scripted()
    nybble.tune(w, tokens=1, path=path)
    path.write_bytes(damaged := damage(json.loads(path.read_text())))
    choices.TUNED.clear()
    scripted.seconds = {(1, 2): 0.1}
    with pytest.warns(UserWarning, match=f"ignoring the tuning file .*{message}"):
        nybble.tune(w, tokens=1, path=path)
    assert list(choices.TUNED.values()) == [(1, 2)]
    assert path.read_bytes() == damaged


def test_a_missing_file_or_a_folder_is_ignored(scripted, path):
    with pytest.warns(UserWarning, match="does not exist"):
        nybble.tune(path=path)
    assert not path.exists()
    with pytest.warns(UserWarning, match="cannot be read"):
        nybble.tune(path=path.parent)


def test_bad_arguments(scripted):
    with refused("must all be on one GPU"):
        nybble.tune(random_weight("nvfp4", N, K)[0])
    with refused("w is a ndarray", TypeError):
        nybble.tune(np.ones((N, K)))
    with refused("tokens is 0"):
        nybble.tune(on_scripted(), tokens=[1, 0])
    with refused("tokens is 1.5", TypeError):
        nybble.tune(on_scripted(), tokens=1.5)
    with refused("activation is 'relu'"):
        nybble.tune(on_scripted(), activation="relu")
    with refused("swiglu needs"):
        nybble.tune(on_scripted(n=7), activation="swiglu")
    with refused("device is -1"):
        nybble.device_info(-1)


@in_each(GPU)
def test_tuning_on_a_gpu(framework, path):
    x, (w, values) = normal(3, 2048), random_weight("int4", 64, 2048)
    w = framework.weight(w)
    nybble.tune(w, tokens=3, path=path)
    measured = dict(choices.TUNED)
    choices.TUNED.clear()
    nybble.tune(path=path)
    assert len(measured) == 1
    assert measured == choices.TUNED

    # The order of the sums shows which kernel ran.
    results = []
    for choice in [*measured.values(), (1, 1), (1, 4)]:
        choices.TUNED.update(dict.fromkeys(measured, choice))
        results.append(framework.get(framework.linear(framework.put(x), w, out_dtype="float32")))
        assert error(results[-1], product(x, values)) < 5e-3
    if nybble.device_info().tier == "sm_90a":  # the others do not split
        assert results[1].tobytes() != results[2].tobytes()


@in_each(["torch-gpu"])
def test_device_info_agrees_with_torch(framework):
    info, expected = nybble.device_info(), torch.cuda.get_device_properties(0)
    assert (info.name, info.capability) == (expected.name, (expected.major, expected.minor))
    assert info.multiprocessors == expected.multi_processor_count
    assert info.shared_memory == expected.shared_memory_per_block_optin
    assert nybble.device_info("cuda:0") == info
    assert info.tier in driver.built_tiers()
    assert set(info.formats) == {name.split("-")[0] for name in FORMATS}
    with pytest.raises(RuntimeError, match="the GPUs here are numbered"):
        nybble.device_info(torch.cuda.device_count())


def test_a_pair_is_one_product(scripted):
    pair = on_scripted(), on_scripted()
    nybble.tune(pair, tokens=1, activation="swiglu")
    assert list(choices.TUNED) == [choices.problem(1, arguments(None, pair, None, "swiglu", None, 0)[1])]


def test_device_info_names_a_bad_device():
    with refused("device is 'cpu', but must be an index, 'cuda' or 'cuda:N'"):
        nybble.device_info("cpu")
