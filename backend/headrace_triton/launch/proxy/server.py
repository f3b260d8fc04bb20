"""The thread that runs the HTTP proxy, the gRPC guard and the links to the models."""

import asyncio
import contextlib
import resource
import socket
import threading
from collections.abc import Coroutine, Mapping
from typing import Any

import uvloop

from headrace_triton.launch.guard.connection import GrpcConnection, GrpcPort, MessageMemory
from headrace_triton.launch.links import ModelLinks
from headrace_triton.launch.proxy.bodies import BodyMemory
from headrace_triton.launch.proxy.connection import Connection, Port
from headrace_triton.launch.proxy.policy import Policy
from headrace_triton.launch.proxy.upstream import Upstream

MAX_CONNECTIONS = 16384
MAX_GRPC_CONNECTIONS = 8192
MAX_METRICS_CONNECTIONS = 64

_OTHER_DESCRIPTORS = 2 * MAX_METRICS_CONNECTIONS + 256
_BACKLOG = 1024
_FLUSH_SECONDS = 2
_POLL_SECONDS = 0.01


def make_room_for_connections() -> float:
    """Raises the limit on open files, which children inherit, and returns the share of connections that it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * (MAX_CONNECTIONS + MAX_GRPC_CONNECTIONS)
    soft = max(soft, min(wanted + _OTHER_DESCRIPTORS, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min((soft - _OTHER_DESCRIPTORS) / wanted, 1)


class Proxy:
    """The main thread calls its methods. Create it before Triton starts, and `start` it afterwards."""

    def __init__(self, upstreams: Mapping[str, Upstream], policy: Policy, links: ModelLinks) -> None:
        self._links = links
        self._upstreams = upstreams
        share = make_room_for_connections()
        limits = {"http": max(int(share * MAX_CONNECTIONS), 1), "metrics": MAX_METRICS_CONNECTIONS}
        memory = BodyMemory(policy.body_memory)
        self._ports = {
            service: Port(upstream, policy, memory, limits[service], links.report_disconnect)
            for service, upstream in upstreams.items()
            if service != "grpc"
        }
        self._grpc_port: GrpcPort | None = None
        if "grpc" in upstreams:
            limit = max(int(share * MAX_GRPC_CONNECTIONS), 1)
            message_memory = MessageMemory(policy.body_memory)
            self._grpc_port = GrpcPort(upstreams["grpc"], policy, message_memory, limit, links.report_disconnect)
        self._servers: list[asyncio.Server] = []
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="headrace-proxy", daemon=True)

    def start(self) -> None:
        self._loop.call_soon(self._links.start)
        self._thread.start()

    def open(self, service: str, listener: socket.socket) -> None:
        """Triton must be listening for this service already."""
        self._upstreams[service].hold()
        opening = self._loop.create_server(lambda: self._new_connection(service), sock=listener, backlog=_BACKLOG)
        self._servers.append(self._run(opening))

    def open_for_gateway(self, name: str) -> None:
        """Lets the gateway reach the guard on an abstract socket, since other servers may share the public port."""
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"\0{name}")
        opening = self._loop.create_unix_server(lambda: self._new_connection("grpc"), sock=listener)
        self._servers.append(self._run(opening))

    def drain(self) -> None:
        """Refuses new requests, and tells the models to end the open ones in time. Metrics stay available."""
        self._run(self._drain())

    def close(self) -> None:
        """It is called once Triton has gone. Clients get a moment to take the rest of their responses."""
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _new_connection(self, service: str) -> asyncio.Protocol:
        if service == "grpc" and self._grpc_port is not None:
            return GrpcConnection(self._grpc_port)
        return Connection(self._ports[service])

    def _owes_response(self) -> bool:
        connections: list[Connection | GrpcConnection] = []
        for port in self._ports.values():
            connections += port.connections
        if self._grpc_port is not None:
            connections += self._grpc_port.connections
        return any(connection.owes_response for connection in connections)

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
                while self._owes_response():
                    await asyncio.sleep(_POLL_SECONDS)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
