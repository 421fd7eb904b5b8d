"""Files for benchmarks/calibration.py from llama.cpp and llmcompressor, calibrated on the text that nybble would use.

python -m benchmarks.calibration_peers FOLDER [--model MODEL] [--converter convert_hf_to_gguf.py] [--gptq int4 nvfp4]

--converter needs llama-imatrix and llama-quantize on the PATH, and --gptq needs llmcompressor.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.calibration import MODEL

from nybble.checkpoint import Checkpoint
from nybble.quantization import samples
from nybble.quantization.conversion import Conversion
from nybble.quantization.layerwise import Layerwise
from nybble.text import Text


def llama_cpp(checkpoint: Checkpoint, text: str, converter: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        whole, prompt, matrix = (Path(temporary, name) for name in ("f32.gguf", "text.txt", "imatrix.gguf"))
        prompt.write_text(text, encoding="utf-8")
        for command in (
            [sys.executable, converter, checkpoint.folder, "--outtype", "f32", "--outfile", whole],
            ["llama-imatrix", "-m", whole, "-f", prompt, "-o", matrix, "--parse-special", "--no-ppl", "-t", "1"],
            ["llama-quantize", "--imatrix", matrix, whole, folder / "llama.cpp IQ4_XS, imatrix.gguf", "IQ4_XS", "1"],
        ):
            subprocess.run(command, check=True)


def gptq(checkpoint: Checkpoint, sample: list[list[int]], format: str, folder: Path) -> None:
    """With nybble's groups, the head kept, and the observer that searches weighted scales."""
    import torch
    import transformers
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    scheme = preset_name_to_scheme({"int4": "W4A16", "nvfp4": "NVFP4A16"}[format], ["Linear"])
    scheme.weights.group_size = Conversion(checkpoint, format, "head").scheme.group_size
    scheme.weights.observer = {"int4": "imatrix_mse", "nvfp4": "nvfp4_expanded_imatrix"}[format]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    oneshot(
        model=model,
        dataset=torch.utils.data.DataLoader([{"input_ids": torch.tensor(ids)} for ids in sample]),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        num_calibration_samples=len(sample),
    )
    model.get_input_embeddings().bfloat16()  # as it was stored
    model.save_pretrained(folder / f"llmcompressor {format}, GPTQ", save_compressed=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--converter", type=Path)
    parser.add_argument("--gptq", nargs="*", choices=("int4", "nvfp4"), default=[])
    options = parser.parse_args()
    checkpoint = Checkpoint(options.model)
    text, saved = Text.find(checkpoint), options.folder / "sample.json"
    if not saved.exists():
        conversion = Conversion(checkpoint, "int4", None)
        model = Layerwise(conversion.architecture, conversion.arrays)
        options.folder.mkdir(parents=True, exist_ok=True)
        tokens = samples.usual_tokens(model)
        saved.write_text(json.dumps(samples.written(model, text, tokens, 0, lambda _: None)))
    sample = json.loads(saved.read_text())
    if options.converter:
        llama_cpp(checkpoint, "\n\n".join(map(text.decode, sample)), options.converter, options.folder)
    for format in options.gptq:
        gptq(checkpoint, sample, format, options.folder)


if __name__ == "__main__":
    main()
