"""Every benchmark behind the manual's figures, one after another, and the plots in docs/.

Run from the repository's root: python -m benchmarks.summary [NAME]... [--vllm] [--converter FILE]

Each runs in a process of its own, and its docstring has its method. Beside the `test` extra they need CuPy, and
`pip install humming-kernels fla-core guidellm matplotlib`. --vllm needs vllm 0.26.0. --converter needs llmcompressor,
and llama-imatrix and llama-quantize on the PATH. Both packages pin their dependencies, so give each an environment of
its own, and name its benchmarks. A plot is redrawn only with its peers. Calibrating takes hours.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CALIBRATED = ("ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
ON_ONE_THREAD = {"batches", "large", "clients", "calibration"}


class Benchmark(NamedTuple):
    name: str
    page: str  # of the manual
    commands: list[list[str]]  # each is a module of this folder, and its arguments


def calibration(converter: Path | None, folder: Path) -> list[list[str]]:
    corpus, files = folder / "corpus.jsonl", str(folder / "quantized")
    commands, score = [["corpus", str(corpus)]], ["calibration", f"--text={corpus}"]
    if converter:
        commands.append(["calibration_peers", files, f"--converter={converter}", "--gptq", "int4", "nvfp4"])
    commands.append([*score, files, *(["--plot=docs/quality.svg"] if converter else [])])
    with_gpu = ["--score-on=cuda", "--variants", "nvfp4, on a GPU"]
    commands.append([*score, str(folder / "on a GPU"), *with_gpu])
    with_gpu += ["nvfp4", "nvfp4, no calibration"]
    return commands + [[*score, str(folder / model), f"--model={model}", *with_gpu] for model in CALIBRATED]


def benchmarks(vllm: bool, converter: Path | None, folder: Path) -> list[Benchmark]:
    def runs(module: str, *arguments: list[str], page: str = "benchmarks.md") -> Benchmark:
        return Benchmark(module, page, [[module, *each] for each in arguments or [[]]])

    with_vllm = ["--vllm"] if vllm else []
    return [
        *map(runs, ["headline", "models", "decode", "linear", "moe", "sequences"]),
        *map(runs, ["paged", "rows", "speculation", "hyper", "sampling", "host_time"]),
        runs("batches", [*with_vllm, "--plot=docs/batches.svg"] if vllm else []),
        runs("large", ["MiniMax|DeepSeek-V3", *with_vllm], ["GLM|Kimi|Qwen|V4", "--layers=8"]),
        runs("loading", ["dense"]),
        runs("drafts", ["--real=HuggingFaceTB/SmolLM2-360M-Instruct"]),
        runs("ngram", page="ngram.md"),
        runs("clients", with_vllm, page="serving.md"),
        runs("serving", page="serving.md"),
        runs("calibration_time", ["0.8B"], ["9B"], page="quantizing.md"),
        runs("accuracy", page="quantizing.md"),
        runs("rounding", page="weights.md"),
        Benchmark("calibration", "quantizing.md", calibration(converter, folder)),
    ]


def run(benchmark: Benchmark, logs: Path) -> bool:
    """Shows what it prints, and keeps that. Returns whether all of its commands succeeded."""
    statuses, env = [], os.environ | ({"OMP_NUM_THREADS": "1"} if benchmark.name in ON_ONE_THREAD else {})
    with (logs / f"{benchmark.name}.txt").open("wb", buffering=0) as log:
        for module, *arguments in benchmark.commands:
            command, began = ["-m", f"benchmarks.{module}", *arguments], time.perf_counter()
            print(f"\n## docs/{benchmark.page}: python {shlex.join(command)}\n", flush=True)
            with subprocess.Popen([sys.executable, "-u", *command], stdout=subprocess.PIPE, env=env) as process:
                for line in process.stdout or ():
                    log.write(line), sys.stdout.buffer.write(line), sys.stdout.flush()
            statuses.append(process.returncode)
            print(f"\n{'Failed' if statuses[-1] else 'Done'} after {time.perf_counter() - began:.0f} s", flush=True)
    return not any(statuses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="the benchmarks to run; by default all")
    parser.add_argument("--vllm", action="store_true", help="also measure vLLM")
    parser.add_argument("--converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--logs", type=Path, default=Path("build/benchmarks"), help="the folder for what they print")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        every = {each.name: each for each in benchmarks(options.vllm, options.converter, Path(folder))}
        if unknown := [name for name in options.names if name not in every]:
            parser.error(f"there is no benchmark {', '.join(unknown)}; they are {', '.join(every)}")
        options.logs.mkdir(parents=True, exist_ok=True)
        if failed := [name for name in options.names or every if not run(every[name], options.logs)]:
            sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
