"""The life of a rank other than 0: it does what rank 0 says, until that says to stop or has gone."""

import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from torch import Tensor

from ..errors import StepError
from ..plan.plan import Plan
from ..plan.torchrun import Torchrun
from .channel import Channel, Header
from .failures import error_of, failure_of
from .heartbeat import start_heartbeat
from .identity import identify
from .joining import call_rank_0
from .messages import Message
from .rank import Rank
from .status import IDLE, WorkerStatus

_GONE = "Rank 0 has stopped, so this rank does too. Its own output says why."
_GRACE_SECONDS = 1.0


def follow(channel: Channel, status: WorkerStatus, plan: Callable[[], Plan], *meeting: Any) -> Header | None:
    """Returns the failure that rank 0 stopped for, if any. Raises OSError if it has gone."""
    backlog: deque[Message] = deque()

    def show(message: Message) -> Tensor:
        message.send(channel)
        while "do" in (reply := Message.receive(channel)).header:
            backlog.append(reply)
        return reply.tensors[0]

    rank = None
    try:
        rank = Rank(plan(), status, show, *meeting)
        channel.send({"answers": 0, "facts": identify(rank.plan)})
    except Exception as error:
        channel.send(failure_of(error, status.has_lost_a_peer))
    while True:
        status.state = IDLE
        command = backlog.popleft() if backlog else Message.receive(channel)
        if command.header["do"] == "stop":
            return command.header["failure"]
        try:
            if rank and (answer := rank.run(command)):
                answer.send(channel)
        except Exception as error:
            rank = None  # it is out of step with the others for good
            channel.send(failure_of(error, status.has_lost_a_peer))


def follow_torchrun(plan: Plan, torchrun: Torchrun) -> NoReturn:
    """The rest of the program is rank 0's alone, so this process exits when the model is closed."""
    channel, store = call_rank_0(torchrun, plan.source.options.worker_timeout)
    status = WorkerStatus(IDLE)
    with suppress(OSError):
        sys.stdout.flush()
        os.dup2(2, 1)  # stdout is rank 0's, but an older gloo writes to it

    def leave() -> None:
        """The main thread may be waiting for a rank that will never come."""
        status.is_stopped = True
        if not done.wait(_GRACE_SECONDS):
            print(f"error: {_GONE}", file=sys.stderr, flush=True)
            os._exit(StepError.exit_code)

    done, failure = start_heartbeat(channel, status, leave), None
    try:
        failure = follow(channel, status, lambda: plan, store, channel.socket.getsockname()[0])
    except OSError as cause:
        raise StepError(_GONE) from cause
    finally:
        done.set()
        channel.close()
    if failure:
        raise error_of(failure, "Rank 0 stopped the ranks")
    sys.exit(0)
