"""`nybble info MODEL`, against transformers' count of parameters and its cache, and the sizes of the files."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

import nybble
from nybble.checkpoint.quantized import QuantizedTensors
from nybble.engine import memory
from nybble.engine.summary import summarize
from nybble.runtime import driver
from support.checkpoints import write_json, write_model
from support.command_line import run_command
from support.gguf_models import randomize, write_gguf
from support.models import MOE, TINY, arrays_of, random_model
from support.quantizing import CONFIGS, bf16_arrays, quantized, write_source
from support.shapes import DEEPSEEK_V4_FLASH

CONFIG = CONFIGS["llama"] | {"tie_word_embeddings": False}
COMMIT = "c" * 40


@pytest.fixture
def info(capsys, monkeypatch):
    """The exit status, the report's rows and stderr, on a machine without a GPU."""
    monkeypatch.setattr(driver, "device_count", lambda: 0)

    def info(source):
        status, out, err = run_command(capsys, "info", source)
        return status, {line[:14].strip(): line[14:] for line in out.splitlines()}, err

    return info


@pytest.mark.parametrize(
    ("config", "described"),
    [
        (TINY["llama3"] | {"vocab_size": 4001}, "llama, 3 layers of width 96"),
        (
            MOE["qwen3_5_moe"],
            "qwen3_5_moe_text, 3 layers of width 80, 2 of them DeltaNet, 5 of 19 experts for each token",
        ),
    ],
)
def test_a_folder(info, tmp_path, config, described):
    oracle = random_model(config)
    count, layers = oracle.num_parameters(), oracle(torch.tensor([[1]]), use_cache=True).past_key_values.layers
    cached = sum(layer.keys.numel() + layer.values.numel() for layer in layers if hasattr(layer, "keys"))
    status, rows, err = info(write_source(tmp_path, config, shards=2))
    assert (status, err) == (0, "")
    assert rows == {
        "Architecture": described,
        "Parameters": f"{count:,}",
        "Formats": "bfloat16 (100.0%)",
        "Context": "65,536 tokens",
        "On a CPU": f"{4 * count / 2**20:.1f} MiB of weights, and {4 * cached / 1024:.1f} KiB of cache for each token",
        "On a GPU": f"{2 * count / 2**20:.1f} MiB of weights, and {2 * cached / 1024:.1f} KiB of cache for each token",
        "Decodes": "in the megakernel",
        "Here, cpu": "the weights fit",
    }


def test_a_model_that_the_megakernel_declines(info, tmp_path):
    status, rows, _ = info(write_source(tmp_path / "model", CONFIG | {"head_dim": 24}))
    reason = "head_dim is 24, but the megakernel needs a multiple of 16 up to 256"
    assert (status, rows["Decodes"]) == (0, f"from CUDA graphs, since {reason}")


@pytest.mark.parametrize("format", ["nvfp4", "int8"])
def test_a_quantized_folder_is_only_sampled(tmp_path, monkeypatch, format):
    folder = quantized(write_source(tmp_path / "source", CONFIG), tmp_path / "result", format, "--keep", "head")
    body = sum(array.numel() for name, array in bf16_arrays(CONFIG).items() if "_proj" in name)
    whole = sum(value.nbytes for value in nybble.open_checkpoint(folder).values())
    read, get = [], QuantizedTensors.__getitem__
    monkeypatch.setattr(QuantizedTensors, "__getitem__", lambda self, name: read.append(name) or get(self, name))
    summary = summarize(str(folder))
    assert summary.formats == {format: body, "bfloat16": random_model(CONFIG).num_parameters() - body}
    assert summary.gpu_bytes == whole
    assert sum("_proj" in name for name in read) == 2  # of 21: one for each number of columns


def test_gguf(tmp_path):
    config = MOE["granitemoe"] | {"hidden_size": 256, "intermediate_size": 32}
    arrays, kinds = arrays_of(random_model(config)), {"embed_tokens": "Q6_K", "q_proj": "Q4_K", "experts": "Q8_0"}
    types = randomize(config, arrays, lambda name, _: next((kinds[part] for part in kinds if part in name), None))
    path = write_gguf(tmp_path / "model.gguf", config, arrays, types)
    counts = {kinds[part]: sum(arrays[name].numel() for name in arrays if part in name) for part in kinds}
    floats = sum(array.numel() for array in arrays.values()) - sum(counts.values())
    weights = [value for value in nybble.open_checkpoint(path).values() if isinstance(value, nybble.Weight)]
    summary = summarize(str(path))
    assert (summary.kind, summary.formats) == ("granitemoe", counts | {"float32": floats})
    assert summary.gpu_bytes == sum(weight.nbytes for weight in weights) + 2 * floats


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "falcon"}, "'falcon', but nybble supports only"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"num_hidden_layers": 4}, "is missing"),
        ({"intermediate_size": 64}, "has shape"),
    ],
)
def test_a_refused_model_gets_the_reason(info, tmp_path, change, reason):
    status, rows, err = info(write_model(tmp_path, CONFIG | change, bf16_arrays(CONFIG)))
    assert (status, rows, err.count("\n")) == (1, {}, 1)
    assert reason in err


def test_each_device_gets_a_verdict(info, tmp_path, monkeypatch):
    folder = write_source(tmp_path / "model", CONFIG)
    monkeypatch.setattr(memory, "available", lambda: 1 << 20)
    status, rows, err = info(folder)
    assert (status, "only 1.0 MiB is available" in rows["Here, cpu"]) == (1, True)
    assert err.endswith("will not run on this machine\n")

    def gpu(index):
        return SimpleNamespace(name="A card", shared_memory=99 << 10, memory=lambda: ([1024, 1 << 30][index], 1 << 30))

    monkeypatch.setattr(driver, "device_count", lambda: 2)
    monkeypatch.setattr(driver.Device, "get", gpu)
    status, rows, _ = info(folder)
    assert rows["Here, cuda:0"].endswith("but A card has 1.0 KiB free")
    assert (status, rows["Here, cuda:1"]) == (0, "the weights fit")
    status, rows, _ = info(write_source(tmp_path / "odd", CONFIG | {"head_dim": 10}))
    assert rows["On a GPU"] == rows["Here, cuda:1"]
    assert (status, rows["On a GPU"].startswith("will not run: head_dim is 10")) == (1, True)


class Mirror(SimpleHTTPRequestHandler):
    def translate_path(self, path):
        return super().translate_path(path.rpartition("/")[2])

    def end_headers(self):
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(self.path.rpartition("/")[2].encode()).hexdigest())
        super().end_headers()

    def log_message(self, *_):
        self.server.downloads += [self.path.rpartition("/")[2]] if self.command == "GET" else []


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The files that have been fetched from a mirror of the hub, which serves the folder "repo"."""
    with HTTPServer(("127.0.0.1", 0), partial(Mirror, directory=tmp_path / "repo")) as server:
        server.downloads, address = [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.downloads
        server.shutdown()


@pytest.mark.parametrize("shards", [None, 2])
def test_a_hub_model_is_not_downloaded(info, downloads, tmp_path, shards):
    write_source(tmp_path / "repo", CONFIG | {"torch_dtype": "bfloat16"}, shards=shards)
    status, before, _ = info("owner/name")
    assert (status, "config.json" in downloads) == (0, True)
    assert [name for name in downloads if name.endswith(".safetensors")] == []
    nybble.load("owner/name", device="cpu")
    after = info("owner/name")[1]
    assert before == after | {
        "Formats": "bfloat16 (100.0%), by config.json alone",
        "On a GPU": f"about {after['On a GPU']}",
    }


def test_a_quantized_hub_model_is_estimated(downloads, tmp_path):
    folder = quantized(write_source(tmp_path / "source", CONFIG), tmp_path / "repo", "int4", "--keep", "head")
    summary = summarize("owner/name")
    assert "4-bit compressed-tensors" in summary.formats
    assert summary.gpu_bytes == pytest.approx(sum(path.stat().st_size for path in folder.glob("*.safetensors")), 0.03)


def test_the_estimate_knows_experts_narrower_than_the_other_weights(downloads, tmp_path):
    """DeepSeek-V4's settings say FP8, but nearly all of its parameters are experts in FP4."""
    (tmp_path / "repo").mkdir()
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write_json(
        tmp_path / "repo/config.json", DEEPSEEK_V4_FLASH | {"expert_dtype": "fp4", "quantization_config": settings}
    )
    summary = summarize("owner/name")
    assert 4 < 8 * summary.gpu_bytes / summary.formats.total() < 4.5


def test_a_hub_gguf_is_not_downloaded(info, downloads, tmp_path):
    (tmp_path / "repo").mkdir()
    write_gguf(tmp_path / "repo/model-F32.gguf", CONFIG, arrays_of(random_model(CONFIG)))
    for source in ("owner/name/model-F32.gguf", "owner/name:F32"):
        status, _, err = info(source)
        assert (status, downloads, "has not been downloaded" in err) == (1, [], True)
    nybble.load("owner/name/model-F32.gguf", device="cpu")
    assert info("owner/name:F32")[1]["Formats"] == "float32 (100.0%)"


def test_a_hub_model_that_is_too_large(info, downloads, tmp_path):
    (tmp_path / "repo").mkdir()
    write_json(tmp_path / "repo/config.json", CONFIG | {"hidden_size": 1 << 20, "intermediate_size": 1 << 20})
    status, rows, _ = info("owner/name")
    assert (status, rows["Here, cpu"].startswith("will not run: the model needs 36,")) == (1, True)
