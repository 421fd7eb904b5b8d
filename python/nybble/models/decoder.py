"""The parts that the supported architectures share, under their usual names."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from nybble.layers import Architecture, Attention, Experts, Layer, Mlp, Norm, Rotary, Tensor
from nybble.layers.transformer import Mixer
from nybble.models import rotary
from nybble.models.config import Config

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
NESTED_PREFIX = "language_model.model."  # of a causal LM within a multimodal model, whose head lies beside it
MTP_PREFIX = "mtp."
FULL, SLIDING = "full_attention", "sliding_attention"


def head_beside(embedding: str) -> str:
    return f"language_model.{HEAD}" if embedding == NESTED_PREFIX + EMBEDDING else HEAD


def refuse_unsupported(config: Config) -> None:
    """Options that would change the arithmetic of any architecture, unless this one has honoured them."""
    config.refuse("biases here", "attention_bias", "mlp_bias", "lm_head_bias")
    config.refuse("sliding windows in this architecture", "use_sliding_window", "interleaved_sliding_window")
    if "use_sliding_window" not in config:
        config.refuse("sliding windows in this architecture", "sliding_window")
    config.refuse("capped activations here", "attn_logit_softcapping", "final_logit_softcapping", "clip_qkv")
    config.refuse("chunked attention", "attention_chunk_size", "dual_chunk_attention_config")
    config.refuse("rotation of adjacent pairs", "rope_interleaved")
    config.refuse("settings that vary by layer", "per_layer_config")
    config.refuse("attention to later tokens", "use_bidirectional_attention")
    config.refuse("experts in this architecture", "num_experts", "num_local_experts", "n_routed_experts")
    config.refuse_unless("hidden_act", "silu", "swish")
    config.choice("is_causal", True)


@dataclass(frozen=True)
class Decoder:
    config: Config
    prefix: str
    tied: bool | None  # None where the config does not say
    names: Container[str]  # of the checkpoint's tensors
    norm_offset: float = 0.0
    activation: str = "swiglu"
    _rotaries: dict[Rotary, Rotary] = field(default_factory=dict)

    def with_defaults(self, **defaults: object) -> Self:
        """Those of the architecture's config class in transformers."""
        return replace(self, config=self.config.with_defaults(**defaults))

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    @property
    def depth(self) -> int:
        return self.config.size("num_hidden_layers", limit=1024)

    @property
    def head_dim(self) -> int:
        return self.config.size("head_dim", self.hidden // self.config.size("num_attention_heads"), limit=4096)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.names

    def tensor(self, name: str, *shape: int) -> Tensor:
        return Tensor(self.prefix + name, shape)

    def norm(self, name: str, width: int | None = None) -> Norm:
        eps = self.config.positive("rms_norm_eps", 1e-6, limit=1)
        return Norm(self.tensor(f"{name}.weight", width or self.hidden), eps, self.norm_offset)

    def layer_types(self, *others: str, interval: int = 1) -> list[str]:
        """By default every `interval`th layer has full attention, and the rest are of the first of the `others`."""
        pattern = [others[0] if (i + 1) % interval else FULL for i in range(self.depth)]
        return self.config.choices("layer_types", pattern, FULL, *others)

    def window(self, layer_type: str = SLIDING) -> int | None:
        """None for full attention, and for a window that is null or that no sequence could fill."""
        stated = self.config.size("sliding_window", limit=1 << 30) if self.config.get("sliding_window", 0) else None
        return stated if stated and layer_type == SLIDING and stated < rotary.max_positions(self.config) else None

    def rotary(self, *, partial: bool = False) -> Rotary:
        return rotary.describe(self.config, rotary.settings(self.config), self.head_dim, partial=partial)

    def attention(
        self,
        layer: int,
        rotary: Rotary | None = None,
        *,
        scale: float | None = None,
        window: int | None = None,
        normed: bool = False,
        gated: bool = False,
        biased: str | None = None,
    ) -> Attention:
        """`biased` has the letters of the projections with a bias: by default "qkvo", if `attention_bias` is set."""
        at, hidden, head_dim = f"layers.{layer}.self_attn", self.hidden, self.head_dim
        heads, kv_heads = self.config.heads("num_attention_heads", "num_key_value_heads")
        rows = {"q": heads * head_dim * (2 if gated else 1), "k": kv_heads * head_dim, "v": kv_heads * head_dim}
        biased = "qkvo" * self.config.flag("attention_bias") if biased is None else biased
        rotary, scale = rotary or self.rotary(), scale or head_dim**-0.5
        if 2 * len(rotary.frequencies) == head_dim:  # scaling whole queries and keys is scaling their scores
            rotary, scale = replace(rotary, scale=1.0), scale * rotary.scale**2
        return Attention(
            qkv=tuple(self.tensor(f"{at}.{name}_proj.weight", rows[name], hidden) for name in rows),
            output=self.tensor(f"{at}.o_proj.weight", hidden, heads * head_dim),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=scale,
            rotary=self._rotaries.setdefault(rotary, rotary),  # so that the layers share its table
            query_norm=self.norm(f"{at}.q_norm", head_dim) if normed else None,
            key_norm=self.norm(f"{at}.k_norm", head_dim) if normed else None,
            gated=gated,
            window=window,
            qkv_biases=tuple(self.tensor(f"{at}.{name}_proj.bias", rows[name]) for name in rows if name in biased),
            output_bias=self.tensor(f"{at}.o_proj.bias", hidden) if "o" in biased else None,
        )

    def normed_across_heads(self, layer: int, mixer: Attention) -> Attention:
        """With one norm for all queries of a token, and one for all keys."""
        at = f"layers.{layer}.self_attn"
        return replace(
            mixer,
            query_norm=self.norm(f"{at}.q_norm", mixer.heads * mixer.head_dim),
            key_norm=self.norm(f"{at}.k_norm", mixer.kv_heads * mixer.head_dim),
            norms_span_heads=True,
        )

    def mlp(self, at: str, width: int | None = None) -> Mlp:
        width = width or self.config.size("intermediate_size")
        gate_up = tuple(self.tensor(f"{at}.{name}_proj.weight", width, self.hidden) for name in ("gate", "up"))
        return Mlp(gate_up, self.tensor(f"{at}.down_proj.weight", self.hidden, width), self.activation)

    def layer(self, index: int, mixer: Mixer, mlp: Mlp | Experts | None = None) -> Layer:
        """With a norm before each half, and by default a dense MLP."""
        at = f"layers.{index}"
        norms = self.norm(f"{at}.input_layernorm"), self.norm(f"{at}.post_attention_layernorm")
        return Layer(norms[0], mixer, norms[1], mlp or self.mlp(f"{at}.mlp"))

    def assemble(self, mixers: Iterable[Mixer], mlp: Callable[[int], Mlp | Experts] | None = None) -> Architecture:
        """The model whose layers have these mixers, and dense MLPs unless `mlp` gives each layer's."""
        return self.stack(self.layer(i, mixer, mlp(i) if mlp else None) for i, mixer in enumerate(mixers))

    def stack(self, layers: Iterable[Layer]) -> Architecture:
        embedding = self.tensor(EMBEDDING, self.config.size("vocab_size", limit=1 << 24), self.hidden)
        tied = self.config.flag("tie_word_embeddings") if self.tied is None else self.tied
        return Architecture(
            embedding=embedding,
            layers=tuple(layers),
            final_norm=self.norm("norm"),
            head=embedding if tied else Tensor(head_beside(embedding.name), embedding.shape),
            max_positions=rotary.max_positions(self.config),
        )
