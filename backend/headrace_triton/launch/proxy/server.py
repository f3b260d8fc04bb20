"""The thread that runs the proxy and the links to the models."""

import asyncio
import contextlib
import resource
import socket
import threading
from collections.abc import Coroutine, Mapping
from typing import Any

import uvloop

from headrace_triton.launch.links import ModelLinks
from headrace_triton.launch.proxy.bodies import BodyMemory
from headrace_triton.launch.proxy.connection import Connection, Port
from headrace_triton.launch.proxy.policy import Policy
from headrace_triton.launch.proxy.upstream import Upstream

MAX_CONNECTIONS = 16384
MAX_METRICS_CONNECTIONS = 64

_OTHER_DESCRIPTORS = 2 * MAX_METRICS_CONNECTIONS + 256
_BACKLOG = 1024
_FLUSH_SECONDS = 2
_POLL_SECONDS = 0.01


def _make_room_for_connections() -> int:
    """Raises the limit on open files, which Triton inherits, and returns how many connections it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(2 * MAX_CONNECTIONS + _OTHER_DESCRIPTORS, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(min((soft - _OTHER_DESCRIPTORS) // 2, MAX_CONNECTIONS), 1)


class Proxy:
    """The main thread calls its methods. Create it before Triton starts, and `start` it afterwards."""

    def __init__(self, upstreams: Mapping[str, Upstream], policy: Policy, links: ModelLinks) -> None:
        self._links = links
        limits = {"http": _make_room_for_connections(), "metrics": MAX_METRICS_CONNECTIONS}
        memory = BodyMemory(policy.body_memory)
        self._ports = {
            service: Port(upstream, policy, memory, limits[service], links.report_disconnect)
            for service, upstream in upstreams.items()
        }
        self._servers: list[asyncio.Server] = []
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="headrace-proxy", daemon=True)

    def start(self) -> None:
        self._loop.call_soon(self._links.start)
        self._thread.start()

    def open(self, service: str, listener: socket.socket) -> None:
        """Triton must be listening for this service already."""
        port = self._ports[service]
        port.upstream.hold()
        opening = self._loop.create_server(lambda: Connection(port), sock=listener, backlog=_BACKLOG)
        self._servers.append(self._run(opening))

    def drain(self) -> None:
        """Refuses new requests, and tells the models to end the open ones in time. Metrics stay available."""
        self._run(self._drain())

    def close(self) -> None:
        """Called once Triton has gone. Clients get a moment to take the rest of their responses."""
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        async def await_it() -> Any:
            return await coroutine

        return asyncio.run_coroutine_threadsafe(await_it(), self._loop).result()

    async def _drain(self) -> None:
        self._links.report_stop()
        if port := self._ports.get("http"):
            port.is_draining = True
            for connection in list(port.connections):
                connection.drain()

    async def _close(self) -> None:
        for server in self._servers:
            server.close()
        self._links.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                while any(one.owes_response for port in self._ports.values() for one in port.connections):
                    await asyncio.sleep(_POLL_SECONDS)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
