"""What `generate` and `chat` share: the flags that shape a reply, and printing one."""

import functools
import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import nybble
from nybble._checks import one_line, show
from nybble.cli import options
from nybble.cli.terminal import note, write
from nybble.engine.defaults import Defaults, Settings, checked_settings


@dataclass
class Flags:
    """Made before loading, so that a bad value is refused before a long download."""

    model: options.Source = options.DEFAULT_MODEL
    system: options.System = None
    think: options.Think = None
    temperature: options.Temperature = None
    top_k: options.TopK = None
    top_p: options.TopP = None
    repetition_penalty: options.RepetitionPenalty = None
    seed: options.Seed = None
    stop: options.Stop = None
    quantize: options.Quantize = None
    keep: options.Keep = None
    device: options.Device = "auto"
    blocks: options.Blocks = None

    def __post_init__(self) -> None:
        self._chosen: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "repetition_penalty": self.repetition_penalty,
            "stop_strings": self.stop or None,
        }
        self._alone = checked_settings(self._chosen, 1, self.seed).sampling

    def load(self) -> nybble.Model:
        return options.load_model(self.model, self.device, self.blocks, self.quantize, self.keep)

    def opening(self) -> list[dict[str, str]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def settings(self, loaded: nybble.Model, max_tokens: int | None, usual_max_tokens: int) -> Settings:
        """The model's own defaults with the flags over them. Notes say what will have no effect."""
        defaults, chosen = Defaults.read(self.model), self._chosen | {"max_new_tokens": max_tokens}
        settings = defaults.settings(chosen, usual_max_tokens, self.seed)
        if unapplied := defaults.unapplied(chosen, settings.sampling, loaded._architecture.max_positions):
            listed = ", ".join(f"{one_line(key)} = {show(value)}" for key, value in unapplied.items())
            note(f"nybble: {defaults.origin} has {listed}, which nybble does not apply")
        if not settings.sampling.temperature and (self._alone.top_k or self._alone.top_p < 1):
            note("nybble: --top-k and --top-p do nothing at temperature 0; set --temperature to sample")
        return settings


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads options from a signature, so this gives it the fields of `Flags` in place of the first parameter."""
    shared = inspect.signature(Flags).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(Flags(**{name: values.pop(name) for name in shared}), **values)

    run.__signature__ = inspect.Signature([*shared.values(), *own])  # type: ignore[attr-defined]
    return run


def print_reply(stream: nybble.Stream, read: int, start: float, max_tokens: int) -> None:
    """Print the reply as it comes, and then its speed. The stream has read `read` tokens since the time `start`."""
    prefilled = time.perf_counter()
    with stream:
        try:
            for piece in stream:
                write(piece, end="")
        finally:
            write("")
    seconds, count, ending = time.perf_counter() - prefilled, len(stream.reply.tokens), ""
    if stream.reply.finish_reason == "length":
        ending = "; cut short by --max-tokens" if count == max_tokens else "; cut short, since the context is full"
    speed = f"{count} new tokens at {count / seconds:,.1f} tokens/s"
    note(f"{read} prompt tokens in {prefilled - start:.2f} s; {speed}{ending}")
