"""The host's peak memory while a large checkpoint loads on a GPU.

Run from the repository's root: python -m benchmarks.loading dense|experts [--gigabytes 20] [--ranks 1 2]

"dense" is bf16 at the widths of Qwen3-32B, and "experts" has FP8 experts at the widths of MiniMax-M2.
It writes random weights, with as many layers as make the size, and loads them in a new process.
"""

import argparse
import json
import re
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import nybble
from nybble.loading.values import stored_tensors
from nybble.models import describe

# fmt: off
CONFIGS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 5120, "intermediate_size": 25600,
              "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False},
    "experts": {"model_type": "minimax_m2", "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536,
                "num_attention_heads": 48, "num_local_experts": 256, "rotary_dim": 64, "tie_word_embeddings": False,
                "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
}
# fmt: on
ITEM_BYTES = {"BF16": 2, "F8_E4M3": 1, "F32": 4}


def header_of(config: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """That of a safetensors file, and the bytes that follow it."""
    names = {f"model.layers.{i}.block_sparse_moe.experts.0.w1.weight" for i in range(config["num_hidden_layers"])}
    header, end = {}, 0
    for tensor in stored_tensors(describe(config, names)):
        parts = {tensor.name: ("BF16", tensor.shape)}
        if ".experts." in tensor.name:
            blocks = tuple(size // 128 for size in tensor.shape)
            parts = {tensor.name: ("F8_E4M3", tensor.shape), f"{tensor.name}_scale_inv": ("F32", blocks)}
        for name, (dtype, shape) in parts.items():
            start, end = end, end + prod(shape) * ITEM_BYTES[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    return header, end


def of_size(config: dict[str, Any], size: float) -> dict[str, Any]:
    config = config | {"num_hidden_layers": 1}
    while header_of(config)[1] < size:
        config["num_hidden_layers"] += 1
    return config


def write(folder: Path, config: dict[str, Any]) -> None:
    layout = header_of(config)
    noise = np.random.default_rng(0).standard_normal(1 << 23, np.float32) / 50
    dtypes = {"BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn, "F32": np.float32}
    blocks = {name: noise.astype(dtype).view(np.uint8) for name, dtype in dtypes.items()}
    text = json.dumps(layout[0]).encode()
    text += b" " * (-len(text) % 8)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for entry in layout[0].values():
            (start, end), block = entry["data_offsets"], blocks[entry["dtype"]]
            for at in range(start, end, len(block)):
                file.write(block[: end - at])
    print(f"Wrote {layout[1] / 1e9:.1f} GB, in {config['num_hidden_layers']} layers", flush=True)


def load(folder: str, ranks: int) -> None:
    start = time.perf_counter()
    model = nybble.load(folder, device="cuda:" + ",".join("0" * ranks), tensor_parallel=ranks)
    seconds = time.perf_counter() - start
    model.context(8).prefill([1, 2, 3, 4])  # which raises unless the logits are finite
    print(f"Loaded in {seconds:.1f} s", flush=True)


def watch(process: subprocess.Popen[bytes]) -> None:
    """Prints the peak resident memory of it and of each child, which includes the pages of mapped files."""
    peaks: dict[str, int] = {}
    while process.poll() is None:
        for path in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):
                status = dict(re.findall(r"^(\w+):\s*(\d+)", path.read_text(), re.MULTILINE))
                if str(process.pid) in (status["Pid"], status["PPid"]):
                    sizes = (int(status.get(key, 0)) for key in ("VmHWM", "VmRSS"))  # sandboxes may lack the first
                    peaks[status["Pid"]] = max(peaks.get(status["Pid"], 0), *sizes)
        time.sleep(0.01)
    print("Peak memory of each rank:", ", ".join(f"{size * 1024 / 1e9:.2f} GB" for size in peaks.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("--gigabytes", type=float, default=20)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1], help="loads with so many, all on one GPU")
    parser.add_argument("--folder", help="where to write, by default the system's folder for temporary files")
    parser.add_argument("--load", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.load:
        load(options.load, *options.ranks)
        return
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        write(Path(folder), of_size(CONFIGS[options.model], options.gigabytes * 1e9))
        command = [sys.executable, "-m", "benchmarks.loading", options.model, "--load", folder]
        for ranks in options.ranks:
            process = subprocess.Popen([*command, f"--ranks={ranks}"])
            watch(process)
            if process.returncode:
                sys.exit(process.returncode)


if __name__ == "__main__":
    main()
