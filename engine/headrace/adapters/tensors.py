"""Reads adapters from TensorRT-LLM's two tensors, `lora_weights` and `lora_config`.

This module imports no torch, so that a frontend can check the tensors before they replace a cached adapter.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from headrace.adapters.adapter import LoraMatrices, split_by_part
from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.tenants import Tenant
from headrace.protocol.model_info import AdapterInfo, LoraSite, ModelInfo
from headrace.protocol.request import LoraRequest

# This maps a module id to a site's role and parts. In NVIDIA's converter, though not in its comments, 5 is the gate
# projection and 7 is the up projection.
_MODULES = {
    0: ("qkv", [0, 1, 2]),
    1: ("qkv", [0]),
    2: ("qkv", [1]),
    3: ("qkv", [2]),
    4: ("out", [0]),
    5: ("mlp in", [0]),
    6: ("mlp out", [0]),
    7: ("mlp in", [1]),
    9: ("cross q", [0]),
    10: ("cross kv", [0]),
    11: ("cross kv", [1]),
    12: ("cross out", [0]),
}
_FUSED_MLP = 5


class _RowLayout(NamedTuple):
    """What a row of `lora_weights` holds."""

    site_index: int
    parts: list[int]
    rank: int
    num_values: int
    """The rest of the row is padding."""


def resolve_adapter(config: SamplingConfig, model: ModelInfo, tenant: Tenant) -> LoraRequest | None:
    """Checks a request's LoRA options, and returns the adapter that they ask for."""
    if config.lora_name is None and config.lora_task_id is None:
        return None
    name = "lora_task_id" if config.lora_name is None else "lora_name"
    if model.adapters is None:
        raise RequestError(f"{name} needs slots for adapters, and this engine has none; see max_loras")
    if config.lora_name is not None:
        if config.lora_task_id is not None:
            raise RequestError("lora_name cannot be combined with lora_task_id")
        return LoraRequest(config.lora_name)
    if config.lora_weights is None:
        return LoraRequest(task_id=config.lora_task_id, tenant=tenant.name)
    rows = tuple(map(tuple, config.lora_config))
    width = check_tensors(config.lora_weights, rows, model.adapters)
    weights = np.ascontiguousarray(config.lora_weights[:, :width])
    return LoraRequest(None, config.lora_task_id, weights, rows, tenant.name)


def check_tensors(weights: np.ndarray, rows: Sequence[Sequence[int]], info: AdapterInfo) -> int:
    """Returns the length of the longest row without its padding."""
    sizes = [layout.num_values for layout in _row_layouts(weights, rows, info)]
    for number, (values, size) in enumerate(zip(weights, sizes, strict=True)):
        if size > len(values) or values[size:].any():
            raise RequestError(
                f"lora_weights does not fit this model: row {number} must have {size} values, and then only zeros"
            )
    if not info.can_hold(weights):
        raise RequestError("lora_weights has values that are not finite in the engine's dtype")
    return max(sizes)


def read_tensors(weights: np.ndarray, rows: Sequence[Sequence[int]], info: AdapterInfo) -> LoraMatrices:
    """Takes tensors that `check_tensors` has passed. It returns views, and so is quick whatever their size."""
    pairs: LoraMatrices = {}
    for values, (index, parts, rank, size) in zip(weights, _row_layouts(weights, rows, info), strict=True):
        site = info.sites[index]
        lora_a, lora_b = np.split(values[:size], [rank * site.inputs])
        pairs |= split_by_part(index, site, parts, lora_a.reshape(rank, -1), lora_b.reshape(-1, rank))
    return pairs


def _row_layouts(weights: np.ndarray, rows: Sequence[Sequence[int]], info: AdapterInfo) -> Iterator[_RowLayout]:
    if len(rows) != len(weights) or any(len(row) != 3 for row in rows):
        raise RequestError(f"lora_config must have a module id, a layer and a rank for each of {len(weights)} rows")
    site_indices = {(site.role, site.layer): index for index, site in enumerate(info.sites)}
    taken: set[tuple[int, int]] = set()
    for module, layer, rank in rows:
        role, parts = _MODULES.get(module, ("", []))
        index = site_indices.get((role, layer))
        if index is None or parts[-1] >= len(info.sites[index].widths):
            raise RequestError(
                f"lora_config has the module id {module} in layer {layer}, which this model cannot adapt"
            )
        if not 0 < rank <= info.max_rank:
            raise RequestError(f"lora_config has the rank {rank}; it must be from 1 to {info.max_rank} (max_lora_rank)")
        site = info.sites[index]
        if module == _FUSED_MLP and _is_fused(site):
            parts = [1, 0]  # The converter swaps the two halves.
        keys = {(index, part) for part in parts}
        if not taken.isdisjoint(keys):
            raise RequestError(f"lora_config adapts the module {module} of layer {layer} twice")
        taken |= keys
        yield _RowLayout(index, parts, rank, rank * (site.inputs + sum(site.widths[part] for part in parts)))


def _is_fused(site: LoraSite) -> bool:
    return len(site.modules) < len(site.widths)
