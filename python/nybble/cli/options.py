"""The options that commands share, and loading a model from them."""

import sys
import time
import warnings
from typing import Annotated

from typer import Option

import nybble
from nybble._checks import one_line

DEFAULT_MODEL = "Qwen/Qwen3.5-0.8B"

Source = Annotated[str, Option("--model", "-m", help="A hub id, a checkpoint's folder, or a GGUF file.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Quantize = Annotated[
    str | None, Option(help="Round the weights while loading: to nvfp4, fp4, mxfp4, mxfp8, fp8, int4 or int8.")
]
Keep = Annotated[str | None, Option(help="body or head, which --quantize then leaves as it is stored.")]
Blocks = Annotated[int | None, Option(help="Lower the decode kernel's grid, which by default fits the GPU.")]
System = Annotated[str | None, Option(help="A system message.")]
MaxTokens = Annotated[int, Option(min=1, help="The most tokens in a reply.")]
Temperature = Annotated[float, Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, Option(help="Sample among this many of the likeliest tokens.")]
TopP = Annotated[float, Option(help="Sample among the fewest tokens that together have this probability.")]
RepetitionPenalty = Annotated[float, Option(help="Above 1, discourages tokens that have occurred.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="End the reply at this text. May be repeated.")]


def load_model(
    source: str, device: str, blocks: int | None, quantize: str | None = None, keep: str | None = None
) -> nybble.Model:
    """`nybble.load`, which draws its own progress bars, and then a line that says where the model went."""
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model = nybble.load(source, device=device, quantize=quantize, keep=keep, blocks=blocks)
    for warning in caught:
        note(f"nybble: {one_line(warning.message)}")
    note(f"Loaded {source} on {model.device} in {time.perf_counter() - start:.1f} s")
    return model


def note(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)
