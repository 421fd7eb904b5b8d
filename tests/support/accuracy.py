"""The GPU's accuracy bound: at most 1.5 times the error of transformers' own bf16, both against float32."""

import copy
from dataclasses import dataclass

import numpy as np
import torch

import nybble
from support.models import arrays_of, oracle_logits, random_model, random_tokens, relative_error


@dataclass
class Case:
    config: dict
    arrays: dict
    tokens: list
    logits: np.ndarray
    bf16_error: float
    worst_bf16_error: float  # at one position
    is_steady: bool  # it has no near ties between experts, and no DeltaNet, whose gated norm magnifies some errors

    @classmethod
    def of(cls, config, model, tokens, separated=False):
        exact = oracle_logits(model, tokens)
        theirs = oracle_logits(in_bf16(model), tokens)
        errors = relative_error(theirs, exact), max(map(relative_error, theirs, exact))
        is_hybrid = any("A_log" in name for name, _ in model.named_parameters())
        return cls(
            config, arrays_of(model), tokens, exact, *errors, (separated or not routers_of(model)) and not is_hybrid
        )

    @classmethod
    def random(cls, config, length, device="cpu"):
        return cls.of(config, random_model(config, device=device), random_tokens(config, length))

    @classmethod
    def separated(cls, config, length):
        model = random_model(config)
        return cls.of(config, model, tokens_without_near_ties(config, model, length), separated=True)

    def model(self, **options):
        return nybble.Model.from_arrays(self.config, self.arrays, device="cuda", **options)

    def check(self, logits):
        """Takes the logits of the first tokens, and returns their error."""
        expected = self.logits[: len(logits)]
        error = relative_error(logits, expected)
        assert error <= 1.5 * self.bf16_error
        # A fault at one position, such as the edge of a page, must not drown in the mean. Among thousands of positions
        # a few are ill-conditioned, for transformers too.
        most = max(8 * self.bf16_error, 1.5 * self.worst_bf16_error)
        most = min(most, 2 * self.worst_bf16_error) if self.is_steady else most
        assert max(map(relative_error, logits, expected)) <= most
        return error


def in_bf16(model):
    rounded = copy.deepcopy(model)
    for weight in rounded.parameters():  # not the buffers: transformers keeps the rotary frequencies in float32
        weight.data = weight.data.to(torch.bfloat16)
    return rounded


def routers_of(model):
    names = (name.removesuffix(".weight") for name, _ in model.named_parameters())
    kinds = ("mlp.gate", "router", "router.layer", "router.proj")
    return [model.get_submodule(name) for name in names if name.endswith(kinds)]


def tokens_without_near_ties(config, model, length, margin=0.06):
    """At each of them, every router's last selected logit leads the next by several times its error in bf16."""
    top_k = config.get("top_k_experts") or model.config.num_experts_per_tok
    gaps, rng = [], np.random.default_rng(0)

    def lead(keys, count):
        keys = keys.sort(descending=True).values
        return (keys[:, count - 1] - keys[:, count : count + 1].sum(1)).abs().numpy()

    def note(router, inputs):
        keys = torch.nn.functional.linear(inputs[0].reshape(length, -1), router.weight, getattr(router, "bias", None))
        if hasattr(router, "e_score_correction_bias"):  # a sigmoid's slope is at most a quarter
            keys = 4 * (keys.sigmoid() + router.e_score_correction_bias).reshape(length, router.num_group, -1)
            groups = keys.topk(2).values.sum(-1)
            gaps.append(lead(groups, router.topk_group))
            keys = keys.take_along_dim(groups.topk(router.topk_group).indices[..., None], 1).flatten(1)
        elif len(inputs) > 1:  # MiniMax hands its router the bias
            keys = 4 * (keys.sigmoid() + inputs[1])
        gaps.append(lead(keys, top_k))

    hooks = [router.register_forward_pre_hook(note) for router in routers_of(model)]
    tokens, close = np.zeros(length, int), np.ones(length, bool)
    while close.any():
        tokens[close] = rng.integers(config["vocab_size"], size=close.sum())
        gaps.clear()
        oracle_logits(model, tokens)
        close = np.min(gaps, axis=0) < margin
    for hook in hooks:
        hook.remove()
    return tokens.tolist()


class _Margins(torch.overrides.TorchFunctionMode):
    """Notes by how much the last of each token's top k leads the next, as a share of the spread of all scores."""

    def __init__(self, length):
        super().__init__()
        self.least = torch.full((length,), torch.inf)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.topk, torch.Tensor.topk):
            scores, k = args[0].reshape(len(self.least), -1), args[1] if len(args) > 1 else kwargs["k"]
            if k < args[0].shape[-1] == scores.shape[1]:
                best = scores.sort(descending=True).values
                margins = (best[:, k - 1] - best[:, k]) / scores[scores.isfinite()].std()
                self.least = self.least.fmin(margins)
        return function(*args, **kwargs or {})


def tokens_with_clear_choices(config, model, length, margin=0.06):
    """At each of them no router and no indexer is near a tie."""
    rng, tokens, close = np.random.default_rng(0), np.zeros(length, int), np.ones(length, bool)
    while close.any():
        tokens[close] = rng.integers(config["vocab_size"], size=close.sum())
        with _Margins(length) as margins:
            oracle_logits(model, tokens)
        close = (margins.least < margin).numpy()
    return tokens.tolist()


def tokens_that_rounding_spares(config, model, length):
    """A DeltaNet head's result sometimes nearly cancels, and its norm then magnifies any rounding many times over.

    These tokens have no such position, by the float32 model with noise of bf16's size on every linear layer.
    """
    rng, noise, tokens = (
        np.random.default_rng(0),
        torch.Generator().manual_seed(0),
        np.array(random_tokens(config, length)),
    )
    noisy = copy.deepcopy(model)
    for module in noisy.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, x, y: y * (1 + 2**-9 * torch.randn(y.shape, generator=noise)))
    while True:
        exact = oracle_logits(model, tokens)
        errors = np.mean([list(map(relative_error, oracle_logits(noisy, tokens), exact)) for _ in range(4)], axis=0)
        if not (fragile := errors > 6 * np.median(errors)).any():
            return tokens.tolist()
        tokens[fragile] = rng.integers(config["vocab_size"], size=fragile.sum())
