"""The addresses that a server listens on."""

import contextlib
import errno
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from headrace.errors import StartupError

DEFAULT_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}


def triton_option(arguments: Sequence[str], name: str) -> str | None:
    """The last value that tritonserver's arguments give an option."""
    value = None
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument == name or argument.startswith(f"{name}="):
            value = argument.partition("=")[2] or following
    return value


@dataclass(frozen=True)
class Endpoints:
    address: str
    ports: Mapping[str, int]
    """Of the services that are switched on."""

    @classmethod
    def choose(cls, host: str, ports: Mapping[str, int], triton_arguments: Sequence[str]) -> Self:
        for service in ports:
            for setting, ours in (("port", f"--{service}-port"), ("address", "--host")):
                if triton_option(triton_arguments, f"--{service}-{setting}") is not None:
                    raise StartupError(f"--{service}-{setting} cannot follow `--`; use {ours} before it")
        try:
            address = socket.gethostbyname(host)
        except (OSError, UnicodeError):
            raise StartupError(f"--host is {host!r}, which is no IPv4 address and resolves to none") from None
        allowed = {service: triton_option(triton_arguments, f"--allow-{service}") or "true" for service in ports}
        return cls(
            address, {name: port for name, port in ports.items() if allowed[name].lower() in ("true", "on", "1")}
        )

    def check_free(self) -> None:
        """Triton would find out only after loading the model, and gRPC may even share a taken port."""
        with contextlib.ExitStack() as listeners:
            for service, port in self.ports.items():
                try:
                    listeners.enter_context(socket.create_server((self.address, port)))
                except OSError as error:
                    if error.errno == errno.EADDRINUSE:
                        raise StartupError(f"port {port} is taken; choose another with --{service}-port") from None
                    raise StartupError(f"cannot listen: {error.strerror}") from None

    def arguments(self) -> list[str]:
        settings = {f"{service}-port": port for service, port in self.ports.items()}
        addresses = {f"{service}-address": self.address for service in self.ports}
        return [f"--{name}={value}" for name, value in (settings | addresses).items()]

    @property
    def reachable_at(self) -> str:
        return "127.0.0.1" if self.address == "0.0.0.0" else self.address

    def are_listening(self) -> bool:
        """Triton opens its ports once the models have loaded."""
        try:
            for port in self.ports.values():
                socket.create_connection((self.reachable_at, port), timeout=1).close()
        except OSError:
            return False
        return True
