"""Builds the store and the device slots for the LoRA adapters that a configuration asks for."""

from collections.abc import Sequence
from pathlib import Path

import torch

from headrace.adapters.bank import MakeBank
from headrace.adapters.store import AdapterStore
from headrace.api.config import LORA_CACHE_BYTES, ExecutorConfig
from headrace.base.errors import HeadraceError, StartupError
from headrace.base.messages import unknown_name
from headrace.protocol.model_info import AdapterInfo, LoraSite
from headrace_kernels.interface import Kernels

_LORA_OPTIONS = {"lora", "lora_folders", "max_lora_rank", "lora_cache_bytes", "pinned_loras"}
_DEFAULT_NUM_SLOTS = 8
_DEFAULT_MAX_RANK = 64


def count_lora_slots(config: ExecutorConfig, kernels: Kernels) -> int:
    """On a CPU, slots cost nothing until they are filled, so there are some by default.

    On a GPU they take memory from the KV pool and need more graphs, so there are none unless a LoRA option is set.
    """
    if config.max_loras is not None:
        return config.max_loras
    if kernels.replays_shapes and _LORA_OPTIONS.isdisjoint(config.changed()):
        return 0
    return _DEFAULT_NUM_SLOTS


def open_adapters(
    config: ExecutorConfig, kernels: Kernels, sites: Sequence[LoraSite], prefixes: Sequence[str], make_bank: MakeBank
) -> AdapterStore | None:
    """Returns None if the engine takes no adapters."""
    given = sorted(config.changed().keys() & _LORA_OPTIONS)
    num_slots = count_lora_slots(config, kernels)
    if not sites and (given or config.max_loras):
        raise StartupError("adapters need Headrace's own layers, and this model runs through transformers'")
    if not num_slots and given:
        raise StartupError(f"{given[0]} would have no effect, since max_loras is 0")
    if not (num_slots and sites):
        return None
    folders = config.lora or {}
    if unknown := set(config.pinned_loras) - folders.keys():
        raise StartupError(f"pinned_loras has an {unknown_name('adapter', min(unknown), folders or ['none'])}")

    info = AdapterInfo(list(sites), config.max_lora_rank or _DEFAULT_MAX_RANK, torch.finfo(kernels.dtype).max)
    cache_bytes = config.lora_cache_bytes or LORA_CACHE_BYTES
    roots = [Path(folder).expanduser().resolve() for folder in config.lora_folders]
    store = AdapterStore(make_bank(kernels, info, num_slots), cache_bytes, prefixes, config.allow_pickle, roots)
    _add_named_adapters(store, config)
    return store


def _add_named_adapters(store: AdapterStore, config: ExecutorConfig) -> None:
    """Reads every named adapter once, the pinned ones first, so that a bad one stops the start."""
    folders = config.lora or {}
    for name in sorted(folders, key=lambda name: name not in config.pinned_loras):
        try:
            store.add_folder(name, Path(folders[name]).expanduser().absolute(), name in config.pinned_loras)
        except HeadraceError as error:
            raise StartupError(str(error)) from None
