"""One HTTP request as its handler sees it, and the kinds of answer that a handler gives."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from headrace.base.tenants import Tenant
from headrace_triton.api_keys import ApiKeys
from headrace_triton.gateway.catalog import Catalog, ServedModel
from headrace_triton.gateway.settings import GatewaySettings
from headrace_triton.gateway.store import StoreClient
from headrace_triton.gateway.triton import Input, ModelRequest, TritonClient

_MAX_INLINE_BYTES = 2**16
_Value = TypeVar("_Value")

Events = AsyncGenerator[bytes, None]
"""A handler returns this to stream. Each piece holds whole server-sent events."""


@dataclass
class Services:
    """What the requests of one worker share."""

    settings: GatewaySettings
    keys: ApiKeys
    triton: TritonClient
    catalog: Catalog
    store: StoreClient
    background_tasks: set[asyncio.Task[None]] = field(default_factory=set)
    body_bytes: int = 0
    """The size of all large bodies whose requests are open."""


@dataclass
class Call:
    services: Services
    id: str
    """The answer, the header `x-request-id` and the log all name the request by it."""
    authorization: str | None = None
    tenant: Tenant = field(default_factory=Tenant)
    """The caller among the gateway's own keys."""
    path_parameters: Mapping[str, str] = field(default_factory=dict)
    query: Mapping[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    """The request options that the body and the headers set directly."""
    body_size: int = 0
    is_named_by_client: bool = False

    async def resolve(self, name: str | None) -> ServedModel:
        return await self.services.catalog.resolve(self.authorization, name)

    def request(
        self,
        model: ServedModel,
        inputs: Mapping[str, Input],
        options: Mapping[str, Any],
        client_names: Mapping[str, str],
        outputs: Sequence[str] = (),
        index: int | None = None,
    ) -> ModelRequest:
        """If the call makes several requests, each has an `index`. Options that are None are left out."""
        given = {name: value for name, value in options.items() if value is not None}
        if model.adapter is not None:
            given["lora_name"] = model.adapter
        if self.tenant.name and not model.description.tenant:
            # The model cannot tell the gateway's tenants apart, and they must not share its prefix cache.
            given["cache_salt"] = self.tenant.salted(str(given.get("cache_salt", "")))
        request_id = self.id if index is None else f"{self.id}-{index}"
        if self.is_named_by_client:
            request_id += f"-{secrets.token_hex(4)}"  # A cancel goes by the id, and a client may use one twice.
        names = {name: name for name in self.options} | dict(client_names)
        return ModelRequest(model.triton_model, request_id, self.authorization, inputs, given, outputs, names)


async def offload(num_bytes: int, function: Callable[..., _Value], *arguments: Any) -> _Value:
    """Runs work on large data on a thread, so that other clients' streams go on."""
    if num_bytes <= _MAX_INLINE_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)


def event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def named_event(data: Mapping[str, Any]) -> bytes:
    """The event is named after the `type` of its data."""
    return b"event: %b\n%b" % (data["type"].encode(), event(data))
