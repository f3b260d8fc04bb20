"""The stored responses of the Responses API.

They live in the memory of the process that supervises the workers. So all workers share them, and they outlive each.
"""

import asyncio
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Literal

import msgspec
from cachetools import TTLCache

from headrace.base.tenants import Tenant

MAX_BYTES = 2**28
KEEP_SECONDS = 24 * 3600

_ENTRY_OVERHEAD_BYTES = 1024

State = Literal["running", "cancelled", "lost", "done"]
"""A background response is `lost` if its worker ended while it was running."""


class Record(msgspec.Struct):
    response: bytes
    """The response object as JSON."""
    input_items: bytes
    """The whole conversation before the response, as JSON."""
    state: State


class _Command(msgspec.Struct):
    op: Literal["add", "update", "get", "state", "cancel", "delete"]
    tenant: Tenant
    id: str
    record: Record | None = None


class ResponseStore:
    """Each tenant has an equal share of `MAX_BYTES`, within which its least recently used records give way."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._by_tenant: dict[Tenant, TTLCache[str, Record]] = {}

    def serve(self, worker: Connection, on_ready: Callable[[], None]) -> None:
        """Answers one worker until it has ended. Its first message says that it serves."""
        running: set[tuple[Tenant, str]] = set()
        try:
            worker.recv_bytes()
            on_ready()
            while True:
                command = msgspec.msgpack.decode(worker.recv_bytes(), type=_Command)
                with self._lock:
                    reply = msgspec.msgpack.encode(self._perform(command))
                if command.record is not None and command.record.state == "running":
                    running.add((command.tenant, command.id))
                elif command.op == "update":
                    running.discard((command.tenant, command.id))
                worker.send_bytes(reply)
        except (EOFError, OSError):
            self._lose(running)

    def _perform(self, command: _Command) -> Record | None:
        """Returns the record as it stands afterwards. `state`, `add` and `update` leave out its content."""
        if command.tenant not in self._by_tenant:
            share = command.tenant.share_of(self._max_bytes)
            self._by_tenant[command.tenant] = TTLCache(share, KEEP_SECONDS, getsizeof=_size)
        records = self._by_tenant[command.tenant]
        if command.op == "delete":
            return records.pop(command.id, None)
        record = records.get(command.id)
        is_running = record is not None and record.state == "running"
        if command.record is not None and (command.op == "add" or is_running):
            records.pop(command.id, None)
            if _size(command.record) <= records.maxsize:
                records[command.id] = command.record
            record = records.get(command.id)
        if record is None:
            return None
        if command.op == "cancel" and is_running:
            record.state = "cancelled"
        return record if command.op in ("get", "cancel") else Record(b"", b"", record.state)

    def _lose(self, running: set[tuple[Tenant, str]]) -> None:
        with self._lock:
            for tenant, response_id in running:
                record = self._by_tenant[tenant].get(response_id)
                if record is not None and record.state == "running":
                    record.state = "lost"


def _size(record: Record) -> int:
    return len(record.response) + len(record.input_items) + _ENTRY_OVERHEAD_BYTES


class StoreClient:
    """A worker's connection to the store. Each method returns None if the tenant has no record with the id."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def report_ready(self) -> None:
        self._connection.send_bytes(b"")

    async def add(self, tenant: Tenant, response_id: str, record: Record) -> Record | None:
        return await self._ask(_Command("add", tenant, response_id, record))

    async def update(self, tenant: Tenant, response_id: str, record: Record) -> Record | None:
        """Replaces a record that is running. One that has been canceled or deleted stays so."""
        return await self._ask(_Command("update", tenant, response_id, record))

    async def get(self, tenant: Tenant, response_id: str) -> Record | None:
        return await self._ask(_Command("get", tenant, response_id))

    async def state(self, tenant: Tenant, response_id: str) -> State | None:
        record = await self._ask(_Command("state", tenant, response_id))
        return None if record is None else record.state

    async def cancel(self, tenant: Tenant, response_id: str) -> Record | None:
        return await self._ask(_Command("cancel", tenant, response_id))

    async def delete(self, tenant: Tenant, response_id: str) -> Record | None:
        return await self._ask(_Command("delete", tenant, response_id))

    async def _ask(self, command: _Command) -> Record | None:
        return await asyncio.to_thread(self._exchange, command)

    def _exchange(self, command: _Command) -> Record | None:
        with self._lock:
            self._connection.send_bytes(msgspec.msgpack.encode(command))
            reply = self._connection.recv_bytes()
        record: Record | None = msgspec.msgpack.decode(reply, type=Record | None)
        return record
