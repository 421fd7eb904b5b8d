"""From the metadata of a GGUF file back to config.json. It is checked here, so that errors name the file's keys."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from nybble._checks import show
from nybble.checkpoint.tensors import naming
from nybble.models.config import Config
from nybble.models.decoder import FULL, SLIDING

if TYPE_CHECKING:
    from nybble.checkpoint.gguf import Gguf

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
DIVISORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"

Settings = dict[str, Any]


class GgufKeys(Config):
    """The architecture's own keys, and the groups of settings that several architectures have."""

    def __init__(self, file: "Gguf", kind: str) -> None:
        if file.metadata.get("general.type") == "adapter":
            raise ValueError(f"{file.path} is an adapter, which nybble does not apply; merge it with llama-export-lora")
        if rotation := next((key for key in file.metadata if key.startswith("prism.hadamard.")), None):
            raise ValueError(f"{file.path} has the key {show(rotation)}, but nybble does not rotate activations")
        keys = {key.removeprefix(f"{kind}."): file.metadata[key] for key in file.metadata if key.startswith(f"{kind}.")}
        if "norm_top_k_prob" in keys:  # Ollama's name
            keys["expert_weights_norm"] = keys["norm_top_k_prob"]
        super().__init__(keys, kind)
        self.file, self.blocks = file, self.size("block_count", limit=1024)
        self.depth = self.blocks - self.count("nextn_predict_layers", self.blocks - 1)
        self.hidden, self.query_heads = self.size("embedding_length"), self.uniform("attention.head_count")
        self.head_dim = self.size("attention.key_length", self.hidden // self.query_heads, limit=4096)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.file:
            raise ValueError(f"{self.file.path} has no tensor {name}, which the model needs")
        return self.file.shape(name)

    def has(self, name: str) -> bool:
        """Whether any layer has this tensor."""
        return any(f"blk.{i}.{name}" in self.file for i in range(self.depth))

    def by_layer(self, key: str) -> list[int]:
        sizes = self.get(key)
        return list(sizes[: self.depth]) if isinstance(sizes, list) else [self.size(key)] * self.depth

    def uniform(self, key: str) -> int:
        """A size may be listed by layer, with 0 for the layers that lack such a part."""
        first, *others = [size for size in self.by_layer(key) if size] or [0]
        if any(size != first for size in others):
            raise ValueError(f"{self.name}.{key} is {show(self.get(key))}, but nybble needs one size for all layers")
        return Config({key: first}, self.name).size(key)

    def completed(self, own: Settings) -> Settings:
        """With the usual settings, where the architecture has not given its `own`."""
        self.refuse_unless("attention.value_length", self.head_dim)
        self.choice("attention.causal", True)
        usual: Settings = {
            "vocab_size": math.prod(self.shape(EMBEDDING)[:-1]),
            "tie_word_embeddings": HEAD not in self.file,
            "hidden_size": self.hidden,
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.query_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.size("context_length", limit=1 << 30),
            "rms_norm_eps": self.positive("attention.layer_norm_rms_epsilon", limit=1),
            "attention_bias": self.has("attn_q.bias") or self.has("attn_qkv.bias"),
        }
        for setting, key in (
            ("num_key_value_heads", "attention.head_count_kv"),
            ("intermediate_size", "feed_forward_length"),
        ):
            if setting not in own and self.get(key, 0):
                usual[setting] = self.uniform(key)
        usual |= {} if "rope_parameters" in own else {"rope_parameters": self.rope()}
        self._refuse_unread()
        return usual | own

    def rope(self, *, partial: bool = False) -> Settings:
        """A file keeps Llama 3's scaling as a divisor for each frequency, which is LongRoPE with one list."""
        key = "rope.dimension_count"
        width = self.size(key, self.head_dim, limit=self.head_dim) if partial else self.choice(key, self.head_dim)
        rope: Settings = {"rope_theta": self.positive("rope.freq_base", 10_000, low=1)}
        if partial:  # rounded up, since the share is multiplied out again and then cut to an integer
            rope["partial_rotary_factor"] = math.nextafter(width / self.head_dim, 1)
        kind = self.choice("rope.scaling.type", "linear", "none", "yarn", "longrope")
        key = "rope.scaling.factor" if "rope.scaling.factor" in self else "rope.scale_linear"
        factor = self.positive(key) if self.get(key, 0) and kind != "none" else 1
        lists = [self._divisors(name, width // 2) for name in DIVISORS if name in self.file]
        key_of_scale = "rope.scaling.attn_factor"
        scale = self.positive(key_of_scale, 1) if len(lists) > 1 else self.choice(key_of_scale, 1)
        if lists:
            if factor != 1:
                raise ValueError(f"{self.name}.{key} is {factor:g}, but nybble cannot add that to {DIVISORS[0]}")
            rope |= {"rope_type": "longrope", "short_factor": lists[0], "long_factor": lists[-1]}
            return rope | {"attention_factor": scale} | (self._original() if len(lists) > 1 else {})
        if kind == "longrope":
            raise ValueError(f"{self.name}.rope.scaling.type is 'longrope', but there is no tensor {DIVISORS[-1]}")
        return rope | (self._yarn() if kind == "yarn" else {"rope_type": "linear", "factor": factor})

    def windows(self, interval: int, theta: float | None = None) -> Settings:
        """The layers that slide have no scaling. `interval` and their `theta` are defaults."""
        rope, pattern = self.rope(), self.get("attention.sliding_window_pattern", interval)
        if not isinstance(pattern, list):
            interval = self.size("attention.sliding_window_pattern", interval)
            pattern = [(i + 1) % interval for i in range(self.depth)]
        window = self.count("attention.sliding_window", 1 << 30)
        local = {"rope_theta": self.positive("rope.freq_base_swa", theta or rope["rope_theta"], low=1)}
        return {
            "sliding_window": window or None,
            "layer_types": [SLIDING if slides and window else FULL for slides in pattern],
            "rope_parameters": {FULL: rope, SLIDING: local},
        }

    def experts(self, *, renormalized: bool = True) -> Settings:
        """With a softmax. If they are always `renormalized`, the file must not say otherwise."""
        experts = self.size("expert_count", limit=4096)
        if renormalized:
            self.choice("expert_weights_norm", True)
        return {
            "num_experts": experts,
            "num_experts_per_tok": self.size("expert_used_count", limit=experts),
            "norm_topk_prob": self.flag("expert_weights_norm", True),
            "moe_intermediate_size": self.get("expert_feed_forward_length", 0) or None,
        }

    def _original(self) -> Settings:
        return {"original_max_position_embeddings": self.size("rope.scaling.original_context_length", limit=1 << 30)}

    def _yarn(self) -> Settings:
        self.choice("rope.scaling.yarn_ext_factor", 1)
        names = {"attention_factor": "attn_factor", "mscale_all_dim": "log_multiplier"}
        names |= {name: name for name in ("beta_fast", "beta_slow", "truncate")}
        keys = {setting: f"rope.scaling.yarn_{name}" for setting, name in names.items()}
        given = {setting: self.get(key) for setting, key in keys.items() if key in self}
        return {
            "rope_type": "yarn",
            "factor": self.positive("rope.scaling.factor"),
            "mscale": 1,
            **self._original(),
            **given,
        }

    def _divisors(self, name: str, count: int) -> list[float]:
        if (shape := self.shape(name)) != (count,):
            raise ValueError(f"tensor {name} has shape {list(shape)}, but the file's metadata needs [{count}]")
        with naming(name):
            divisors = np.asarray(self.file[name], np.float32)
            if not (divisors > 0).all():
                raise ValueError(f"it holds {divisors.min():g}, but its values divide frequencies and must be positive")
        return list(map(float, divisors))

    def _refuse_unread(self) -> None:
        self.refuse("sliding windows in this architecture", "attention.sliding_window")
        self.refuse(
            "capped activations here", "attention.clamp_kqv", "attn_logit_softcapping", "final_logit_softcapping"
        )
        self.refuse("linear biases of attention", "attention.max_alibi_bias")
        self.refuse("experts in this architecture", "expert_count")
        self.refuse("other multipliers", "attention.scale", "embedding_scale", "residual_scale", "logit_scale")
        self.refuse("it in this architecture", "attention.temperature_scale", "attention.rope_pattern")
        self.refuse("Ollama's own form of this architecture, which leaves out its scaling", "rope.global.freq_base")
        self.refuse_unless("expert_gating_func", 1)  # softmax
        self.refuse_unless("expert_weights_scale", 1, 0)
        self.refuse_unless("expert_group_count", 1, 0)
