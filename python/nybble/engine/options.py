"""What a caller may ask of one reply."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, TypedDict

from nybble._checks import integer, number, show
from nybble.engine import arguments
from nybble.layers import Sampling
from nybble.ops.sampling import MOST_RANKED

if TYPE_CHECKING:
    from nybble.text.grammar import Grammar

_LARGEST_BIAS = 1e6

Bias = tuple[tuple[int, float], ...]


class Keywords(TypedDict, total=False):
    """The options of `Model.generate`, which describes them."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Iterable[str] | None
    stop_tokens: Iterable[int] | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_schema: Mapping[str, Any] | None
    template_options: Mapping[str, Any] | None


@dataclass(frozen=True)
class Options:
    """Those options, checked."""

    max_tokens: int | None  # None is as many as the model and the memory have room for
    sampling: Sampling
    stop_tokens: frozenset[int]
    stop: tuple[str, ...] = ()
    logit_bias: Bias = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: "Grammar | None" = None
    cache_salt: str = ""  # requests share cached prefixes only if they have the same

    @classmethod
    def checked(cls, given: Keywords, vocab_size: int, own_stop_tokens: frozenset[int]) -> "Options":
        """All but ``json_schema`` and ``template_options``, which depend on the prompt."""
        if unknown := given.keys() - Keywords.__annotations__.keys():
            raise TypeError(f"{show(min(unknown))} is no option; those are {', '.join(Keywords.__annotations__)}")

        def count(name: str, value: object) -> int | None:
            return None if value is None else integer(name, value, 0, min(MOST_RANKED, vocab_size))

        return cls(
            max_tokens=integer("max_tokens", given.get("max_tokens", 256), 1),
            sampling=arguments.sampling(vocab_size, given),
            stop_tokens=arguments.stop_tokens(given.get("stop_tokens"), vocab_size, own_stop_tokens),
            stop=arguments.stop_strings(given.get("stop")),
            logit_bias=_bias(given.get("logit_bias"), vocab_size),
            logprobs=count("logprobs", given.get("logprobs")),
            prompt_logprobs=count("prompt_logprobs", given.get("prompt_logprobs")),
        )

    def with_seed_plus(self, offset: int) -> "Options":
        return replace(self, sampling=replace(self.sampling, seed=(self.sampling.seed + offset) % 2**64))

    @cached_property
    def group(self) -> tuple[bool, bool, int, Bias]:
        """Rows that agree in this are drawn by one call of `sample`, and the others do not pay for what they use."""
        logprobs = -1 if self.logprobs is None else self.logprobs
        return self.sampling.has_penalty, self.grammar is not None, logprobs, self.logit_bias

    @cached_property
    def suits_megakernel(self) -> bool:
        """Its sampler knows the temperature, top-k, top-p and the repetition penalty."""
        sampling = self.sampling
        filters = sampling.min_p and sampling.temperature
        adjusts = sampling.presence_penalty or sampling.frequency_penalty or self.logit_bias or self.grammar
        return not (filters or adjusts) and self.logprobs is None


def _bias(bias: object, vocab_size: int) -> Bias:
    if bias is None:
        return ()
    if not isinstance(bias, Mapping):
        raise TypeError(f"logit_bias is {show(bias)}, but must map token ids to numbers")
    entries = {}
    for key, value in bias.items():
        token = arguments.token_id("a key of logit_bias", key, vocab_size)
        is_banned = isinstance(value, Real) and value == -math.inf
        entries[token] = (
            -math.inf if is_banned else number(f"logit_bias[{token}]", value, -_LARGEST_BIAS, _LARGEST_BIAS)
        )
    return tuple(sorted(entries.items()))
