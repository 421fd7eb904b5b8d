"""What `generate` and `chat` share: the flags that shape a reply, and printing one."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import nybble
from nybble._checks import one_line, show
from nybble.cli import options
from nybble.cli.terminal import note, write
from nybble.engine.defaults import Defaults, checked_settings
from nybble.engine.options import Keywords


@dataclass
class Flags:
    """Made before loading, so that a bad value is refused before a long download."""

    model: options.Source = options.DEFAULT_MODEL
    system: options.System = None
    think: options.Think = None
    temperature: options.Temperature = None
    top_k: options.TopK = None
    top_p: options.TopP = None
    min_p: options.MinP = None
    repetition_penalty: options.RepetitionPenalty = None
    presence_penalty: options.PresencePenalty = None
    frequency_penalty: options.FrequencyPenalty = None
    seed: options.Seed = None
    stop: options.Stop = None
    quantize: options.Quantize = None
    keep: options.Keep = None
    device: options.Device = "auto"
    tensor_parallel: options.TensorParallel = 1
    blocks: options.Blocks = None
    cache_memory: options.CacheMemory = None
    speculate: options.Speculate = "auto"

    def __post_init__(self) -> None:
        self.chosen: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "stop_strings": self.stop or None,
        }
        self._alone = checked_settings(self.chosen, 1, self.seed)

    def load(self, prefix_cache: bool = False) -> nybble.Model:
        names = "device", "tensor_parallel", "blocks", "quantize", "keep", "cache_memory"
        placement = {name: getattr(self, name) for name in names}
        return options.load_model(self.model, self.speculate, prefix_cache=prefix_cache, **placement)

    def opening(self) -> list[dict[str, str]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def settings(self, loaded: nybble.Model, max_tokens: int | None, usual_max_tokens: int) -> Keywords:
        """The model's own defaults with the flags over them. Notes say what will have no effect."""
        defaults, chosen = Defaults.read(self.model), self.chosen | {"max_new_tokens": max_tokens}
        settings = defaults.settings(chosen, usual_max_tokens, self.seed)
        if unapplied := defaults.unapplied(chosen, settings, loaded._architecture.max_positions):
            listed = ", ".join(f"{one_line(key)} = {show(value)}" for key, value in unapplied.items())
            note(f"nybble: {defaults.origin} has {listed}, which nybble does not apply")
        if not settings["temperature"] and (self._alone["top_k"] or self._alone["top_p"] < 1 or self._alone["min_p"]):
            note("nybble: --top-k, --top-p and --min-p do nothing at temperature 0; set --temperature to sample")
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


def print_reply(stream: nybble.Stream) -> None:
    """Print the reply as it comes, and then its speed."""
    with stream:
        try:
            for piece in stream:
                write(piece, end="")
        finally:
            write("")
    request, count, ending = stream._request, len(stream.reply.tokens), ""
    if stream.reply.finish_reason == "length":
        is_asked_for = count == request.options.max_tokens
        ending = "; cut short by --max-tokens" if is_asked_for else "; cut short, since the context is full"
    read, seconds = request.prompt_length - request.cached_tokens, request.first_token - request.arrived
    speed = f" at {(count - 1) / (request.ended - request.first_token):,.1f} tokens/s" if count > 1 else ""
    note(f"{read} prompt tokens in {seconds:.2f} s; {count} new tokens{speed}{ending}")
