"""Mixtures of experts, under the names of each way in which checkpoints store them."""

from nybble.layers import EACH, Experts, Router
from nybble.models.decoder import Decoder

_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")


def count(decoder: Decoder) -> int:
    """Re-saving a config can change one spelling to another."""
    config = decoder.config
    experts = config.size(next((key for key in _COUNTS if key in config), _COUNTS[-1]), limit=4096)
    for key in _COUNTS:
        config.choice(key, experts)
    return experts


def block_of(decoder: Decoder, layer: int) -> str:
    """In a model whose block transformers renames when it saves it."""
    return f"layers.{layer}.{'mlp' if decoder.has(f'layers.{layer}.mlp.gate.weight') else 'block_sparse_moe'}"


def router(decoder: Decoder, name: str, top_k: str = "num_experts_per_tok") -> Router:
    """The plain one: a softmax over the selected logits."""
    experts = count(decoder)
    return Router(decoder.tensor(f"{name}.weight", experts, decoder.hidden), decoder.config.size(top_k, limit=experts))


def describe(decoder: Decoder, at: str, router: Router, width: int) -> Experts:
    """The block `at`. Its tensors' names tell the form, which by default is that of transformers' own parameters."""
    experts, hidden = router.weight.shape
    if decoder.has(f"{at}.input_linear.weight"):
        names = ["input_linear.weight", "output_linear.weight"]
    elif decoder.has(f"{at}.experts.0.gate_proj.weight"):
        names = [f"experts{EACH}{part}_proj.weight" for part in ("gate", "up", "down")]
    elif decoder.has(f"{at}.experts.0.w1.weight"):
        names = [f"experts{EACH}{part}.weight" for part in ("w1", "w3", "w2")]
    elif decoder.has(f"{at}.experts.gate_proj"):
        names = [f"experts.{part}_proj" for part in ("gate", "up", "down")]
    else:
        names = ["experts.gate_up_proj", "experts.down_proj"]
    *gate_up, down = names
    return Experts(
        router=router,
        gate_up=tuple(decoder.tensor(f"{at}.{name}", experts, 2 * width // len(gate_up), hidden) for name in gate_up),
        down=decoder.tensor(f"{at}.{down}", experts, hidden, width),
        activation=decoder.activation,
    )
