"""What `generate` and `chat` share: the flags that shape a reply, and printing one."""

import time
from typing import Any

import nybble
from nybble._checks import one_line, show
from nybble.cli.terminal import note, write
from nybble.engine.defaults import Defaults, Settings, checked_settings


class Flags:
    """Made before loading, so that a bad value is refused before a long download."""

    def __init__(
        self,
        max_tokens: int | None,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        repetition_penalty: float | None,
        seed: int | None,
        stop: list[str] | None,
    ) -> None:
        self._seed = seed
        self._chosen: dict[str, Any] = {
            "max_new_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "repetition_penalty": repetition_penalty,
            "stop_strings": stop or None,
        }
        self._alone = checked_settings(self._chosen, 1, seed).sampling

    def settings(self, source: str, model: nybble.Model, max_tokens: int) -> Settings:
        """The model's own defaults with the flags over them. Notes say what will have no effect."""
        defaults = Defaults.read(source)
        settings = defaults.settings(self._chosen, max_tokens, self._seed)
        if unapplied := defaults.unapplied(self._chosen, settings.sampling, model._architecture.max_positions):
            listed = ", ".join(f"{one_line(key)} = {show(value)}" for key, value in unapplied.items())
            note(f"nybble: {defaults.origin} has {listed}, which nybble does not apply")
        if not settings.sampling.temperature and (self._alone.top_k or self._alone.top_p < 1):
            note("nybble: --top-k and --top-p do nothing at temperature 0; set --temperature to sample")
        return settings


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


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
