"""The connection between rank 0 and another rank. A message is a JSON header and then raw buffers: nothing is pickled.

It imports no torch, so that a worker is heard from while it is still importing.
"""

import json
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

Header = dict[str, Any]

_PREFIX = struct.Struct("<I")
_LONGEST_HEADER = 1 << 27
_JOINED_BYTES = 1 << 16  # up to which a message is one write
# A host that has gone closes nothing. Its kernel answers these probes even for a process that is stopped.
_KEEPALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}


class Channel:
    """Any thread may send, and one receives. Both raise OSError once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._lock, self._reader = connection, threading.Lock(), connection.makefile("rb")
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in filter(lambda name: hasattr(socket, name), _KEEPALIVE):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    def send(self, header: Header, buffers: Sequence[memoryview] = ()) -> None:
        sizes = [buffer.nbytes for buffer in buffers]
        text = json.dumps(header | {"sizes": sizes}).encode()
        pieces: list[Any] = [_PREFIX.pack(len(text)) + text, *buffers]
        with self._lock:
            for piece in [b"".join(pieces)] if sum(sizes) <= _JOINED_BYTES else pieces:
                self.socket.sendall(piece)

    def receive(self) -> tuple[Header, list[bytearray]]:
        (length,) = _PREFIX.unpack(self._read(_PREFIX.size))
        try:
            header = json.loads(self._read(min(length, _LONGEST_HEADER)))
            return header, [self._read(size) for size in header.pop("sizes")]
        except (ValueError, KeyError, TypeError, AttributeError) as cause:
            raise ConnectionError("what arrived is no message") from cause

    def close(self) -> None:
        """Whoever waits on it wakes with an error."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        with suppress(ValueError):  # it was closed meanwhile
            if self._reader.readinto(data) == size:
                return data
        raise ConnectionError("the connection has ended")
