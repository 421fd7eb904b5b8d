"""The options that commands share, and loading a model from them."""

import re
import time
from typing import Annotated, Any

from typer import BadParameter, Option

import nybble
from nybble._checks import one_line, show
from nybble.cli.terminal import note as note

DEFAULT_MODEL = "Qwen/Qwen3.5-0.8B"
SOURCES = "A hub id, a checkpoint's folder, a GGUF file, or owner/repo:Q4_K_M for that GGUF file of the hub."


def _bytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise BadParameter(f"{show(text)} is no size, such as 8GB or 512MiB")
    number, prefix, is_binary = match.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " "))


Source = Annotated[str, Option("--model", "-m", help=SOURCES)]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Quantize = Annotated[
    str | None, Option(help="Round the weights while loading: to nvfp4, fp4, mxfp4, mxfp8, fp8, int4 or int8.")
]
Keep = Annotated[str | None, Option(help="body or head, which --quantize then leaves as it is stored.")]
TensorParallel = Annotated[
    int, Option(min=1, help="Divide the model among so many GPUs, from that of --device on, or as in cuda:2,3.")
]
Blocks = Annotated[int | None, Option(help="Lower the megakernel's grid, which by default fits the GPU.")]
CacheMemory = Annotated[
    int | None, Option(parser=_bytes, metavar="SIZE", help="The most memory for the caches, such as 8GB or 512MiB.")
]
Speculate = Annotated[str, Option(help="What drafts the next tokens of a lone request: auto, mtp, ngram or none.")]
System = Annotated[str | None, Option(help="A system message.")]
Think = Annotated[
    bool | None, Option("--think/--no-think", help="Switch a reasoning model's thinking on or off.", show_default=False)
]
Temperature = Annotated[float | None, Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, Option(help="Sample among this many of the likeliest tokens; 0 is all.")]
TopP = Annotated[float | None, Option(help="Sample among the fewest tokens that together have this probability.")]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1, discourages tokens that have occurred.")]
MinP = Annotated[float | None, Option(help="Sample among the tokens that are this likely, relative to the likeliest.")]
PresencePenalty = Annotated[float | None, Option(help="Subtracted from the logits of the reply's tokens.")]
FrequencyPenalty = Annotated[float | None, Option(help="The same, once for each time that they have occurred.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="End the reply at this text. May be repeated.")]


def max_tokens_option(default: int) -> Any:
    return Option(min=1, help=f"The most tokens in a reply: by default the model's own setting, or else {default}.")


def load_model(source: str, speculate: str = "none", **options: Any) -> nybble.Model:
    """`nybble.load`, which draws its own progress bars, and then a line that says where the model went."""
    start = time.perf_counter()
    model = nybble.load(source, speculate=None if speculate == "none" else speculate, **options)
    place = model.device + (f", as rank 0 of {ranks}," if (ranks := model._backend.ranks) > 1 else "")
    note(f"Loaded {one_line(source)} on {place} in {time.perf_counter() - start:.1f} s")
    return model
