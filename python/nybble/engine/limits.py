"""The sizes that the ops take on a GPU, checked before any weight is read and named as a config does."""

from nybble.layers import Architecture, Attention, DeltaNet, Experts, Kda, LatentAttention, find
from nybble.layers.compressed import CompressedAttention, LightningIndexer
from nybble.layers.ngram import NgramLayer
from nybble.layers.sparse_attention import SparseAttention


def check_gpu_limits(architecture: Architecture) -> None:
    for mlp in find(Experts, architecture):
        _need("num_experts_per_tok", mlp.router.top_k, 32)
        _need("n_group", mlp.router.groups, 32)
    for attention in find(Attention, architecture):
        _need("head_dim", attention.head_dim, 512, multiple=8)
    for attention in find(SparseAttention, architecture):
        _need("head_dim", attention.head_dim, 256, multiple=8)
        _need("indexer_head_dim", attention.indexer.head_dim, 256, multiple=8)
        _need("indexer_n_heads", attention.indexer.heads, 64)
    for layer in find(NgramLayer, architecture):
        _need("(ple_conv_kernel_size - 1) * ngram_size", layer.conv_state.shape[1], 32)
    for mixer in find(DeltaNet, architecture):
        _need("linear_key_head_dim", mixer.key_dim, 128)
        _need("linear_conv_kernel_dim", mixer.conv.shape[2], 4)
    for latent in find(LatentAttention, architecture):
        _need("kv_lora_rank", latent.rank, 512)
        _need("kv_lora_rank + qk_rope_head_dim", latent.down.shape[0], 576)
    for compressed in find(CompressedAttention, architecture):
        _need("head_dim", compressed.head_dim, 512)
    for indexer in find(LightningIndexer, architecture):
        _need("index_head_dim", indexer.compressor.dim, 256)
        _need("index_n_heads", indexer.head_weights.shape[0], 64)
    for kda in find(Kda, architecture):
        _need("linear_head_dim", kda.head_dim, 128)
        _need("linear_conv_kernel_dim", kda.convs[0].shape[2], 4)


def _need(name: str, size: int, most: int, multiple: int = 1) -> None:
    if size % multiple or size > most:
        rule = f"at most {most}" if multiple == 1 else f"a multiple of {multiple} up to {most}"
        raise ValueError(f"{name} is {size}, but on a GPU it must be {rule}")
