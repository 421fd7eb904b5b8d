"""The kernels behind `Communicator`, with several ranks on one GPU, real or emulated."""

import pytest

from support import tiers
from support.collectives.launch import expect_to_pass
from support.emulated_ranks import library_of

MESSAGES = ["small_messages", "large_messages", "the_limit"]
FAULTS = ["a_late_rank", "another_call", "closing_frees", "a_dead_rank"]
ALL = [*MESSAGES, "a_sum_within_hyper_mix", "back_to_back", "graph_replay", "the_epoch_wraps", *FAULTS]
ALONE = ["small_messages", "one_rank_has_no_limit", "closing_frees"]

EMULATED = {1: ALONE, 2: ["no_peer_access", *ALL], 3: ALL, 8: MESSAGES}
ON_A_GPU = {
    ("sm_90a", "streams", 1): ALONE,
    ("sm_90a", "streams", 2): ALL,
    ("sm_90a", "streams", 3): MESSAGES,
    ("sm_90a", "streams", 4): ALL,
    ("sm_90a", "streams", 8): ALL,
    **{(tier, "streams", 4): [*MESSAGES, "graph_replay"] for tier in tiers.REAL if tier != "sm_90a"},
    # Processes take turns on a GPU, so each call takes milliseconds.
    ("sm_90a", "processes", 2): ["no_peer_access", *MESSAGES, "graph_replay", "back_to_back", *FAULTS],
}


@pytest.mark.parametrize(("ranks", "scenario"), [(ranks, name) for ranks, names in EMULATED.items() for name in names])
def test_emulated(emulated_tiers, ranks, scenario):
    expect_to_pass(scenario, "emulated", ranks, EMULATED[ranks], library=library_of(emulated_tiers(90)), seconds=400)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tier", "setup", "ranks", "scenario"),
    [(*world, name) for world, names in ON_A_GPU.items() for name in names],
    indirect=["tier"],
)
def test_on_a_gpu(tier, setup, ranks, scenario):
    expect_to_pass(scenario, setup, ranks, ON_A_GPU[tier.tier, setup, ranks], seconds=60 if setup == "streams" else 120)
