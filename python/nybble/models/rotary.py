"""Rotary positions, from either spelling of their settings."""

import math
from collections.abc import Callable
from dataclasses import replace

from nybble.layers.rotary import LongRope, Rotary
from nybble.models.config import Config

# The last two assign image axes to frequencies. In text all axes hold the same position, so they change nothing.
_HARMLESS = ("type", "finetuned", "mrope_section", "mrope_interleaved")
_ORIGINAL, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"
_LONGEST_TABLE = 1 << 21


def settings(config: Config, layer_type: str | None = None) -> Config:
    """With a `layer_type`, each type has its own, and the older `rope_scaling` is for full attention."""
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    if layer_type is None:
        # People add the scaling to a config that has its theta only in the newer place.
        kept = {key: parameters.get(key) for key in ("rope_theta", _SHARE) if key in parameters}
        return scaling.with_defaults(**kept) if scaling else parameters
    parameters.refuse_others("full_attention", "sliding_attention")
    own = parameters.section(layer_type)
    return (own.overridden(scaling) if own else scaling) if scaling and layer_type == "full_attention" else own


def describe(
    config: Config, rope: Config, head_dim: int, *, partial: bool = False, theta_key: str = "rope_theta"
) -> Rotary:
    """`rope` is from `settings`. If `partial`, the architecture can turn a part of each head."""
    kind = _kind(rope)
    theta = (
        rope.positive("rope_theta", low=1) if "rope_theta" in rope.declared else config.positive(theta_key, 1e4, low=1)
    )
    holder = rope if _SHARE in rope.declared else config
    share = holder.positive(_SHARE, 1.0, limit=1) if partial or kind == "proportional" else holder.choice(_SHARE, 1.0)
    width = head_dim if kind == "proportional" else int(head_dim * share)
    if width == 0 or width % 2:
        raise ValueError(f"{config.name} rotates {width} of {head_dim} head dimensions, but needs an even number")
    turning = int(share * head_dim // 2)
    plain = tuple(theta ** (-2 * i / width) if i < turning else 0.0 for i in range(width // 2))
    rotary = _SCALINGS[kind](Rotary(plain), rope, config, theta)
    rope.refuse_others(*_HARMLESS)
    return rotary


def max_positions(config: Config) -> int:
    """People switch YaRN on without raising max_position_embeddings."""
    stated = config.size("max_position_embeddings", limit=1 << 30)
    rope = settings(config)
    rope = rope.section("full_attention") or rope
    if rope.get("rope_type", rope.get("type", "")) != "yarn" or "factor" not in rope or "long_factor" in rope:
        return stated
    return min(max(stated, int(original_length(rope, config) * rope.positive("factor"))), 1 << 30)


def original_length(rope: Config, config: Config) -> int:
    rope.ignore(_ORIGINAL)
    holder = config if _ORIGINAL in config else rope
    return holder.size(_ORIGINAL, config.size("max_position_embeddings", limit=1 << 30), limit=1 << 30)


def _kind(rope: Config) -> str:
    kind: str = rope.choice("rope_type" if "rope_type" in rope else "type", *_SCALINGS)
    return "longrope" if kind == "yarn" and "long_factor" in rope else kind  # as the first Phi-3 configs have it


def _slowed(rotary: Rotary, factor: float, kept: Callable[[int, float], float] = lambda i, frequency: 0) -> Rotary:
    """Each frequency is a blend of itself, as far as it is `kept`, and of itself divided by `factor`."""
    shares = (min(max(kept(i, frequency), 0), 1) for i, frequency in enumerate(rotary.frequencies))
    pairs = zip(rotary.frequencies, shares, strict=True)
    return replace(rotary, frequencies=tuple(frequency * (share + (1 - share) / factor) for frequency, share in pairs))


def _llama3(plain: Rotary, rope: Config, config: Config, theta: float) -> Rotary:
    """Slow the frequencies that made few turns in the original context, and keep those that made many."""
    factor, few, many, positions = map(rope.positive, ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL))
    if many <= few:
        raise ValueError(f"{rope.name}.high_freq_factor is {many:g}, but must be above low_freq_factor, {few:g}")
    return _slowed(plain, factor, lambda _, frequency: (positions * frequency / math.tau - few) / (many - few))


def _yarn(plain: Rotary, rope: Config, config: Config, theta: float) -> Rotary:
    """The same idea, with a blend that is linear in the frequencies' numbers, and with sharper scores."""
    positions, pairs = original_length(rope, config), len(plain.frequencies)
    factor = _stretch(rope, config) if "factor" in rope.declared else rope.positive("factor")

    def number_with(key: str, turns: float) -> float:
        turns = rope.positive(key) if rope.get(key, 0) else turns
        return pairs * math.log(positions / (turns * math.tau)) / math.log(theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = number_with("beta_fast", 32), number_with("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    scale = magnitude(1)
    if all([rope.get("mscale", 0), rope.get("mscale_all_dim", 0)]):
        scale = magnitude(rope.positive("mscale")) / magnitude(rope.positive("mscale_all_dim"))
    scale *= rope.positive("attn_factor", 1, limit=1e3)  # which vLLM honours, and some models were tuned with
    slowed = _slowed(plain, factor, lambda i, _: 1 - (i - first) / (last - first or 1e-3))
    return replace(slowed, scale=_attention_factor(rope, scale))


def _longrope(plain: Rotary, rope: Config, config: Config, theta: float) -> Rotary:
    """A divisor for each frequency, from one list up to the original length and from another past it."""
    short, long = (
        tuple(map(float.__truediv__, plain.frequencies, rope.positives(key, len(plain.frequencies))))
        for key in ("short_factor", "long_factor")
    )
    original, factor = original_length(rope, config), _stretch(rope, config)
    scale = _attention_factor(rope, math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2))))
    if short == long or max_positions(config) <= original:
        return Rotary(short, scale)
    return Rotary(
        short, scale, long=LongRope(original, config.size("max_position_embeddings", limit=_LONGEST_TABLE), long)
    )


def _stretch(rope: Config, config: Config) -> float:
    if "factor" in rope:
        return rope.positive("factor")
    return config.size("max_position_embeddings", limit=1 << 30) / original_length(rope, config)


def _attention_factor(rope: Config, default: float) -> float:
    return rope.positive("attention_factor", limit=1e3) if "attention_factor" in rope else default


_SCALINGS: dict[str, Callable[[Rotary, Config, Config, float], Rotary]] = {
    "default": lambda plain, *_: plain,
    "linear": lambda plain, rope, *_: _slowed(plain, rope.positive("factor")),
    "proportional": lambda plain, rope, *_: _slowed(plain, rope.positive("factor", 1)),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}
