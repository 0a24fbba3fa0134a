"""NCCL wants a GPU for each rank, so with one GPU it can only be a group of one."""

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.backends.cuda.runner import CudaRecorder
from optimum_ext.distributed.groups import Communicator, Rendezvous
from optimum_ext.distributed.watchdog import WORKING, WorkerStatus
from tests.checkpoints import assert_each_row_as_if_alone, prompt

pytestmark = pytest.mark.cuda


def test_each_collective_runs_in_a_group_of_one():
    rendezvous, x = (
        Rendezvous(torch.distributed.HashStore(), "127.0.0.1", range(1), True),
        torch.rand(3, 5, device="cuda"),
    )
    communicator = Communicator("alone", [0], 0, rendezvous, WorkerStatus(WORKING)).warm_up(x.device, False)
    for collective in (communicator.sum, communicator.gather, communicator.reduce_scatter):
        assert torch.equal(collective(x), x)
        replay = CudaRecorder(x.device)(lambda collective=collective, x=x: [collective(x)])
        x += 1
        assert torch.equal(replay()[0], x)


@pytest.mark.parametrize("degree", ["tp_degree", "pp_degree"])
def test_two_ranks_take_a_gpu_each_or_are_refused(degree, llama, reference):
    settings = {"target": "cuda", "sequence_parallel_enabled": degree == "tp_degree", degree: 2}
    if torch.cuda.device_count() < 2:
        with pytest.raises(errors.DeviceError, match="2 ranks need as many GPUs, but torch finds 1"):
            NeuronModelForCausalLM.from_pretrained(llama, **settings)
        return
    with NeuronModelForCausalLM.from_pretrained(llama, **settings) as model:
        assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(41)])
