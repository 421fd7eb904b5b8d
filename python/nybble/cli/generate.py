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
from nybble.engine.backend import Sampling
from nybble.engine.conversation import Conversation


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
    quantize: options.Quantize = None,
    keep: options.Keep = None,
    device: options.Device = "auto",
    blocks: options.Blocks = None,
) -> None:
    """Answer one prompt."""
    if not prompt:
        raise ValueError("the prompt is empty, but must have some text")
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw leaves out")
    sampling, stops = _checked(stop, temperature, top_k, top_p, repetition_penalty, seed)
    messages = [*_opening(system), {"role": "user", "content": prompt}]
    loaded = options.load_model(model, device, blocks, quantize, keep)
    ids, start = loaded.tokenize(prompt if raw else messages), time.perf_counter()
    _answer(loaded.stream(ids, max_tokens=max_tokens, stop=stops, **asdict(sampling)), len(ids), start)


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
    quantize: options.Quantize = None,
    keep: options.Keep = None,
    device: options.Device = "auto",
    blocks: options.Blocks = None,
) -> None:
    """Hold a conversation, one line a turn. Ctrl-D or Ctrl-C ends it."""
    sampling, stops = _checked(stop, temperature, top_k, top_p, repetition_penalty, seed)
    conversation = Conversation(options.load_model(model, device, blocks, quantize, keep))
    messages = _opening(system)
    for turn in _turns():
        messages.append({"role": "user", "content": turn})
        start = time.perf_counter()
        try:
            stream = conversation.stream(messages, max_tokens, sampling, stops)
        except ValueError as error:  # a line that is too long or no text should not cost the whole conversation
            if len(messages) == len(_opening(system)) + 1:
                raise
            options.note(f"{error}; that line is left out")
            messages.pop()
            continue
        reply = _answer(stream, conversation.length - conversation.reused, start)
        messages.append({"role": "assistant", "content": reply})


def _checked(stop: list[str] | None, *sampling: Any) -> tuple[Sampling, tuple[str, ...]]:
    """Before loading, which may mean a long download."""
    return arguments.sampling(sys.maxsize, *sampling), arguments.stop_strings(stop)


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


def _answer(stream: nybble.Stream, read: int, start: float) -> str:
    """Print the reply as it comes, and then its speed. The stream has read `read` tokens since the time `start`."""
    prefilled = time.perf_counter()
    with stream:
        try:
            for piece in stream:
                print(piece, end="", flush=True)
        finally:
            print(flush=True)
    seconds, reply = time.perf_counter() - prefilled, stream.reply
    options.note(
        f"{read} prompt tokens in {prefilled - start:.2f} s; {len(reply.tokens)} new tokens at "
        f"{len(reply.tokens) / seconds:,.1f} tokens/s{'; cut short' if reply.finish_reason == 'length' else ''}"
    )
    return reply.text
