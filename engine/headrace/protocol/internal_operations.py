"""The operations with which an engine's state is recorded and restored. No client can send them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.api.operations import Operation
from headrace.base.option_types import JsonObject, ListOf, Text
from headrace.base.options import option


@dataclass(frozen=True, kw_only=True)
class RestoreWeights(Operation, is_internal=True):
    """Makes a new engine serve the recorded weights. Without a record, it reports one of its own checkpoint."""

    record: Mapping[str, Any] | None = option(None, JsonObject(), "A `WeightRecord`.")


@dataclass(frozen=True, kw_only=True)
class SaveWeights(Operation, is_internal=True):
    """Spools the tensors of the engine's last update, and reports the record that includes it."""

    record: Mapping[str, Any] | None = option(None, JsonObject(), "The `WeightRecord` from before the update.")
    in_use: Sequence[Mapping[str, Any]] = option((), ListOf(JsonObject(), 2**24), "The extents that must stay.")


class InspectWeights(Operation, is_internal=True):
    """Reports why the weights are lost, if they are, and whether the engine could send them to another."""


@dataclass(frozen=True, kw_only=True)
class DigestAdapter(Operation, is_internal=True):
    """Reports the digests of an adapter's files."""

    path: str | None = option(None, Text(4096), "The adapter's folder.")


@dataclass(frozen=True, kw_only=True)
class LoseAdapter(Operation, is_internal=True):
    """Makes the requests that name an adapter unavailable, until it is loaded or unloaded."""

    name: str | None = option(None, Text(256), "The adapter's name.")
    reason: str | None = option(None, Text(2**16), "Why it could not be restored.")
