"""What the models with MLA and KDA need beyond the tests of all families."""

import functools

import numpy as np
import pytest

import nybble
from nybble.engine.limits import check_gpu_limits
from nybble.engine.memory import parameters
from nybble.models import describe
from support import shapes
from support.accuracy import Case
from support.errors import refused
from support.families import FAMILIES
from support.models import arrays_of, oracle_logits, random_model, random_tokens, relative_error
from support.replies import check_reply, load, run_together

# Every expert is chosen, so that rounding cannot change the choice.
ALL_EXPERTS = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 4, "n_routed_experts": 4}
KIMIS = {"num_experts": 4, "num_experts_per_token": 4}
_TWO_LAYERS = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "vocab_size": 4096, "pad_token_id": 0}
_ONE_OF_EACH = shapes.KIMI_LINEAR["linear_attn_config"] | {"kda_layers": [1], "full_attn_layers": [2]}
WIDE = {
    "deepseek_v3": shapes.DEEPSEEK_V3 | _TWO_LAYERS | ALL_EXPERTS,
    "glm4_moe_lite": shapes.GLM_4_7_FLASH | _TWO_LAYERS | ALL_EXPERTS,
    "kimi_linear": shapes.KIMI_LINEAR | _TWO_LAYERS | KIMIS | {"linear_attn_config": _ONE_OF_EACH},
}


@pytest.mark.parametrize(("name", "billions"), [("DEEPSEEK_V3", 671), ("GLM_4_7_FLASH", 30), ("KIMI_LINEAR", 49)])
def test_published_sizes(name, billions):
    architecture = describe(getattr(shapes, name))
    assert round(parameters(architecture) / 1e9) == billions
    check_gpu_limits(architecture)


def test_a_latent_that_no_kernel_holds_is_refused():
    with refused("kv_lora_rank is 520, but on a GPU"):
        check_gpu_limits(describe(FAMILIES["deepseek_v3"] | {"kv_lora_rank": 520}))


@pytest.mark.parametrize("where", ["cpu", pytest.param("sm_90a", marks=pytest.mark.gpu)], indirect=True)
def test_prefix_hits_in_a_batch(where):
    config = FAMILIES["kimi_linear"] | KIMIS
    (model, oracle), tokens = load(config, where, prefix_cache=True), random_tokens(config, 160)
    prompts, options = (
        [tokens[:100], tokens, tokens[:70] + tokens[:5], tokens[40:45]],
        {"max_tokens": 3, "logprobs": 1},
    )
    replies = [model.generate(prompts[0], **options), *run_together(model, [(each, options) for each in prompts[1:]])]
    for prompt, reply in zip(prompts, replies, strict=True):
        check_reply(oracle, prompt, options, reply, where)
    assert [reply.cached_tokens for reply in replies] == [0, 64, 64, 0]


def test_an_update_whose_convolutions_are_joined_in_another_way(tmp_path):
    config, tokens = FAMILIES["kimi_linear"], random_tokens(FAMILIES["kimi_linear"], 9)
    saved, joined = random_model(config), random_model(config, seed=1)
    saved.save_pretrained(tmp_path)
    first, second = (
        nybble.load(tmp_path, device="cpu"),
        nybble.Model.from_arrays(config, arrays_of(joined), device="cpu"),
    )
    first.update(joined.state_dict())
    second.update(nybble.open_checkpoint(tmp_path))
    for model, oracle in (first, joined), (second, saved):
        assert relative_error(model.context().prefill(tokens, all_logits=True), oracle_logits(oracle, tokens)) < 1e-4


@functools.lru_cache(1)
def wide_case(name):
    return Case.random(WIDE[name], 300, device="cuda")


@pytest.mark.parametrize("name", WIDE, scope="module")
def test_a_layer_of_each_kind_at_its_published_width(gpu, name):
    case = wide_case(name)
    context = case.model().context(300)
    case.check(np.stack([*context.prefill(case.tokens[:270], all_logits=True), *map(context.step, case.tokens[270:])]))
