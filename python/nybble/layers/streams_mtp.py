"""The MTP head of Qwen4-MoE and Qwen3.8-Flash-Next, which goes on from all of the model's residual streams."""

from dataclasses import dataclass

from nybble.frameworks import Array
from nybble.layers.batch import Batch
from nybble.layers.gated_streams import GatedStreams, as_rows
from nybble.layers.mtp import Mtp
from nybble.layers.norm import Norm, Residual, repeated
from nybble.layers.parameters import Linear, Tensor
from nybble.layers.transformer import Architecture
from nybble.ops.norms import rms_norm, sandwich_norm


@dataclass
class StreamsMtp(Mtp):
    """Each stream is normalized and goes through the square `projection`, and then gains the projected embedding.

    The streams are taken before their last mix, so the `norm` that the calls are given is not used.
    """

    embedding_projection: Tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        self.fc_embedding = Linear(self.embedding_projection)

    def __call__(self, model: Architecture, hidden: Array, norm: Norm, batch: Batch) -> tuple[Array, Array]:
        logits, streams = super().__call__(model, hidden, norm, batch)
        return logits, as_rows(streams)

    def _start(self, model: Architecture, hidden: Array, norm: Norm, batch: Batch) -> Residual:
        hidden, eps = hidden.reshape(len(hidden), model.streams, -1), self.hidden_norm.eps
        x, scales = rms_norm(hidden, eps=eps, out_dtype=batch.dtype), self.hidden_norm.scales.array
        for i in range(model.streams):  # again, since each has weights of its own
            rms_norm(hidden[:, i], scales.reshape(model.streams, -1)[i], eps=eps, out=x[:, i])
        streams = self.fc(x)
        embedded = self.fc_embedding(self.embedding_norm(model.embedded(batch, batch.dtype)))
        sandwich_norm(repeated(embedded, model.streams), streams)
        return GatedStreams(streams, batch)
