"""Reads and writes a request's `kv_transfer_params`, which have vLLM's keys."""

from collections.abc import Mapping
from typing import Any

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.messages import show, unknown_name
from headrace.base.option_types import Flag, Integer, OptionType, Text
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import KvTransferTicket

_TICKET_KEYS = {"remote_host", "remote_port", "remote_request_id"}
_KEYS = {"do_remote_decode", "do_remote_prefill", *_TICKET_KEYS}


def ticket_to_params(ticket: KvTransferTicket) -> dict[str, Any]:
    return {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "remote_host": ticket.host,
        "remote_port": ticket.port,
        "remote_request_id": ticket.id,
    }


def resolve_kv_transfer(config: SamplingConfig, model: ModelInfo) -> tuple[bool, KvTransferTicket | None]:
    """Returns whether the request exports its prompt's KV blocks, and the ticket with which it fetches them."""
    # vLLM's proxies send the keys of other connectors, with no value.
    given = {name: value for name, value in (config.kv_transfer_params or {}).items() if value not in (None, [])}
    unknown = given.keys() - _KEYS
    if unknown:
        raise RequestError(f"kv_transfer_params has an {unknown_name('key', min(map(str, unknown)), _KEYS)}")
    exports_kv = "do_remote_decode" in given and _read(given, "do_remote_decode", Flag())
    fetches = "do_remote_prefill" in given and _read(given, "do_remote_prefill", Flag())
    if (exports_kv and fetches) or (not fetches and given.keys() & _TICKET_KEYS):
        raise RequestError("kv_transfer_params must have do_remote_decode, or be as a prefill engine returned it")
    if (exports_kv or fetches) and (config.open_session or config.session_id):
        raise RequestError("kv_transfer_params cannot be combined with a session")
    if exports_kv and not model.exports_kv:
        raise RequestError("kv_transfer_params asks for a prefill, and this engine has no transfer_port")
    if not fetches:
        return exports_kv, None
    ticket = KvTransferTicket(
        host=_read(given, "remote_host", Text(256)),
        port=_read(given, "remote_port", Integer(1, 65535)),
        id=_read(given, "remote_request_id", Text(64)),
    )
    address = f"{ticket.host}:{ticket.port}"
    if address not in model.peers:
        raise RequestError(f"kv_transfer_params names {show(address)}, which is not among this engine's peers")
    return False, ticket


def _read(given: Mapping[str, Any], name: str, kind: OptionType) -> Any:
    try:
        return kind.convert(given.get(name))
    except (ValueError, OverflowError):
        raise RequestError(f"kv_transfer_params must have {name} as {kind}, not {show(given.get(name))}") from None
