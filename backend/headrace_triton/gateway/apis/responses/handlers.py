"""The routes of the Responses API."""

import asyncio
import contextlib
import logging
import secrets
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec

from headrace.base.messages import show
from headrace.base.tenants import Tenant
from headrace_triton.gateway.apis.responses.request import ResponseBody, generation_of, input_items
from headrace_triton.gateway.apis.responses.writer import ResponseWriter
from headrace_triton.gateway.apis.tokens import ids_of
from headrace_triton.gateway.bodies import unsupported
from headrace_triton.gateway.calls import Call, Events, offload
from headrace_triton.gateway.catalog import ServedModel
from headrace_triton.gateway.errors import ApiError
from headrace_triton.gateway.generation import Generation, generate
from headrace_triton.gateway.store import MAX_BYTES, Record, State

logger = logging.getLogger(__name__)

_CANCEL_POLL_SECONDS = 0.25
_MAX_LISTED_ITEMS = 100


@dataclass(frozen=True)
class _Run:
    """One response, from its request to its place in the store."""

    call: Call
    model: ServedModel
    generation: Generation
    writer: ResponseWriter
    owner: Tenant
    input_items: bytes | None
    """The request's encoded input items, or None if the response is not to be stored."""

    @property
    def id(self) -> str:
        return str(self.writer.response["id"])

    def record(self, state: State) -> Record:
        return Record(msgspec.json.encode(self.writer.response), self.input_items or b"[]", state)


async def create(call: Call, body: ResponseBody) -> dict[str, Any] | Events:
    """Answers a conversation, and stores the response so that a later one can continue it."""
    if body.background and not body.store:
        raise ApiError("background needs store to be true", param="background")
    model = await call.resolve(body.model)
    owner = await _owner(call)
    items, generation = await _read(call, body, owner)
    stored_items = msgspec.json.encode(items) if body.store else None
    # Half of the share is left for the response.
    limit = owner.share_of(MAX_BYTES) // 2
    if stored_items is not None and len(stored_items) > limit:
        message = f"a stored conversation may have {limit} bytes, and this has {len(stored_items)}; set store to false"
        raise ApiError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, param="input")
    # The id is the key in the store, so it must be new even if the client has named the request.
    response_id = f"resp_{secrets.token_hex(16)}" if call.is_named_by_client else call.id
    run = _Run(
        call, model, generation, ResponseWriter(response_id, model.name, body, call.options), owner, stored_items
    )
    if body.background:
        return await _start_in_background(run, body.stream)
    if body.stream:
        return _run_in_foreground(run)
    async for _ in _run_in_foreground(run):
        pass
    return run.writer.response


async def count_tokens(call: Call, body: ResponseBody) -> dict[str, Any]:
    """Counts the input tokens of a response."""
    model = await call.resolve(body.model)
    _, generation = await _read(call, body, await _owner(call))
    token_ids = await ids_of(call, model, generation.prompt, generation.options)
    return {"object": "response.input_tokens", "input_tokens": len(token_ids)}


async def retrieve(call: Call) -> dict[str, Any]:
    """Returns a stored response."""
    if call.query.get("stream", "false") != "false":
        raise unsupported("stream", call.query["stream"])
    response_id = call.path_parameters["response_id"]
    return _response_in(_found(await call.services.store.get(await _owner(call), response_id), response_id))


async def delete(call: Call) -> dict[str, Any]:
    """Deletes a stored response, and cancels it if it is running."""
    response_id = call.path_parameters["response_id"]
    _found(await call.services.store.delete(await _owner(call), response_id), response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


async def cancel(call: Call) -> dict[str, Any]:
    """Cancels a background response."""
    response_id = call.path_parameters["response_id"]
    response = _response_in(_found(await call.services.store.cancel(await _owner(call), response_id), response_id))
    if not response["background"]:
        raise ApiError("only a background response can be canceled")
    return response


async def list_input_items(call: Call) -> dict[str, Any]:
    """Lists the conversation that a stored response has answered."""
    response_id = call.path_parameters["response_id"]
    record = _found(await call.services.store.get(await _owner(call), response_id), response_id)
    items = await offload(len(record.input_items), msgspec.json.decode, record.input_items)
    order = call.query.get("order", "desc")
    limit = call.query.get("limit", "20")
    if order not in ("asc", "desc"):
        raise unsupported("order", order)
    if limit not in map(str, range(1, _MAX_LISTED_ITEMS + 1)):
        raise ApiError(f"limit must be an integer from 1 to {_MAX_LISTED_ITEMS}, not {show(limit)}", param="limit")
    if order == "desc":
        items.reverse()
    if after := call.query.get("after"):
        ids = [item["id"] for item in items]
        if after not in ids:
            raise ApiError(f"after is {show(after)}, which is no item of this response", param="after")
        items = items[ids.index(after) + 1 :]
    page = items[: int(limit)]
    ends = {"first_id": page[0]["id"] if page else "", "last_id": page[-1]["id"] if page else ""}
    return {"object": "list", "data": page, "has_more": len(items) > len(page)} | ends


async def _owner(call: Call) -> Tenant:
    """Returns the caller among the gateway's keys or, if it has none, among those of Triton's models."""
    if call.tenant.name:
        return call.tenant
    models = await call.services.catalog.models(call.authorization)
    if not models:
        raise ApiError("Triton has loaded no model that could check the key", HTTPStatus.SERVICE_UNAVAILABLE)
    return Tenant(models[0].description.tenant, models[0].description.num_tenants)


def _found(record: Record | None, response_id: str, param: str | None = None) -> Record:
    if record is None:
        message = f"there is no stored response {show(response_id)}; it may have expired, or made room for newer ones"
        raise ApiError(message, HTTPStatus.NOT_FOUND, param=param, code=param and "previous_response_not_found")
    return record


def _response_in(record: Record) -> dict[str, Any]:
    response: dict[str, Any] = msgspec.json.decode(record.response)
    if record.state == "lost":
        error = {"code": "server_error", "message": "the gateway's worker ended while the response was running"}
        return response | {"status": "failed", "error": error}
    return response | {"status": "cancelled"} if record.state == "cancelled" else response


async def _read(call: Call, body: ResponseBody, owner: Tenant) -> tuple[list[dict[str, Any]], Generation]:
    """Returns the whole conversation, and the generation that answers it."""
    previous = None
    if (previous_id := body.previous_response_id) is not None:
        previous = _found(await call.services.store.get(owner, previous_id), previous_id, "previous_response_id")
        if previous.state == "running":
            raise ApiError("previous_response_id names a response that is still running", param="previous_response_id")

    def read() -> tuple[list[dict[str, Any]], Generation]:
        items = input_items(body)
        if previous is not None:
            items = msgspec.json.decode(previous.input_items) + _response_in(previous)["output"] + items
        return items, generation_of(body, items, call.options)

    return await offload(call.body_size + (len(previous.input_items) if previous else 0), read)


async def _generate(run: _Run, has_begun: bool) -> Events:
    """Yields the events of each output, and leaves the last events in the writer.

    Until the response has begun, an error is raised. From then on, it makes the response fail.
    """
    writer = run.writer
    try:
        async with contextlib.aclosing(generate(run.call, run.model, run.generation)) as outputs:
            async for output in outputs:
                if not has_begun:
                    has_begun = True
                    writer.begin()
                await offload(output.num_bytes, writer.add, output)
                if events := writer.take_events():
                    yield events
    except ApiError as error:
        if not has_begun:
            raise
        writer.fail(error)
    else:
        writer.finish(await _count_reasoning(run))


async def _count_reasoning(run: _Run) -> int:
    """The model does not count the reasoning's tokens, so its text is tokenized again."""
    if not run.writer.reasoning:
        return 0
    prompt = {"text_input": "".join(run.writer.reasoning)}
    # A server that is stopping takes no new request, and the answer must not be lost for the sake of this count.
    with contextlib.suppress(ApiError):
        return len(await ids_of(run.call, run.model, prompt, {"add_special_tokens": False}))
    return 0


async def _run_in_foreground(run: _Run) -> Events:
    """The response is stored before its last event is sent, since the client may continue it at once."""
    async with contextlib.aclosing(_generate(run, has_begun=False)) as events:
        async for piece in events:
            yield piece
    if run.input_items is not None:
        await run.call.services.store.add(run.owner, run.id, run.record("done"))
    yield run.writer.take_events()


async def _start_in_background(run: _Run, streams: bool) -> dict[str, Any] | Events:
    queued: dict[str, Any] = run.writer.response | {"output": []}
    run.writer.begin()
    await run.call.services.store.add(run.owner, run.id, run.record("running"))
    pieces = asyncio.Queue[bytes | None]()
    pieces.put_nowait(run.writer.take_events())
    task = asyncio.create_task(_run_in_background(run, pieces))
    tasks = run.call.services.background_tasks
    tasks.add(task)
    task.add_done_callback(tasks.discard)

    async def follow() -> Events:
        while (piece := await pieces.get()) is not None:
            yield piece

    return follow() if streams else queued


async def _run_in_background(run: _Run, pieces: asyncio.Queue[bytes | None]) -> None:
    """Any worker may get the request that cancels the response, so this watches the store."""
    store = run.call.services.store

    async def work() -> None:
        try:
            async with contextlib.aclosing(_generate(run, has_begun=True)) as events:
                async for piece in events:
                    pieces.put_nowait(piece)
        except Exception:
            logger.exception("the gateway failed on request %s", run.id)
            run.writer.fail(ApiError("the gateway failed", HTTPStatus.INTERNAL_SERVER_ERROR))

    working = asyncio.create_task(work())
    try:
        while not working.done() and await store.state(run.owner, run.id) == "running":
            await asyncio.wait([working], timeout=_CANCEL_POLL_SECONDS)
        working.cancel()
        await store.update(run.owner, run.id, run.record("done"))
        pieces.put_nowait(run.writer.take_events())
    finally:
        working.cancel()
        pieces.put_nowait(None)
