"""Mixtures of experts, under the names of each way in which checkpoints store them."""

from nybble.layers import EACH, Experts
from nybble.models.decoder import Decoder


def count(decoder: Decoder) -> int:
    """Re-saving a config can change one spelling to the other."""
    config = decoder.config
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    experts = config.size(key, limit=4096)
    config.choice("num_experts", experts)
    return experts


def describe(decoder: Decoder, at: str, *, router: str, width: int, renormalize: bool = True) -> Experts:
    """The block `at`. Its tensors' names tell the form, which by default is that of transformers' own parameters."""
    experts, hidden = count(decoder), decoder.hidden
    if decoder.has(f"{at}.input_linear.weight"):
        names = ["input_linear.weight", "output_linear.weight"]
    elif decoder.has(f"{at}.experts.0.gate_proj.weight"):
        names = [f"experts{EACH}{part}_proj.weight" for part in ("gate", "up", "down")]
    elif decoder.has(f"{at}.experts.gate_proj"):
        names = [f"experts.{part}_proj" for part in ("gate", "up", "down")]
    else:
        names = ["experts.gate_up_proj", "experts.down_proj"]
    *gate_up, down = names
    return Experts(
        router=decoder.tensor(f"{at}.{router}.weight", experts, hidden),
        gate_up=tuple(decoder.tensor(f"{at}.{name}", experts, 2 * width // len(gate_up), hidden) for name in gate_up),
        down=decoder.tensor(f"{at}.{down}", experts, hidden, width),
        top_k=decoder.config.size("num_experts_per_tok", limit=experts),
        renormalize=renormalize,
    )
