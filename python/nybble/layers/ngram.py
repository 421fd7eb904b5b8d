"""The n-gram layer of Qwen3.8-Flash-Next: embeddings of each token's last few n-grams, from a table on the disk."""

from dataclasses import dataclass

from nybble.frameworks import Array
from nybble.layers.batch import Batch, Cache
from nybble.layers.delta_net import convolved
from nybble.layers.gated_streams import GatedStreams, WithGatedStreams
from nybble.layers.ngram_lookup import Lookup
from nybble.layers.norm import Norm, Residual
from nybble.layers.parameters import Linear, Tensor, Vector
from nybble.layers.transformer import Layer, find
from nybble.ops.ngram_gate import ngram_gate
from nybble.ops.norms import sandwich_norm


@dataclass
class NgramEmbedding:
    """The table and its hash are no `Tensor`s, since they are not loaded. Loading opens them as a `lookup`."""

    module: str  # the beginning of their names
    order: int  # of the longest n-gram
    heads: int
    width: int  # of a head's row
    eos: int

    def open(self, lookup: Lookup) -> None:
        self.lookup = lookup

    def request(self, batch: Batch) -> None:
        self.lookup.request(batch.tokens, batch.offsets, batch.history)

    def __call__(self, batch: Batch) -> Array:
        return self.lookup.rows(batch.tokens, batch.offsets, batch.history, batch.dtype)


@dataclass(kw_only=True)
class NgramLayer(Layer):
    """Before the usual two blocks, each stream gains the embedding's gated value, and a dilated convolution of that."""

    embedding: NgramEmbedding
    key: Tensor  # [streams * hidden, heads * width]
    value: Tensor
    norms: tuple[Norm, ...]  # of the keys, the streams and the gated values; the op adds one to their weights
    conv: Tensor  # [streams * hidden, 1, taps]

    def __post_init__(self) -> None:
        conv = self.conv
        self.in_proj, self.taps = Linear(self.key, self.value), Vector(lambda read: read(conv)[:, 0].copy())
        self.conv_state = Cache("state", (conv.shape[0], (conv.shape[2] - 1) * self.embedding.order))

    def __call__(self, residual: Residual, batch: Batch) -> None:
        assert isinstance(residual, GatedStreams)
        self._add_ngrams(residual, batch)
        super().__call__(residual, batch)

    def _add_ngrams(self, streams: GatedStreams, batch: Batch) -> None:
        shape, (y, logits) = streams.stream.shape, streams.take_branch()
        key, value = self.in_proj.split(self.in_proj(self.embedding(batch)))
        weights, eps = [norm.scales.array for norm in self.norms], self.norms[0].eps
        x, streams.stream = ngram_gate(streams.stream, key.reshape(*shape), value, weights, y=y, logits=logits, eps=eps)
        x = convolved(x.reshape(len(x), -1), self.taps, self.conv_state, batch, dilation=self.embedding.order)
        sandwich_norm(x.reshape(*shape), streams.stream)


@dataclass
class WithNgrams(WithGatedStreams):
    def prepared(self, batch: Batch) -> Batch:
        for embedding in find(NgramEmbedding, self):
            embedding.request(batch)
        return batch
