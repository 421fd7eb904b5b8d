"""Models with mHC's residual streams, whose checkpoints name their tensors otherwise than transformers' modules do."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

from nybble.layers import EACH, Architecture, Experts, Layer, Mlp, Norm, Tensor
from nybble.layers.mhc import Connection, WithMhc
from nybble.layers.transformer import Mixer
from nybble.models.decoder import Decoder

_MIXING = ("fn", "base", "scale")
_STORED_MIXING = (r"(attn|ffn)_hc\.", r"hc_\1_")


@dataclass(frozen=True)
class MhcDecoder(Decoder):
    """It is asked for tensors by the names of transformers' modules, and finds them under those or as stored."""

    renames: Sequence[tuple[str, str]] = ()  # patterns and their replacements, one after the other

    @classmethod
    def of(cls, decoder: Decoder, renames: Sequence[tuple[str, str]] = ()) -> "MhcDecoder":
        values = {field.name: getattr(decoder, field.name) for field in fields(decoder)}
        return cls(**values, renames=(_STORED_MIXING, *renames))

    def has(self, name: str) -> bool:
        return super().has(self._spelled(name))

    def tensor(self, name: str, *shape: int) -> Tensor:
        return super().tensor(self._spelled(name), *shape)

    def _spelled(self, name: str) -> str:
        """transformers saves some names halfway between the two."""
        spellings = [name]
        for pattern, replacement in self.renames:
            spellings.append(re.sub(pattern, replacement, spellings[-1]))
        found = (each for each in reversed(spellings) if self.prefix + each.replace(EACH, ".0.") in self.names)
        return next(found, name if self.prefix + "layers.0.attn_hc.fn" in self.names else spellings[-1])

    def with_streams(self, blocks: Iterable[tuple[Mixer, Mlp | Experts]], last_mix: str | None = None) -> Architecture:
        """`last_mix` starts the names of the weights that merge the streams. Without it they end in their mean."""
        streams, width = self.config.size("hc_mult", 4, limit=8), self.hidden
        iterations, eps = self.config.size("hc_sinkhorn_iters", 20, limit=1000), self.config.positive("hc_eps", 1e-6)

        def connection(norm: Norm, at: str | None, rows: int = streams * (streams + 2), scales: int = 3) -> Connection:
            shapes = zip(_MIXING, [(rows, streams * width), (rows,), (scales,)], strict=True)
            mixing = tuple(self.tensor(at + name, *shape) for name, shape in shapes) if at else ()
            return Connection(
                norm.weight,
                norm.eps,
                mixing=mixing,
                streams=streams,
                iterations=iterations,
                sinkhorn_eps=eps if at else 0,
            )

        def layer(at: str, mixer: Mixer, mlp: Mlp | Experts) -> Layer:
            first = connection(self.norm(f"{at}.input_layernorm"), f"{at}.attn_hc.")
            return Layer(first, mixer, connection(self.norm(f"{at}.post_attention_layernorm"), f"{at}.ffn_hc."), mlp)

        plain = self.stack(layer(f"layers.{i}", *block) for i, block in enumerate(blocks))
        last = connection(plain.final_norm, last_mix, streams, 1)
        return WithMhc(plain.embedding, plain.layers, last, plain.head, plain.max_positions, streams=streams)


def group_size(name: str, ratio: int) -> int:
    """A page of 64 tokens holds whole groups, or a group whole pages."""
    if 64 % ratio and ratio % 64:
        raise ValueError(f"{name} is {ratio}, but must divide 64 or be a multiple of it")
    return ratio
