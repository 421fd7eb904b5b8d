"""`nybble generate` and `nybble chat`."""

import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

import nybble
from nybble.cli import options
from nybble.engine import arguments
from nybble.engine.model import Prompt


def generate(
    prompt: Annotated[str, Argument(help="What to ask the model.")],
    model: options.Source = options.DEFAULT_MODEL,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    system: options.System = None,
    max_tokens: options.MaxTokens = 256,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = None,
    top_p: options.TopP = 1.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    seed: options.Seed = None,
    stop: options.Stop = None,
    device: options.Device = "auto",
    blocks: options.Blocks = None,
) -> None:
    """Answer one prompt."""
    if not prompt:
        raise ValueError("the prompt is empty, but must have some text")
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw leaves out")
    settings = _settings(max_tokens, stop, temperature, top_k, top_p, repetition_penalty, seed)
    messages = [*_opening(system), {"role": "user", "content": prompt}]
    _answer(options.load_model(model, device, blocks), prompt if raw else messages, settings)


def chat(
    model: options.Source = options.DEFAULT_MODEL,
    system: options.System = None,
    max_tokens: options.MaxTokens = 1024,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = None,
    top_p: options.TopP = 1.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    seed: options.Seed = None,
    stop: options.Stop = None,
    device: options.Device = "auto",
    blocks: options.Blocks = None,
) -> None:
    """Hold a conversation, one line a turn. Ctrl-D or Ctrl-C ends it."""
    settings = _settings(max_tokens, stop, temperature, top_k, top_p, repetition_penalty, seed)
    loaded = options.load_model(model, device, blocks)
    messages = _opening(system)
    for turn in _turns():
        messages.append({"role": "user", "content": turn})
        messages.append({"role": "assistant", "content": _answer(loaded, messages, settings)})


def _settings(max_tokens: int, stop: list[str] | None, *sampling: Any) -> dict[str, Any]:
    """Keywords for `Model.stream`, checked now, since loading may mean a long download."""
    checked = arguments.sampling(sys.maxsize, *sampling)
    return {"max_tokens": max_tokens, "stop": arguments.stop_strings(stop), **asdict(checked)}


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            options.note("> ", end="")
        if not (line := sys.stdin.readline()):
            return
        if turn := line.lstrip("\ufeff").strip():
            yield turn


def _answer(model: nybble.Model, prompt: Prompt, settings: dict[str, Any]) -> str:
    """Print the reply as it comes, and then its speed."""
    ids = model.tokenize(prompt)
    start = time.perf_counter()
    with model.stream(ids, **settings) as stream:
        prefilled = time.perf_counter()
        try:
            for piece in stream:
                print(piece, end="", flush=True)
        finally:
            print(flush=True)
    seconds, reply = time.perf_counter() - prefilled, stream.reply
    options.note(
        f"{len(ids)} prompt tokens in {prefilled - start:.2f} s; {len(reply.tokens)} new tokens at "
        f"{len(reply.tokens) / seconds:,.1f} tokens/s{'; cut short' if reply.finish_reason == 'length' else ''}"
    )
    return reply.text
