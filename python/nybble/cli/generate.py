"""`nybble generate`."""

import time
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from nybble.cli import options, piped, replies
from nybble.engine.conversation import thinking_options

_MAX_TOKENS = 256


def generate(
    prompt: Annotated[str, Argument(help="What to ask the model. Piped text goes before it.", show_default=False)] = "",
    model: options.Source = options.DEFAULT_MODEL,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    system: options.System = None,
    think: options.Think = None,
    max_tokens: Annotated[int | None, options.max_tokens_option(_MAX_TOKENS)] = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    quantize: options.Quantize = None,
    keep: options.Keep = None,
    device: options.Device = "auto",
    blocks: options.Blocks = None,
) -> None:
    """Answer one prompt."""
    if raw and (system is not None or think is not None):
        flag = "--system" if system is not None else "--think" if think else "--no-think"
        raise ValueError(f"{flag} needs the chat template, which --raw leaves out")
    flags = replies.Flags(max_tokens, temperature, top_k, top_p, repetition_penalty, seed, stop)
    text = piped.text() + prompt if raw else "\n\n".join(filter(None, (piped.text().rstrip(), prompt)))
    if not text:
        raise ValueError("the prompt is empty, but must have some text; give it as an argument, or pipe it in")
    loaded = options.load_model(model, device, blocks, quantize, keep)
    count, sampling, stops = flags.settings(model, loaded, _MAX_TOKENS)
    opening = replies.opening(system)
    messages = [*opening, {"role": "user", "content": text}]
    ids = loaded.tokenize(text if raw else messages, template_options=thinking_options(loaded, opening, think))
    start = time.perf_counter()
    replies.print_reply(loaded.stream(ids, max_tokens=count, stop=stops, **asdict(sampling)), len(ids), start, count)
