"""Where the OpenAI gateway listens, and how it runs by itself for `headrace openai`."""

import errno
import logging
import signal
import socket
import threading
from collections.abc import Collection
from dataclasses import dataclass

from headrace.base.errors import StartupError
from headrace_triton.api_keys import ApiKeys
from headrace_triton.gateway.settings import DEFAULT_PORT, GatewaySettings
from headrace_triton.gateway.supervisor import Gateway
from headrace_triton.launch.process import STOP_SIGNALS
from headrace_triton.launch.proxy.server import make_room_for_connections
from headrace_triton.launch.ready import announce

logger = logging.getLogger(__name__)

_BACKLOG = 2048
_POLL_SECONDS = 0.05
_AFTER_DRAINING_SECONDS = 5


@dataclass(frozen=True)
class GatewayOptions:
    port: int | None = None
    """None stands for the default port or, if that is taken, for any free one."""
    num_workers: int = 1
    is_enabled: bool | None = None
    """Whether the OpenAI gateway runs. With None, it runs if there is a model for it."""

    @property
    def is_demanded(self) -> bool:
        return bool(self.is_enabled or self.port)

    def listen(self, address: str, reserved_ports: Collection[int] = ()) -> socket.socket:
        """`reserved_ports` belong to the same server, which has yet to open them."""
        if self.port in reserved_ports:
            raise StartupError(f"--openai-port is {self.port}, which is one of Triton's ports too")
        if self.port is not None:
            return _listen(address, self.port)
        if DEFAULT_PORT not in reserved_ports:
            try:
                return _listen(address, DEFAULT_PORT)
            except StartupError:
                pass
        listener = _listen(address, 0)
        port = listener.getsockname()[1]
        logger.warning(
            "port %d is taken, so the OpenAI API is on port %d; --openai-port chooses one", DEFAULT_PORT, port
        )
        return listener


def _listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port} is taken; choose another with --openai-port") from None
        raise StartupError(f"cannot listen: {error.strerror}") from None


def run_gateway(listener: socket.socket, settings: GatewaySettings, num_workers: int, keys: ApiKeys) -> None:
    """Serves until a signal comes, and then drains. A second signal ends the draining."""
    stopping = threading.Event()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:
            signal.signal(number, lambda *_: stopping.set())
    make_room_for_connections()
    address, port = listener.getsockname()
    gateway = Gateway(listener, settings, num_workers, keys.environment())
    gateway.start()
    try:
        while not gateway.is_ready() and not stopping.wait(_POLL_SECONDS):
            pass
        announce(f"Headrace is ready: the OpenAI API at http://{address}:{port}/v1, before Triton at {settings.triton}")
        while not stopping.wait(_POLL_SECONDS):
            pass
        logger.info("stopping once open requests have ended; press Ctrl-C again to stop at once")
        gateway.drain()
        stopping.clear()
        for _ in range(round((settings.drain_timeout + _AFTER_DRAINING_SECONDS) / _POLL_SECONDS)):
            if gateway.has_ended() or stopping.wait(_POLL_SECONDS):
                break
    finally:
        gateway.close(0)
