"""How long `nybble quantize` takes on a GPU, and how much of its memory, on random weights of a real model's shapes.

Run from the repository's root: python -m benchmarks.calibration_time 0.8B|9B [--text FILE]

A model that writes its own text keeps as many layers on the GPU as there is room for. With a text, which needs a
--tokenizer, the peak is what calibration cannot do without.
"""

import argparse
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

from benchmarks.loading import write
from tests.support import shapes

from nybble.cli.quantize import quantize
from nybble.runtime import driver

CONFIGS = {"0.8B": shapes.QWEN3_5_0_8B, "9B": shapes.QWEN3_5_9B}


def peak_bytes(gpu: driver.Device, done: Event) -> int:
    before = least = gpu.memory()[0]
    while not done.wait(0.02):
        least = min(least, gpu.memory()[0])
    return before - least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--text", default="self")
    parser.add_argument("--tokenizer", type=Path, help="any tokenizer.json")
    parser.add_argument("--folder", help="where to write, by default the system's folder for temporary files")
    options = parser.parse_args()
    gpu, done = driver.Device.get(0), Event()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, ThreadPoolExecutor(1) as pool:
        (source := Path(folder, "source")).mkdir()
        write(source, CONFIGS[options.model])
        if options.tokenizer:
            shutil.copy(options.tokenizer, source / "tokenizer.json")
        peak, began = pool.submit(peak_bytes, gpu, done), time.perf_counter()
        try:
            quantize(str(source), options.format, f"{folder}/result", calibration=options.text, device="cuda")
        finally:
            done.set()
        print(
            f"{gpu.name}: {time.perf_counter() - began:.1f} s, and at most {peak.result() / 1e9:.2f} GB of its memory"
        )


if __name__ == "__main__":
    main()
