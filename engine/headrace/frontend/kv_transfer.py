"""A front end's part: `kv_transfer_params`, with vLLM's keys."""

from collections.abc import Mapping
from typing import Any

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.option_types import Flag, Integer, Kind, Text, show, unknown_name
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import KvTransferTicket

_ROLES = ("do_remote_decode", "do_remote_prefill")
_OF_TICKETS = {"remote_host": Text(256), "remote_port": Integer(1, 65535), "remote_request_id": Text(64)}


def as_params(ticket: KvTransferTicket) -> dict[str, Any]:
    values = ticket.host, ticket.port, ticket.id
    return {"do_remote_decode": False, "do_remote_prefill": True, **dict(zip(_OF_TICKETS, values, strict=True))}


def resolve_transfer(config: SamplingConfig, model: ModelInfo) -> tuple[bool, KvTransferTicket | None]:
    """Whether to hand the prompt's blocks over, and where to fetch them."""
    # vLLM's proxies send the keys of other connectors, with no value.
    given = {name: value for name, value in (config.kv_transfer_params or {}).items() if value not in (None, [])}
    for name in sorted(map(str, given.keys() - {*_ROLES, *_OF_TICKETS})):
        raise RequestError(f"kv_transfer_params has an {unknown_name('key', name, [*_ROLES, *_OF_TICKETS])}")
    exports_kv, fetches = (_read(given, name, Flag()) if name in given else False for name in _ROLES)
    if (exports_kv and fetches) or (not fetches and given.keys() & _OF_TICKETS.keys()):
        raise RequestError("kv_transfer_params must have do_remote_decode, or be as a prefill engine returned it")
    if (exports_kv or fetches) and (config.open_session or config.session_id):
        raise RequestError("kv_transfer_params cannot be combined with a session")
    if exports_kv and not model.exports_kv:
        raise RequestError("kv_transfer_params asks for a prefill, and this engine has no transfer_port")
    if not fetches:
        return exports_kv, None
    ticket = KvTransferTicket(*(_read(given, name, kind) for name, kind in _OF_TICKETS.items()))
    if (address := f"{ticket.host}:{ticket.port}") not in model.peers:
        raise RequestError(f"kv_transfer_params names {show(address)}, which is not among this engine's peers")
    return False, ticket


def _read(given: Mapping[str, Any], name: str, kind: Kind) -> Any:
    try:
        return kind.convert(given.get(name))
    except (ValueError, OverflowError):
        raise RequestError(f"kv_transfer_params must have {name} as {kind}, not {show(given.get(name))}") from None
