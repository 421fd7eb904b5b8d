"""`nybble quantize` where a GPU calibrates."""

from unittest.mock import Mock

import numpy as np
import pytest

import nybble
from cli.test_quantize_calibration import CONFIG, divergences, formats, uneven_arrays
from cli.test_quantize_experts import CONFIGS as MIXTURES
from cli.test_quantize_results import oracle_for
from nybble.quantization import calibration, conversion, job, samples
from nybble.quantization.gpu_layerwise import GpuLayerwise
from nybble.runtime import driver
from support.accuracy import Case
from support.command_line import run_command
from support.models import random_tokens
from support.quantizing import bf16_arrays, contents, exit_status, quantized, write_source

TEXT = "".join(chr(33 + i * i % 251 % 90) for i in range(400))
OWN_TEXT = ["--device", "cuda", "--calibration", "self", "--tokens", 24]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("on-a-gpu") / "source", CONFIG, uneven_arrays(CONFIG))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return ["--calibration", tmp_path / "text"]


def check_level_with_the_cpu(source, folder, format, flags):
    gpu, cpu = (quantized(source, folder / name, format, *flags, "--device", name) for name in ("cuda", "cpu"))
    on_gpu, on_cpu, plain = divergences(source, gpu, cpu, quantized(source, folder / "plain", format))
    assert on_gpu < min(1.15 * on_cpu, plain)
    return formats(gpu), formats(cpu)


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_it_gains_as_much_as_the_cpu(device, source, text, tmp_path, capsys, format):
    on_gpu, on_cpu = check_level_with_the_cpu(source, tmp_path, format, text)
    assert on_gpu == on_cpu
    err = capsys.readouterr().err
    assert f"Calibrating on {device.name}" in err
    assert "s on cuda:0" in err


@pytest.mark.parametrize("device", ["emulated-70"], indirect=True)
def test_without_bfloat16(device, source, text, tmp_path):
    check_level_with_the_cpu(source, tmp_path, "int4", [*text, "--tokens", 200])


def test_experts(device, text, tmp_path):
    config = MIXTURES["qwen3_moe"]
    check_level_with_the_cpu(write_source(tmp_path / "source", config, uneven_arrays(config)), tmp_path, "int4", text)


def test_a_budget_goes_where_the_cpu_puts_it(device, text, tmp_path):
    config = CONFIG | {"tie_word_embeddings": True}
    arrays = bf16_arrays(config)
    for name in arrays:  # all branches but one add next to nothing
        if name.endswith(("o_proj.weight", "0.mlp.down_proj.weight")):
            arrays[name] *= 0.01
    source = write_source(tmp_path / "source", config, arrays)
    on_gpu, on_cpu = check_level_with_the_cpu(source, tmp_path, "int4", [*text, "--tokens", 96, "--bits", 5.7])
    for name in ("embed_tokens", *(f"layers.1.mlp.{part}_proj" for part in ("gate", "up", "down"))):
        assert on_gpu[f"model.{name}.weight"] == on_cpu[f"model.{name}.weight"] == "int8"
    assert on_gpu["model.layers.0.mlp.up_proj.weight"] == "int4"


@pytest.mark.parametrize(("format", "flags"), [("nvfp4", []), ("int4", []), ("nvfp4", ["--bits", 6.5])])
def test_the_result_runs_in_the_megakernel(device, text, tmp_path, format, flags):
    source = write_source(tmp_path / "source", config := CONFIG | {"tie_word_embeddings": True})
    folder = quantized(source, tmp_path / "out", format, *text, *flags, "--device", "cpu")
    assert set(formats(folder).values()) == {format, *(["int8"] if flags else [])}
    case, model = (
        Case.of(config, oracle_for(folder, config), random_tokens(config, 8)),
        nybble.load(folder, device="cuda"),
    )
    assert model.blocks
    case.check(np.stack([*map(model.context(8).step, case.tokens)]))


def test_a_resumed_run_gives_the_same_bytes_and_the_cpu_does_not_take_it_up(device, source, tmp_path, monkeypatch):
    expected, calls, real = (
        contents(quantized(source, tmp_path / "whole", "nvfp4", *OWN_TEXT)),
        [],
        calibration.round_in_place,
    )

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(calibration, "round_in_place", counted)
    assert exit_status(source, tmp_path / "out", "nvfp4", *OWN_TEXT) == 130
    quantized(source, tmp_path / "out", "nvfp4", *OWN_TEXT, "--device", "cpu")
    assert len(calls) == 6 + 9
    monkeypatch.setattr(samples, "written", None)
    assert contents(quantized(source, tmp_path / "out", "nvfp4", *OWN_TEXT, "--overwrite")) == expected
    assert len(calls) == 6 + 9 + 5


@pytest.mark.parametrize(
    "flags", [OWN_TEXT, ["--device", "cuda", "--calibration", __file__, "--tokens", 50]], ids=["writing", "rounding"]
)
def test_overflow_is_an_error(device, tmp_path, capsys, flags):
    arrays = bf16_arrays(CONFIG)
    arrays["model.layers.1.mlp.up_proj.weight"][3] = 5e37
    assert exit_status(write_source(tmp_path / "source", CONFIG, arrays), tmp_path / "out", "int4", *flags) == 1
    assert "overflow" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_gpu_without_room_leaves_it_to_the_cpu_unless_it_was_named(device, source, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(driver, "device_count", lambda: 1)
    monkeypatch.setattr(GpuLayerwise, "free_bytes", lambda _: 1000)
    assert exit_status(source, tmp_path / "named", "int4", *OWN_TEXT) == 1
    assert "KiB is available; try --device cpu" in capsys.readouterr().err
    auto, cpu = (quantized(source, tmp_path / name, "int4", *OWN_TEXT, "--device", name) for name in ("auto", "cpu"))
    assert f"{device.name} cannot calibrate this model" in capsys.readouterr().err
    assert contents(auto) == contents(cpu)


def test_an_interrupted_run_is_not_given_up_when_memory_gets_short(device, source, tmp_path, capsys, monkeypatch):
    def by_default():
        return run_command(capsys, "quantize", source, "--format", "int4", "-o", tmp_path / "out")

    monkeypatch.setattr(driver, "device_count", lambda: 1)
    monkeypatch.setattr(samples, "usual_tokens", lambda _: 24)
    monkeypatch.setattr(job, "_MOST_PARAMETERS", 1000)
    with monkeypatch.context() as patch:
        patch.setattr(calibration, "round_in_place", Mock(side_effect=KeyboardInterrupt))
        assert by_default()[0] == 130
    with monkeypatch.context() as patch:
        patch.setattr(GpuLayerwise, "free_bytes", lambda _: 1000)
        status, _, err = by_default()
        assert (status, "is available; try --device cpu" in err) == (1, True)
    monkeypatch.setattr(GpuLayerwise, "resident_layers", lambda *_: ())
    assert "calibrated on 24 tokens" in by_default()[2]
    monkeypatch.setattr(conversion, "_on", lambda gpu, matrix: matrix)  # the emulator has no streams of callers
    assert (
        "Rounding without calibration"
        in run_command(capsys, "quantize", source, "--format", "int4", "-o", tmp_path / "other")[2]
    )
