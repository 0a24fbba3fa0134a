"""The server's socket."""

import ipaddress
import socket

from ..errors import ConfigError


def reserve(host: str, port: int) -> socket.socket:
    """Bind a socket without listening yet, so that a port in use is found before the model loads."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as cause:
        if listener:
            listener.close()
        raise cannot_listen(host, port, cause) from cause
    return listener


def cannot_listen(host: str, port: int, cause: Exception) -> ConfigError:
    reason = getattr(cause, "strerror", None) or cause
    return ConfigError(f"Can't listen on --host {host!r} --port {port} ({reason}). Choose another.")


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
