"""The parts that all supported architectures share, under their usual names."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from nybble.layers import Architecture, Attention, DeltaNet, Experts, Layer, Mlp, Norm, Tensor
from nybble.models import rotary
from nybble.models.config import Config

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"


def refuse_unsupported(config: Config) -> None:
    """Options that would change the arithmetic of any architecture."""
    config.refuse("biases", "attention_bias", "mlp_bias")
    config.refuse("sliding windows", "use_sliding_window")
    if "use_sliding_window" not in config:
        config.refuse("sliding windows", "sliding_window")
    config.refuse("capped activations", "attn_logit_softcapping", "final_logit_softcapping", "clip_qkv")
    config.refuse("chunked attention", "attention_chunk_size", "dual_chunk_attention_config")
    config.refuse("rotation of adjacent pairs", "rope_interleaved")
    config.refuse("settings that vary by layer", "per_layer_config")
    config.choice("hidden_act", "silu", "swish")
    config.choice("is_causal", True)


@dataclass(frozen=True)
class Decoder:
    config: Config
    prefix: str
    tied: bool
    names: Collection[str]  # of the checkpoint's tensors
    norm_offset: float = 0.0

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    @property
    def depth(self) -> int:
        return self.config.size("num_hidden_layers", limit=1024)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.names

    def tensor(self, name: str, *shape: int) -> Tensor:
        return Tensor(self.prefix + name, shape)

    def norm(self, name: str, width: int) -> Norm:
        eps = self.config.positive("rms_norm_eps", 1e-6, limit=1)
        return Norm(self.tensor(f"{name}.weight", width), eps, self.norm_offset)

    def layer_types(self, default: list[str] | None = None, *others: str) -> list[str]:
        return self.config.choices("layer_types", default or ["full_attention"] * self.depth, "full_attention", *others)

    def attention(
        self,
        layer: int,
        *,
        head_dim: int,
        normed: bool = False,
        gated: bool = False,
        rotated: float | None = None,
        theta: float = 1e4,
    ) -> Attention:
        """`head_dim`, the `rotated` share of it and `theta` are defaults, which the config overrides."""
        at = f"layers.{layer}.self_attn"
        heads, kv_heads = self.config.heads("num_attention_heads", "num_key_value_heads")
        head_dim = self.config.size("head_dim", head_dim, limit=4096)
        return Attention(
            query=self.tensor(f"{at}.q_proj.weight", heads * head_dim * (2 if gated else 1), self.hidden),
            key=self.tensor(f"{at}.k_proj.weight", kv_heads * head_dim, self.hidden),
            value=self.tensor(f"{at}.v_proj.weight", kv_heads * head_dim, self.hidden),
            output=self.tensor(f"{at}.o_proj.weight", self.hidden, heads * head_dim),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            frequencies=rotary.frequencies(self.config, head_dim, theta, partial=rotated),
            query_norm=self.norm(f"{at}.q_norm", head_dim) if normed else None,
            key_norm=self.norm(f"{at}.k_norm", head_dim) if normed else None,
            gated=gated,
        )

    def mlp(self, at: str, width_key: str = "intermediate_size") -> Mlp:
        width = self.config.size(width_key)
        return Mlp(
            gate=self.tensor(f"{at}.gate_proj.weight", width, self.hidden),
            up=self.tensor(f"{at}.up_proj.weight", width, self.hidden),
            down=self.tensor(f"{at}.down_proj.weight", self.hidden, width),
        )

    def assemble(
        self,
        mixers: Iterable[Attention | DeltaNet],
        mlp: Callable[[int], Mlp | Experts] | None = None,
        *,
        max_positions: int,
    ) -> Architecture:
        """The model whose layers have these mixers, and dense MLPs unless `mlp` gives each layer's.

        `max_positions` is the architecture's default.
        """
        if mlp is None:
            self.config.refuse("experts in this architecture", "num_experts", "num_local_experts", "n_routed_experts")
            mlp = self._dense
        embedding = self.tensor(EMBEDDING, self.config.size("vocab_size", limit=1 << 24), self.hidden)
        return Architecture(
            embedding=embedding,
            layers=tuple(self._layer(f"layers.{i}", mixer, mlp(i)) for i, mixer in enumerate(mixers)),
            final_norm=self.norm("norm", self.hidden),
            head=embedding if self.tied else Tensor(HEAD, embedding.shape),
            max_positions=self.config.size("max_position_embeddings", max_positions, limit=1 << 30),
        )

    def _dense(self, layer: int) -> Mlp:
        return self.mlp(f"layers.{layer}.mlp")

    def _layer(self, at: str, mixer: Attention | DeltaNet, mlp: Mlp | Experts) -> Layer:
        return Layer(
            mixer_norm=self.norm(f"{at}.input_layernorm", self.hidden),
            mixer=mixer,
            mlp_norm=self.norm(f"{at}.post_attention_layernorm", self.hidden),
            mlp=mlp,
        )
