"""How a model's authors ask for it to be sampled. The command line follows this, and the Python API does not."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nybble._checks import integer
from nybble.checkpoint import Checkpoint, Source, find_gguf
from nybble.engine import arguments
from nybble.engine.options import Keywords
from nybble.models.config import Config

_FILE, _GGUF_PREFIX = "generation_config.json", "general.sampling."
_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}  # transformers' own, for a file that only says do_sample

# fmt: off
_APPLIED = {
    "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "max_new_tokens", "stop_strings",
}
# Keys that nybble cannot apply, each with the value at which it does nothing. Nor does it at 0 or when empty.
_FILTERS = {  # these matter only when sampling
    "top_h": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "mirostat": 0, "xtc_probability": 0,
    "sequence": 0,
}
_UNAPPLIED = _FILTERS | {
    "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0, "guidance_scale": 1, "no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1, "min_length": 0, "min_new_tokens": 0, "max_length": 0, "bad_words_ids": 0,
    "suppress_tokens": 0, "begin_suppress_tokens": 0, "forced_bos_token_id": 0, "forced_eos_token_id": 0,
    "exponential_decay_length_penalty": 0, "penalty_last_n": -1,
}
# Records, settings for speed, the stop tokens (which loading reads), and details of a method that another key turns on.
_HARMLESS = {
    "transformers_version", "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache",
    "cache_implementation", "max_cache_len", "compile_config", "disable_compile", "prefill_chunk_size", "low_memory",
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate",
    "renormalize_logits", "use_mtp", "prompt_lookup_num_tokens", "max_matching_ngram_size", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind",
    "length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty", "mirostat_tau", "mirostat_eta",
    "xtc_threshold",
}
# fmt: on


@dataclass(frozen=True)
class Defaults:
    """Settings under transformers' names, and the file that they are from."""

    values: Mapping[str, Any]
    origin: str = _FILE

    @classmethod
    def read(cls, source: Source) -> "Defaults":
        if path := find_gguf(source):
            from nybble.checkpoint.gguf import Gguf

            return cls(_from_gguf(Gguf(path).metadata), f"{_GGUF_PREFIX}*")
        checkpoint = Checkpoint(source)
        if (checkpoint.folder / _FILE).exists():
            return cls(_given(checkpoint.json(_FILE)))
        config = checkpoint.config()  # where older models keep them, and where transformers then looks
        values = _given(config.get("text_config") or {}) | _given(config)
        return cls({key: values[key] for key in values if key in _APPLIED or key in _UNAPPLIED}, "config.json")

    def settings(self, chosen: Mapping[str, Any], max_tokens: int, seed: int | None) -> Keywords:
        """The options for `generate`. `chosen` has the user's values, under the file's names, which win unless None.

        A top_k of 0 is none. `max_tokens` applies where neither sets max_new_tokens.
        """
        values = dict(self.values)
        if Config(values, self.origin).flag("do_sample"):
            values = _SAMPLING_DEFAULTS | values
        else:
            values["temperature"] = 0.0
        if values.get("top_k") == -1:  # vLLM's way to say none
            values["top_k"] = 0
        values |= _given(chosen)
        try:
            return checked_settings(values, max_tokens, seed)
        except (ValueError, TypeError) as error:
            raise ValueError(f"in {self.origin}, {error}; correct it, or override it with a flag") from None

    def unapplied(self, chosen: Mapping[str, Any], settings: Keywords, max_positions: int) -> dict[str, Any]:
        """The entries that would change the reply, but that nybble cannot apply. An unknown key is taken to be one."""
        idle = _APPLIED | _HARMLESS | (set() if settings["temperature"] else set(_FILTERS))
        if settings["repetition_penalty"] == 1:
            idle.add("penalty_last_n")
        length = self.values.get("max_length")
        if "max_new_tokens" in {*self.values, *_given(chosen)} or (isinstance(length, int) and length >= max_positions):
            idle.add("max_length")
        return {key: value for key, value in self.values.items() if key not in idle and _is_on(key, value)}


def checked_settings(values: Mapping[str, Any], max_tokens: int, seed: int | None) -> Keywords:
    values = _given(values)
    top_k = integer("top_k", values.get("top_k", 0), 0) or None
    sampling = arguments.sampling(sys.maxsize, {**values, "top_k": top_k, "seed": seed})
    return {
        "max_tokens": integer("max_new_tokens", values.get("max_new_tokens", max_tokens), 1),
        "stop": arguments.stop_strings(values.get("stop_strings")),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "seed": sampling.seed,
    }


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _is_on(key: str, value: object) -> bool:
    if key.startswith("_"):  # transformers' own records
        return False
    return key.endswith("_token_id") or (bool(value) and value != _UNAPPLIED.get(key))  # 0 is a token like any other


def _from_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """llama.cpp's converter copies these from generation_config.json, but not do_sample: llama.cpp always samples."""
    values = {key.removeprefix(_GGUF_PREFIX): metadata[key] for key in metadata if key.startswith(_GGUF_PREFIX)}
    values |= {name: values.pop(stored) for name, stored in _GGUF_NAMES.items() if stored in values}
    if values.get("penalty_last_n") == 0:  # the penalty then covers no token
        values.pop("repetition_penalty", None)
    return values | {"do_sample": any(key in values for key in ("temperature", "top_k", "top_p"))}
