"""The server's socket, and who may use it: API keys, and without any, the host names that it answers to."""

import ipaddress
import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ..errors import ConfigError

KEY_VARIABLE, KEYS_VARIABLE = "OPTIMUM_EXT_API_KEY", "OPTIMUM_EXT_API_KEYS"

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?")


class Access:
    """Who may use a server that listens on `host`.

    A web page can give its domain name the address of a visitor's loopback, and so reach a server there. Only the Host
    header shows that, so a server that has no key checks it.
    """

    def __init__(
        self, keys: Sequence[str], no_api_key: bool, allowed_hosts: Sequence[str], host: str, is_loopback: bool
    ) -> None:
        if keys and no_api_key:
            raise ConfigError(
                f"--no_api_key is given, but so is a key, in --api_key, ${KEY_VARIABLE} or ${KEYS_VARIABLE}. Drop one."
            )
        if not (keys or no_api_key or is_loopback):
            raise ConfigError(
                f"Anyone who can reach --host {host!r} could use this server, since it has no API key. Set --api_key "
                f"or ${KEY_VARIABLE}, or add --no_api_key if something in front of it checks who asks."
            )
        names = [name.strip() for listed in allowed_hosts for name in listed.split(",")]
        for name in names:
            if name != "*" and _host_name(name) is None:
                raise ConfigError(f"--allowed_hosts takes names such as llm.example.com, or *, and not {name!r}.")
        self.keys = keys
        self._answers_to_any = bool(keys) or "*" in names or not (is_loopback or names)
        self._hosts = {_host_name(name) for name in ("localhost", host, *names)} - {None}

    def answers_to(self, host_header: str) -> bool:
        if self._answers_to_any or (name := _host_name(host_header)) in self._hosts:
            return True
        try:
            return ipaddress.ip_address(name or "").is_loopback
        except ValueError:
            return False


def read_origins(listed: Sequence[str]) -> list[str]:
    """The origins of --allowed_origins, as a browser sends them."""
    origins = [origin.strip().rstrip("/").lower() for each in listed for origin in each.split(",")]
    for origin in origins:
        if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
            raise ConfigError(f"--allowed_origins takes origins such as https://app.example.com, or *, not {origin!r}.")
    return origins


def keys_in_environment(flag_variable: str) -> list[str] | None:
    """The keys in the variable that stands for --api_key, or else in the two others. None if none of them is set."""
    given = []
    for name in [flag_variable] if flag_variable in os.environ else [KEY_VARIABLE, KEYS_VARIABLE]:
        if (value := os.environ.get(name)) is not None:
            listed = [value] if name == KEY_VARIABLE else list(filter(str.strip, re.split(r"[,\r\n]", value)))
            given += check_keys(listed, f"${name}")
    return given or None


def check_keys(keys: Sequence[str], source: str) -> list[str]:
    """An empty key is refused, and so is an empty list, as it is probably a lost secret."""
    if not keys or not all(key.strip() and key.isascii() and key.strip().isprintable() for key in keys):
        raise ConfigError(f"{source} is empty, or isn't printable ASCII.")
    return [key.strip() for key in keys]


def _host_name(host: str) -> str | None:
    """A Host header's name in lower case, without the port. None if it is malformed."""
    found = _HOST.fullmatch(host.lower())
    return found and (found[1] or found[2])


@contextmanager
def reserve(host: str, port: int) -> Iterator[socket.socket]:
    """Bind a socket without listening yet, so that a port in use is found before the model loads."""
    with ExitStack() as stack:
        with listening_errors(host, port):
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        yield listener


@contextmanager
def listening_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as cause:
        reason = getattr(cause, "strerror", None) or cause
        raise ConfigError(f"Can't listen on --host {host!r} --port {port} ({reason}). Choose another.") from cause
