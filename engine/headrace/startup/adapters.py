"""Builds the adapters' caches that a configuration asks for."""

from collections.abc import Sequence
from pathlib import Path

import torch

from headrace.adapters.bank import MakeBank
from headrace.adapters.store import AdapterStore
from headrace.api.config import LORA_CACHE_BYTES, ExecutorConfig
from headrace.base.errors import HeadraceError, StartupError
from headrace.base.option_types import unknown_name
from headrace.protocol.model_info import AdapterInfo, LoraSite
from headrace_kernels.interface import Kernels

_SETTINGS = {"lora", "lora_folders", "max_lora_rank", "lora_cache_bytes", "pinned_loras"}
_SLOTS, _RANK = 8, 64


def count_slots(config: ExecutorConfig, kernels: Kernels) -> int:
    """They cost nothing on a CPU until they are filled. On a GPU they take from the KV pool, and need more graphs."""
    is_wanted = not (kernels.replays_shapes and _SETTINGS.isdisjoint(config.changed()))
    return _SLOTS * is_wanted if config.max_loras is None else config.max_loras


def open_adapters(
    config: ExecutorConfig, kernels: Kernels, sites: Sequence[LoraSite], prefixes: Sequence[str], make_bank: MakeBank
) -> AdapterStore | None:
    """Reads every named adapter once, so that a bad one stops the start."""
    asked, folders = sorted(config.changed().keys() & _SETTINGS), config.lora or {}
    count = count_slots(config, kernels)
    if not sites and (asked or config.max_loras):
        raise StartupError("adapters need Headrace's own layers, and this model runs through transformers'")
    if not count and asked:
        raise StartupError(f"{asked[0]} would have no effect, since max_loras is 0")
    if not (count and sites):
        return None
    for name in sorted(set(config.pinned_loras) - folders.keys()):
        raise StartupError(f"pinned_loras has an {unknown_name('adapter', name, folders or ['none'])}")

    info = AdapterInfo(list(sites), config.max_lora_rank or _RANK, torch.finfo(kernels.dtype).max)
    capacity = config.lora_cache_bytes or LORA_CACHE_BYTES
    roots = [Path(folder).expanduser().resolve() for folder in config.lora_folders]
    store = AdapterStore(make_bank(kernels, info, count), capacity, prefixes, config.allow_pickle, roots)
    for name in sorted(folders, key=lambda name: name not in config.pinned_loras):
        try:
            store.add_folder(name, Path(folders[name]).expanduser().absolute(), name in config.pinned_loras)
        except HeadraceError as error:
            raise StartupError(str(error)) from None
    return store
