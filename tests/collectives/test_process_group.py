"""`Communicator` over torch.distributed, with gloo on the loopback interface."""

import pytest

from support.collectives.launch import expect_to_pass

ANYWHERE = ["tensors", "a_subgroup", "the_group_takes_what_the_kernels_cannot", "a_sliced_mixer"]
ON_THE_CPU = [*ANYWHERE, "a_late_and_a_dead_process"]
ON_A_GPU = [*ANYWHERE, "a_torch_graph", "cupy_arrays", "jax_arrays", "a_group_of_nccl"]


@pytest.mark.parametrize("scenario", ON_THE_CPU)
def test_on_the_cpu(scenario):
    expect_to_pass(scenario, "gloo-cpu", 3, ON_THE_CPU, seconds=200)


@pytest.mark.parametrize("scenario", ON_A_GPU)
def test_on_a_gpu(any_gpu, scenario):
    expect_to_pass(scenario, "gloo-cuda", 2, ON_A_GPU, seconds=90)
