"""Rotary frequencies, from either spelling of their settings."""

import math

from nybble.models.config import Config

_COMMON = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
# These assign image axes to frequencies. In text all axes hold the same position, so they change nothing.
_MULTIMODAL = ("mrope_section", "mrope_interleaved")
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def frequencies(config: Config, head_dim: int, theta: float, *, partial: float | None = None) -> tuple[float, ...]:
    """Radians per position. `theta` and `partial`, the share of a head that turns, are the architecture's defaults."""
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", "default", "llama3")
    rope.refuse_others(*_COMMON, *_MULTIMODAL, *(_LLAMA3 if kind == "llama3" else ()))

    def holder(key: str) -> Config:
        return rope if key in rope.declared else config

    if partial is None:
        share = holder("partial_rotary_factor").choice("partial_rotary_factor", 1.0)
    else:
        share = holder("partial_rotary_factor").positive("partial_rotary_factor", partial, limit=1)
    width = int(head_dim * share)
    if width == 0 or width % 2:
        raise ValueError(f"{config.name} rotates {width} of {head_dim} head dimensions, but needs an even number")

    theta = holder("rope_theta").positive("rope_theta", theta, low=1)
    plain = tuple(theta ** (-i / width) for i in range(0, width, 2))
    return _llama3(plain, rope) if kind == "llama3" else plain


def _llama3(plain: tuple[float, ...], rope: Config) -> tuple[float, ...]:
    """Slow the frequencies that made few turns in the original context, keep those that made many, and blend."""
    factor, few, many, positions = map(rope.positive, _LLAMA3)
    if many <= few:
        raise ValueError(f"{rope.name}.high_freq_factor is {many:g}, but must be above low_freq_factor, {few:g}")

    def scaled(frequency: float) -> float:
        turns = positions * frequency / math.tau
        kept = min(max((turns - few) / (many - few), 0), 1)
        return frequency * (kept + (1 - kept) / factor)

    return tuple(map(scaled, plain))
