"""Qwen3.5's MTP head, which transformers ignores, rebuilt from transformers' own layers."""

import copy
import functools

import numpy as np
import torch

from support.accuracy import in_bf16
from support.models import MOE, TINY, arrays_of, random_model
from support.replies import SteppedEngine

CONFIGS = {
    "dense": TINY["qwen3_5-ratio3"],
    "moe": {**MOE["qwen3_5_moe"], "num_experts": 4, "num_experts_per_tok": 4},  # no choice of experts can flip
    "many-tokens": {**TINY["qwen3_5-ratio3"], "vocab_size": 35003, "hidden_size": 32},
}


class WithHead:
    """A random model. Its head's layer and last norm are those of another, which has one layer of attention."""

    def __init__(self, config, seed=0):
        self.config, self.model, hidden = config, random_model(config, seed), config["hidden_size"]
        self.head = random_model(config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}, seed + 1).model
        generator = torch.Generator().manual_seed(seed)
        self.fc = (torch.randn(hidden, 2 * hidden, generator=generator) * (2 * hidden) ** -0.5).bfloat16().float()
        self.norms = {part: type(self.head.norm)(hidden).requires_grad_(False) for part in ("embedding", "hidden")}
        for norm in self.norms.values():
            norm.weight.copy_((0.2 * torch.randn(hidden, generator=generator)).bfloat16())

    @property
    def arrays(self):
        own = {name: array for name, array in arrays_of(self.head).items() if "embed_tokens" not in name}
        own |= {f"pre_fc_norm_{part}.weight": norm.weight for part, norm in self.norms.items()} | {"fc.weight": self.fc}
        return arrays_of(self.model) | {f"mtp.{name}": array for name, array in own.items()}

    @torch.inference_mode()
    def draft_logits(self, tokens, drafts, seen=slice(None)):
        """``[1 + len(drafts), V]``: after `tokens`, and after each draft. The head has `seen` some of their pairs."""
        ids, rows = torch.tensor([*tokens, *drafts]), []
        hidden = self.model.model(ids[None, : len(tokens) - 1], use_cache=False).last_hidden_state[0, seen]
        following = torch.cat([ids[1 : len(tokens)][seen], ids[len(tokens) :]])
        for _ in range(1 + len(drafts)):
            embedded = self.model.model.embed_tokens(following[: len(hidden)])
            joined = torch.cat([self.norms["embedding"](embedded), self.norms["hidden"](hidden)], -1)
            last = self.head(inputs_embeds=(joined @ self.fc.T)[None], use_cache=False).last_hidden_state[0, -1:]
            hidden = torch.cat([hidden, last])
            rows.append(self.model.lm_head(last)[0].float().numpy())
        return np.stack(rows)

    def in_bf16(self):
        rounded = copy.copy(self)
        rounded.model, rounded.head, rounded.fc = in_bf16(self.model), in_bf16(self.head), self.fc.bfloat16()
        return rounded


@functools.cache
def with_head(name, seed=0):
    return WithHead(CONFIGS[name], seed)


DRAFTS = [5, 7]


def started(model, prompt, **options):
    """An engine in which the request has its first token."""
    engine = SteppedEngine(model._backend, None, model._engine._prefix_cache, "mtp")
    engine.submit([request := engine.request(prompt, model._options(options))])
    while not request.pieces:
        engine.step()
        engine._deliver()
    return engine, request


def draft_logits(model, request):
    """Of three chained drafts, over the whole vocabulary."""
    backend, rows = model._backend, []

    def draw(logits, drafts):
        rows.append(backend.fetch([logits])()[0][0].copy())
        return [*DRAFTS, 0][len(drafts)]

    backend.drafter.drafts(request, 3, draw)
    return np.stack(rows)
