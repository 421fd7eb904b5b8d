"""The options that commands share, and loading a model from them."""

import sys
import time
from typing import Annotated

from typer import Option

import nybble

DEFAULT_MODEL = "Qwen/Qwen3.5-0.8B"

Source = Annotated[str, Option("--model", "-m", help="A hub id, or a checkpoint's folder.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Blocks = Annotated[int | None, Option(help="Lower the decode kernel's grid, which by default fits the GPU.")]
System = Annotated[str | None, Option(help="A system message.")]
MaxTokens = Annotated[int, Option(min=1, help="The most tokens in a reply.")]
Temperature = Annotated[float, Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, Option(help="Sample among this many of the likeliest tokens.")]
TopP = Annotated[float, Option(help="Sample among the fewest tokens that together have this probability.")]
RepetitionPenalty = Annotated[float, Option(help="Above 1, discourages tokens that have occurred.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="End the reply at this text. May be repeated.")]


def load_model(source: str, device: str, blocks: int | None) -> nybble.Model:
    """`nybble.load`, which draws its own progress bars, and then a line that says where the model went."""
    start = time.perf_counter()
    model = nybble.load(source, device=device, blocks=blocks)
    note(f"Loaded {source} on {model.device} in {time.perf_counter() - start:.1f} s")
    return model


def note(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)
