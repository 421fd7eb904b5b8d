"""The multi-token prediction (MTP) head: one more layer, which guesses the token after the next."""

from dataclasses import dataclass

from nybble.frameworks import Array
from nybble.layers.attention import Attention
from nybble.layers.batch import Batch
from nybble.layers.latent import LatentAttention
from nybble.layers.norm import Norm, Residual
from nybble.layers.parameters import TILE_ROWS, Linear, Tensor
from nybble.layers.transformer import Architecture, Layer
from nybble.ops.gather import gather_rows
from nybble.ops.norms import sandwich_norm

# A tokenizer numbers its tokens from the commonest on, and adds the special ones at the end.
_COMMON_TOKENS, _LAST_TOKENS = 32768, 1320


@dataclass
class Mtp:
    """It shares the model's embedding and head, and has a KV cache of its own.

    A row pairs a position's `hidden` state with the token after it, which is in the batch. That state is a float32
    residual stream before its last `norm`: the model's with `final_norm`, or for a further draft this head's own.
    """

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Tensor  # [hidden, 2 * hidden], the embedding's columns first
    layer: Layer
    norm: Norm

    def __post_init__(self) -> None:
        self.fc = Linear(self.projection)

    def __call__(self, model: Architecture, hidden: Array, norm: Norm, batch: Batch) -> tuple[Array, Array]:
        """The float32 logits of the batch's `outputs` over the `draft_vocabulary`, and the stream of every row."""
        residual = self._start(model, hidden, norm, batch)
        self.layer(residual, batch)
        x = gather_rows(residual.normalized(self.norm), batch.outputs)
        return model.lm_head.only(draft_vocabulary(model.vocab_size))(x, "float32"), residual.stream

    def fill_cache(self, model: Architecture, hidden: Array, norm: Norm, batch: Batch) -> None:
        """Only the rows' keys and values."""
        mixer = self.layer.mixer
        assert isinstance(mixer, Attention | LatentAttention)
        mixer.remember(self._start(model, hidden, norm, batch).normalized(self.layer.mixer_norm), batch)

    def _start(self, model: Architecture, hidden: Array, norm: Norm, batch: Batch) -> Residual:
        """No op concatenates, so each normalized half is added to its columns of an array of zeros."""
        joined, width = gather_rows(self.fc.weight, batch.tokens, scale=0, out_dtype=batch.dtype), model.hidden_size
        for x, own_norm, half in (
            (model.embedded(batch, "float32"), self.embedding_norm, joined[:, :width]),
            (norm(hidden), self.hidden_norm, joined[:, width:]),
        ):
            sandwich_norm(x, half, post_weight=own_norm.scales.array, eps=own_norm.eps)
        return Residual(self.fc(joined, "float32"), 1.0, batch.dtype, batch.wide_dtype)


def draft_vocabulary(vocab_size: int) -> list[range]:
    """The ids that the head may draft, since all rows of `lm_head` would be most of what a draft reads.

    Each range starts at a tile's first row, and ends at a tile's last or with the vocabulary.
    """
    last = (vocab_size - _LAST_TOKENS) // TILE_ROWS * TILE_ROWS
    return [range(_COMMON_TOKENS), range(last, vocab_size)] if last > _COMMON_TOKENS else [range(vocab_size)]
