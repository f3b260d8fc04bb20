"""The addresses that a server listens on."""

import contextlib
import errno
import socket
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from headrace.base.errors import StartupError

DEFAULT_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
SERVICE_LABELS = {"http": "HTTP", "grpc": "gRPC", "metrics": "metrics"}

_TRUE = ("true", "on", "1")


def triton_options(arguments: Sequence[str], name: str) -> list[str]:
    """Returns every value that tritonserver's arguments give an option."""
    return [
        argument.partition("=")[2] or following
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=False)
        if argument == name or argument.startswith(f"{name}=")
    ]


def triton_option(arguments: Sequence[str], name: str) -> str | None:
    """Returns the last value that tritonserver's arguments give an option."""
    values = triton_options(arguments, name)
    return values[-1] if values else None


def _is_on(arguments: Sequence[str], name: str) -> bool:
    return (triton_option(arguments, name) or "").lower() in _TRUE


@dataclass(frozen=True)
class Endpoints:
    """The public address and ports of a server. A service is "http", "grpc" or "metrics"."""

    address: str
    ports: Mapping[str, int]
    """The port of each service that is switched on."""
    shared: Collection[str] = ()
    """The services whose ports other servers may listen on too."""
    has_grpc_tls: bool = False

    @classmethod
    def choose(cls, host: str, ports: Mapping[str, int], triton_arguments: Sequence[str]) -> Self:
        for service in ports:
            for setting, replacement in (("port", f"--{service}-port"), ("address", "--host")):
                if triton_option(triton_arguments, f"--{service}-{setting}") is not None:
                    raise StartupError(f"--{service}-{setting} cannot follow `--`; use {replacement} before it")
        try:
            address = socket.gethostbyname(host)
        except (OSError, UnicodeError):
            raise StartupError(f"--host is {host!r}, which is no IPv4 address and resolves to none") from None
        allowed = {service: triton_option(triton_arguments, f"--allow-{service}") or "true" for service in ports}
        served = {name: port for name, port in ports.items() if allowed[name].lower() in _TRUE}
        shared = [service for service in served if _is_on(triton_arguments, f"--reuse-{service}-port")]
        # Triton switches TLS on for any value of this option.
        is_mutual = triton_option(triton_arguments, "--grpc-use-ssl-mutual") is not None
        return cls(address, served, shared, is_mutual or _is_on(triton_arguments, "--grpc-use-ssl"))

    @property
    def proxied(self) -> dict[str, int]:
        """The public ports that belong to `serve` and not to Triton. Encrypted frames cannot be checked."""
        return {service: port for service, port in self.ports.items() if service != "grpc" or not self.has_grpc_tls}

    def listen(self, service: str) -> socket.socket:
        port = self.ports[service]
        try:
            return socket.create_server((self.address, port), reuse_port=service in self.shared)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise StartupError(f"port {port} is taken; choose another with --{service}-port") from None
            raise StartupError(f"cannot listen: {error.strerror}") from None

    def check_free(self) -> None:
        """Fails early, since the ports open only after the model has loaded, and gRPC may even share a taken port."""
        with contextlib.ExitStack() as listeners:
            for service in self.ports:
                listeners.enter_context(self.listen(service))

    def arguments(self, private_addresses: Mapping[str, str] | None = None) -> list[str]:
        """Triton listens on a service's private address, if it has one, in place of the public one."""
        private = private_addresses or {}
        settings = {f"{service}-port": port for service, port in self.ports.items()}
        addresses = {f"{service}-address": private.get(service, self.address) for service in self.ports}
        return [f"--{name}={value}" for name, value in (settings | addresses).items()]

    @property
    def reachable_at(self) -> str:
        return "127.0.0.1" if self.address == "0.0.0.0" else self.address

    def is_direct_grpc_listening(self) -> bool:
        """Triton opens its ports once the models have loaded. It is also true if gRPC is off or proxied."""
        try:
            if "grpc" in self.ports and self.has_grpc_tls:
                socket.create_connection((self.reachable_at, self.ports["grpc"]), timeout=1).close()
        except OSError:
            return False
        return True
