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

    @classmethod
    def of(cls, config, model, tokens):
        exact = oracle_logits(model, tokens)
        rounded = copy.deepcopy(model)
        for weight in rounded.parameters():  # not the buffers: transformers keeps the rotary frequencies in float32
            weight.data = weight.data.to(torch.bfloat16)
        theirs = oracle_logits(rounded, tokens)
        errors = relative_error(theirs, exact), max(map(relative_error, theirs, exact))
        return cls(config, arrays_of(model), tokens, exact, *errors)

    @classmethod
    def random(cls, config, length, device="cpu"):
        return cls.of(config, random_model(config, device=device), random_tokens(config, length))

    def model(self, **options):
        return nybble.Model.from_arrays(self.config, self.arrays, device="cuda", **options)

    def check(self, logits):
        """Takes the logits of the first tokens, and returns their error."""
        expected = self.logits[: len(logits)]
        error = relative_error(logits, expected)
        assert error <= 1.5 * self.bf16_error
        # A fault at one position, such as the edge of a page, must not drown in the mean. Among thousands of positions
        # a few are ill-conditioned, for transformers too.
        assert max(map(relative_error, logits, expected)) <= max(8 * self.bf16_error, 1.5 * self.worst_bf16_error)
        return error
