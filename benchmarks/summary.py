"""Every benchmark behind the manual's figures, one after another, and the plots in docs/.

Run from the repository's root: python -m benchmarks.summary [NAME]... [--peer NAME=MODEL]... [--logs FOLDER]

Each runs in a process of its own, and its docstring has its method. The peers come from
`pip install humming-kernels fla-core guidellm matplotlib`, and vLLM runs for the models that have a --peer.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Benchmark(NamedTuple):
    page: str  # of the manual
    module: str
    arguments: tuple[str, ...] = ()


def benchmarks(peers: list[str], folder: Path) -> list[Benchmark]:
    with_vllm = tuple(f"--peer={peer}" for peer in peers)
    plain = ["headline", "models", "decode", "linear", "moe", "sequences"]
    plain += ["paged", "rows", "speculation", "hyper", "sampling", "host_time"]
    corpus, files = str(folder / "corpus.jsonl"), str(folder / "quantized")
    return [
        *(Benchmark("benchmarks.md", module) for module in plain),
        Benchmark("benchmarks.md", "batches", (*with_vllm, "--plot=docs/batches.svg")),
        Benchmark("benchmarks.md", "large", ("MiniMax|DeepSeek-V3", *with_vllm)),
        Benchmark("benchmarks.md", "large", ("GLM|Kimi|Qwen|V4", "--layers=8")),
        Benchmark("benchmarks.md", "loading", ("dense",)),
        Benchmark("benchmarks.md", "drafts", ("--real=HuggingFaceTB/SmolLM2-360M-Instruct",)),
        Benchmark("ngram.md", "ngram"),
        Benchmark("serving.md", "clients", with_vllm),
        Benchmark("serving.md", "serving"),
        Benchmark("quantizing.md", "accuracy"),
        Benchmark("quantizing.md", "corpus", (corpus,)),
        Benchmark("quantizing.md", "calibration", (files, f"--text={corpus}")),
        *(Benchmark("quantizing.md", "calibration_time", (size,)) for size in ("0.8B", "9B")),
    ]


def run(benchmark: Benchmark, log: Path) -> bool:
    """Shows what it prints, and keeps that. Returns whether it succeeded."""
    command = ["-m", f"benchmarks.{benchmark.module}", *benchmark.arguments]
    print(f"\n## docs/{benchmark.page}: python {' '.join(command)}\n", flush=True)
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-u", *command], stdout=subprocess.PIPE) as process, log.open("ab") as file:
        for line in process.stdout or ():
            file.write(line), sys.stdout.buffer.write(line), sys.stdout.flush()
    print(f"\n{'Failed' if process.returncode else 'Done'} after {time.perf_counter() - began:.0f} s", flush=True)
    return not process.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="the modules to run; by default all")
    parser.add_argument("--peer", action="append", default=[], help="a row's name, and vLLM's hub id or folder for it")
    parser.add_argument("--logs", type=Path, default=Path("build/benchmarks"), help="for what they print")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        every = benchmarks(options.peer, Path(folder))
        if unknown := set(options.names) - {each.module for each in every}:
            parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
        options.logs.mkdir(parents=True, exist_ok=True)
        names = [*options.names, "corpus"] if "calibration" in options.names else options.names
        chosen = [each for each in every if each.module in names or not names]
        if failed := [each.module for each in chosen if not run(each, options.logs / f"{each.module}.txt")]:
            sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
