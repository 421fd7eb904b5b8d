"""Quality for size: what `nybble quantize` writes, beside the files of peers, as a Markdown table and a plot.

python -m benchmarks.corpus corpus.jsonl
python -m benchmarks.calibration_peers FOLDER --converter llama.cpp/convert_hf_to_gguf.py    # optional
python -m benchmarks.calibration FOLDER --text corpus.jsonl [--model MODEL] [--plot FILE]

It writes the variants that FOLDER lacks, and then scores every model in it, with all of them in memory at once. Both
happen on the CPU, but for the variant "nvfp4, on a GPU" and with --score-on.
"""

import argparse
import time
from pathlib import Path

from benchmarks import plots

import nybble
from nybble.cli.progress import progress
from nybble.cli.quantize import quantize
from nybble.quantization import comparison, documents

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIANTS = {
    "nvfp4": {"format": "nvfp4"},
    "nvfp4, no calibration": {"format": "nvfp4", "calibration": "none"},
    "int4": {"format": "int4"},
    "int4, no calibration": {"format": "int4", "calibration": "none"},
    "nvfp4, 5.29 bits": {"format": "nvfp4", "bits": 5.29},
    "nvfp4, on a GPU": {"format": "nvfp4", "device": "cuda"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--variants", nargs="*", choices=VARIANTS, default=[n for n in VARIANTS if "device" not in VARIANTS[n]]
    )
    parser.add_argument("--score-on", default="cpu", metavar="DEVICE")
    parser.add_argument("--documents", type=int, help="take only so many of the first")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    held_out = documents.read("--text", options.text)[: options.documents]
    for name in options.variants:
        if not (output := options.folder / f"nybble {name}").exists():
            began = time.process_time()
            quantize(options.model, output=str(output), **({"device": "cpu"} | VARIANTS[name]))
            print(f"{name}: {time.process_time() - began:.0f} CPU seconds", flush=True)

    paths = sorted(p for p in options.folder.iterdir() if p.suffix == ".gguf" or (p / "config.json").exists())
    original, *others = (nybble.load(source, device=options.score_on) for source in (options.model, *paths))
    ids = comparison.tokenized(original, held_out)
    with progress("Comparing", sum(map(len, ids))) as advance:
        results = comparison.compare(original, others, ids, advance)
    print(f"{options.model}: {results[0].tokens:,} tokens in {len(ids)} documents\n")
    print("| File | MB | KL | Error | 99th percentile | Top-1 |\n" + "|---" * 6 + "|")
    points = {}
    for path, (_, divergence, error, tail, agreement) in zip(paths, results, strict=True):
        name, size = path.name.removesuffix(".gguf"), comparison.stored_bytes(path) / 1e6
        points[name] = size, divergence, error or 0
        print(f"| {name} | {size:.1f} | {divergence:.4f} | {error or 0:.4f} | {tail:.2f} | {agreement:.1%} |")
    if options.plot:
        plots.draw_quality(options.model, points, options.plot)


if __name__ == "__main__":
    main()
