"""What a channel delivers."""

import math
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from optimum_ext import SamplingParams, errors
from optimum_ext.distributed import protocol
from optimum_ext.distributed.model import step_command
from optimum_ext.distributed.protocol import Channel, decode, encode
from optimum_ext.engine.executor import Row, RowResult, SamplingState, Want


def delivered(message):
    sender, receiver = map(Channel, socket.socketpair())
    sending = threading.Thread(target=sender.send, args=(message,))
    sending.start()
    try:
        return receiver.receive()
    finally:
        sending.join(10)
        sender.close()
        receiver.close()


def row(params, history=3, seed=0):
    sampling = SamplingState(params, [7] * history, 2, seed, [2])
    others = {"state": 4, "saves": [(history + 1, 5)], "positions": [2], "token_types": [1], "images": []}
    return Row([7], history, history + 1, [[1, 2], [3]], Want.TOKEN, sampling, **others)


@pytest.mark.parametrize("seed", [0, 2**64 - 1, 2**64, -(10**30)])
def test_a_row_arrives_whole_with_any_seed(seed):
    params = SamplingParams(seed=seed, stop="é", logit_bias={5: -1.5}, repetition_penalty=2)
    (arrived,) = delivered(step_command(1, [row(params, seed=seed)], None)).rows
    assert arrived == row(params, seed=seed)
    assert arrived.sampling.params.model_fields_set == params.model_fields_set


@pytest.mark.parametrize("penalty", [{}, {"repetition_penalty": 2, "repeat_last_n": 8}])
def test_a_step_does_not_grow_with_history_that_no_penalty_reads(penalty):
    short, long = (step_command(1, [row(SamplingParams(**penalty), history)], None) for history in (1000, 50_000))
    assert len(encode(short)[0]) == len(encode(long)[0])


def test_results_keep_their_tensors_nan_and_errors():
    large, small = torch.rand(300, 400).T, torch.rand(2, 3).bfloat16()
    sent = [
        RowResult([np.int64(4)], [{4: math.nan, 5: -math.inf}], large),
        RowResult([2**70], logits=small, error=errors.StepError("no \udcff")),
        RowResult(logits=torch.empty(0, 3), error=KeyError("key")),
    ]
    first, second, third = delivered(protocol.StepResults(sent)).results
    assert (first.tokens, str(first.logprobs)) == ([4], "[{4: nan, 5: -inf}]")
    torch.testing.assert_close(
        [first.logits, second.logits, third.logits], [each.logits for each in sent], atol=0, rtol=0
    )
    assert (type(second.error), str(second.error)) == (errors.StepError, "no \udcff")
    assert (type(third.error), str(third.error)) == (errors.StepError, "KeyError('key')")


def test_a_path_that_is_not_utf_8_arrives():
    spec = protocol.ModelSpec("caf\udce9", {"cache_dir": "\udcff", "\udcfe": 1}, {"length": 10**30}, None, None)
    assert delivered(spec) == spec


def test_an_error_keeps_its_public_class():
    class Private(errors.CheckpointError):
        pass

    error = protocol.portable_error(delivered(protocol.Failure(Private("gone"))).error, "Rank 3 failed: ")
    assert (type(error), str(error)) == (errors.CheckpointError, "Rank 3 failed: gone")


def test_a_frame_that_is_cut_short_or_is_no_message_ends_the_connection():
    (frame,) = encode(protocol.HookResult(torch.ones(4)))
    for data in (*(frame[:length] for length in range(len(frame))), b"\xff" * 20, frame.replace(b"Hook", b"Book")):
        with pytest.raises(ConnectionError):
            decode([data])


def test_a_worker_can_send_heartbeats_before_it_imports_torch():
    script = (
        "import sys; from optimum_ext.distributed import launch, protocol, watchdog\n"
        "protocol.encode(watchdog.WorkerStatus('working').heartbeat()); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
