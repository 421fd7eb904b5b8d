"""What `load(quantize=)` costs a model in each format: KL divergence and top-1 agreement, as a Markdown table.

python -m benchmarks.accuracy [MODEL] [--text FILE] [--device cpu]

The default text is model-written for this purpose, so no earlier model has memorized it.
"""

import argparse
from pathlib import Path

import nybble
from nybble.checkpoint.compressed import FORMATS
from nybble.quantization.comparison import compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_suffix(".txt"))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    text = options.text.expanduser().read_text(encoding="utf-8")
    original = nybble.load(options.model, device=options.device)

    def figures(model: nybble.Model) -> str:
        (result,) = compare(original, [model], [original.tokenize(text)])
        return f"{result.divergence:#.2g} | {result.agreement:.0%}"

    print(f"{options.model}, {len(original.tokenize(text))} tokens, on {original.device}\n")
    print("| Format | Body: KL | Top-1 | Body and head: KL | Top-1 |\n" + "|---" * 5 + "|")
    for format in (*FORMATS, "fp4"):
        cells = (
            figures(nybble.load(options.model, device=options.device, quantize=format, keep=keep))
            for keep in ("head", None)
        )
        print(f"| `{format}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
