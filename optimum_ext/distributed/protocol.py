"""Typed messages between processes: the wire format, the channel, and what ranks say to each other.

A frame is a length, a message in MessagePack, and then the bytes of the message's tensors. Nothing is pickled.
Importing this module doesn't import torch, so a worker's heartbeat can start first.
"""

import json
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache, partial
from io import BufferedIOBase, BytesIO
from typing import Any

import msgspec
from msgspec import msgpack

from .. import errors
from ..engine.executor import Limits, Row, RowResult
from ..engine.sampling_params import SamplingParams

Frame = list[bytes | memoryview]  # in pieces, so that a large tensor isn't copied
HostTensor = Any  # a torch.Tensor on the CPU

_LENGTH = struct.Struct("<Q")
_JSON, _ERROR, _SAMPLING_PARAMS, _TENSOR = range(4)  # our MessagePack extension types
_MAX_JOINED_BYTES = 1 << 16  # a frame with no more tensor data than this is a single write
# A host that drops off the network closes nothing. A live kernel answers these probes even for a stopped process.
_KEEPALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
_ERROR_CLASSES = {name: value for name, value in vars(errors).items() if name.endswith("Error")}
_MESSAGE_CLASSES: dict[str, type["Message"]] = {}


class Message(msgspec.Struct, tag=True, array_like=True):
    """The base of everything that a Channel carries. A subclass is known by its name, which must be unique.

    A field may be of any type that msgspec knows, or a tensor, a SamplingParams or an exception.
    """

    def __init_subclass__(cls) -> None:
        assert cls.__name__ not in _MESSAGE_CLASSES
        _MESSAGE_CLASSES[cls.__name__] = cls


class Channel:
    """A socket that carries messages. Any thread may send, and one receives. Both raise OSError once it has closed."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._lock, self._reader = connection, threading.Lock(), connection.makefile("rb")
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: Message | Frame) -> None:
        frame = encode(message) if isinstance(message, Message) else message
        with self._lock:
            for piece in frame:
                self.socket.sendall(piece)

    def try_send(self, message: Message | Frame) -> None:
        """Send, and leave it to the receiving thread to notice a closed connection."""
        with suppress(OSError):
            self.send(message)

    def receive(self) -> Message:
        return _read_message(self._reader)

    def close(self) -> None:
        """Close the socket, and wake any thread that waits on it with an error."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self.socket.close()


def encode(message: Message) -> Frame:
    buffers: list[memoryview] = []
    body = _pack(message, buffers)
    frame: Frame = [_LENGTH.pack(len(body)) + body, *buffers]
    return [b"".join(frame)] if sum(map(len, buffers)) <= _MAX_JOINED_BYTES else frame


def decode(frame: Frame) -> Message:
    return _read_message(BytesIO(b"".join(frame)))


def portable_error(error: BaseException, prefix: str = "") -> errors.OptimumExtError:
    """Copy an error as a channel delivers it: with no traceback, as its nearest class in `errors` or a StepError."""
    for kind in type(error).__mro__:
        if kind in _ERROR_CLASSES.values():
            return kind(f"{prefix}{error}")
    return errors.StepError(f"{prefix}{error!r}")


def _pack(value: Any, buffers: list[memoryview]) -> bytes:
    """Encode a value, and append its tensors' bytes to `buffers`.

    MessagePack has no integers beyond 64 bits and no lone surrogates, so a value that holds one is taken apart, and
    that one piece goes as JSON.
    """
    count = len(buffers)
    try:
        return msgpack.encode(value, enc_hook=partial(_to_extension, buffers))
    except (OverflowError, UnicodeEncodeError):
        del buffers[count:]
    if isinstance(value, Message):
        value = [type(value).__name__, *msgspec.structs.astuple(value)]
    elif is_dataclass(value):
        value = vars(value)
    if isinstance(value, list | tuple):
        return msgpack.encode([msgspec.Raw(_pack(item, buffers)) for item in value])
    if isinstance(value, dict) and all(str(key).isascii() for key in value):
        return msgpack.encode({key: msgspec.Raw(_pack(item, buffers)) for key, item in value.items()})
    return msgpack.encode(msgpack.Ext(_JSON, json.dumps(value).encode()))


def _to_extension(buffers: list[memoryview], value: Any) -> Any:
    if isinstance(value, SamplingParams):
        return msgpack.Ext(_SAMPLING_PARAMS, _pack({name: vars(value)[name] for name in value.model_fields_set}, []))
    if isinstance(value, BaseException):
        error = portable_error(value)
        return msgpack.Ext(_ERROR, json.dumps([type(error).__name__, str(error)]).encode())

    import torch

    if isinstance(value, torch.Tensor):
        buffers.append(value.contiguous().flatten().view(torch.uint8).numpy().data)
        return msgpack.Ext(_TENSOR, msgpack.encode([str(value.dtype).removeprefix("torch."), list(value.shape)]))
    return value.tolist() if hasattr(value, "tolist") else list(value)  # numpy's values, and ranges


def _from_extension(stream: BufferedIOBase, code: int, data: memoryview) -> Any:
    if code == _SAMPLING_PARAMS:
        return _sampling_params(bytes(data))
    if code == _JSON:
        return json.loads(bytes(data))
    if code == _ERROR:
        name, text = json.loads(bytes(data))
        return _ERROR_CLASSES.get(name, errors.StepError)(text)

    import torch

    dtype, shape = msgpack.decode(data)
    tensor = torch.empty(shape, dtype=vars(torch)[dtype], device="cpu")
    if stream.readinto(tensor.flatten().view(torch.uint8).numpy().data) != tensor.nbytes:
        raise ConnectionError("the connection has ended")
    return tensor


@lru_cache(maxsize=1024)
def _sampling_params(data: bytes) -> SamplingParams:
    """Decode a request's parameters once for all its steps. Their sender has validated them."""
    fields = msgpack.decode(data, ext_hook=partial(_from_extension, BytesIO()))
    tuples = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    return SamplingParams.model_construct(**fields | tuples)


def _read_message(stream: BufferedIOBase) -> Message:
    try:
        (length,) = _LENGTH.unpack(stream.read(_LENGTH.size))
        fields = msgpack.decode(stream.read(length), ext_hook=partial(_from_extension, stream))
        return msgspec.convert(fields, _MESSAGE_CLASSES[fields[0]], strict=False)
    except (struct.error, msgspec.DecodeError, ValueError, LookupError, TypeError, OverflowError, MemoryError) as cause:
        raise ConnectionError("the connection has ended, or carries something other than messages") from cause


class Failure(Message):
    """An error that has put the sender's process out of service."""

    error: Exception
    is_secondary: bool = False  # it only follows from the loss of another rank


class Stop(Message):
    """Tells a process to exit."""

    error: Exception | None = None


class Heartbeat(Message):
    state: str
    progress: int


class ModelSpec(Message):
    """Tells a new worker which model to plan."""

    model: str
    options: dict[str, Any]
    config: dict[str, Any]
    architecture_module: str | None
    learned_folder: str | None  # where rank 0 puts the matrices that it quantizes with a calibration_file


class HookCall(Message):
    """Asks rank 0 to run its HiddenStateHook on a stage's output, in the middle of a step."""

    step: int
    stage: int
    spans: list[tuple[int, int, int]]  # a row's index, and the start and stop of its last tokens in `hidden`
    hidden: HostTensor


class HookResult(Message):
    hidden: HostTensor


class Command(Message, kw_only=True):
    """What rank 0 has every rank do, in the order sent."""

    number: int = -1


class Reply(Message, kw_only=True):
    """A rank's answer to the command with this number. A plain Reply says only that it is done."""

    number: int = 0


class Identity(Reply):
    """A rank's first message: what must be the same on all ranks."""

    facts: dict[str, Any]


class Fetch(Command):
    """Download the rank's weights."""


class Prepare(Command):
    """Compile the rank's graphs, and check its weights."""

    uses_stand_in: bool  # the portable ops check a model whose device isn't here


class Prepared(Reply):
    backend: str
    digests: dict[str, str]
    device_uuid: str | None


class Connect(Command):
    """Form the process groups."""

    store_folder: str | None  # None under torchrun, which has a store
    has_nccl: bool


class LoadWeights(Command):
    max_threads: int | None


class Loaded(Reply):
    digests: dict[str, str]
    weight_bytes: int
    free_pages: int | None


class BorrowCache(Command):
    """Enter `LoadedModel.borrowed`, or leave it."""

    is_borrowed: bool


class OpenExecutor(Command):
    executor: int  # the id by which later commands name it
    limits: Limits
    settings: dict[str, Any]
    has_hook: bool


class Opened(Reply):
    error: Exception | None = None  # which leaves the model's other executors usable


class CloseExecutor(Command):
    executor: int


class Step(Command):
    executor: int
    rows: list[Row]  # each with only as much of its sampling history as its penalties read
    omitted: list[int]  # the tokens that are left out before each row's history
    after: int | None  # the number of the step that it follows


class StepResults(Reply):
    results: Sequence[RowResult]


class ReadKv(Command):
    executor: int
    pages: Sequence[Sequence[int]]
    length: int
    state: int


class KvShards(Reply):
    saved: dict[str, HostTensor]


class WriteKv(Command):
    executor: int
    pages: Sequence[int]
    saved: dict[str, HostTensor]


class WriteState(Command):
    executor: int
    slot: int
    saved: dict[str, HostTensor]


class WriteAdapter(Command):
    executor: int
    slot: int
    factors: dict[str, tuple[HostTensor, HostTensor, float]]
