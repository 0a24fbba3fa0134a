"""What passes between the front end and a replica in another process."""

from optimum_ext import SamplingParams
from optimum_ext.chat.replies import ReplyFormat, Segment, ToolCall
from optimum_ext.distributed.protocol import decode, encode
from optimum_ext.engine.core import Stats
from optimum_ext.server import protocol


def test_a_chat_with_tools_arrives_as_it_was_sent():
    params = SamplingParams(stop=["a"], stop_token_ids=[3], logit_bias={5: 1}, seed=-(2**63), cache_salt="salt")
    reply = ReplyFormat((2,), True, False, tools={"f": {"a": ("string",)}}, must_call=True)
    submit = protocol.Submit(
        7, protocol.Job([1], params, 2, grammar=protocol.Grammar("start: x", "tools"), reply=reply, images=[], texts=[])
    )
    assert decode(encode(submit)) == submit


def test_every_kind_of_update_arrives_as_it_was_sent():
    segments = [Segment("reasoning", "\ud800"), Segment("markup", "{}", ToolCall("f", "{}"))]
    updates = [
        protocol.Accepted(),
        protocol.Scored([{1: -0.5}]),
        protocol.Delta(0, [4], "text", segments, [{4: float("-inf")}], "stop", "END", 1, 0),
        protocol.Prefilled([b"\0\xff"]),
        protocol.Finished.failed(KeyError("key")),
    ]
    report = protocol.Report(Stats(*range(9)), list(enumerate(updates)), 1, 0, 0)
    assert decode(encode(report)) == report
