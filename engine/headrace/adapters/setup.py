"""Builds the adapters' caches that a configuration asks for."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch

from headrace.adapters.bank import Bank
from headrace.adapters.folders import read_folder
from headrace.adapters.store import AdapterStore
from headrace.config import ExecutorConfig
from headrace.core.protocol import AdapterInfo, AdapterUse, Site
from headrace.errors import HeadraceError, StartupError
from headrace.options import unknown_name
from headrace_kernels.interface import Kernels

_SETTINGS = {"lora", "max_lora_rank", "lora_cache_bytes", "pinned_loras"}
_SLOTS, _RANK, _CACHE_BYTES = 8, 64, 2**30


def count_slots(config: ExecutorConfig, kernels: Kernels) -> int:
    """They cost nothing on a CPU until they are filled. On a GPU they take from the KV pool, and need more graphs."""
    is_wanted = not (kernels.replays_shapes and _SETTINGS.isdisjoint(config.changed()))
    return _SLOTS * is_wanted if config.max_loras is None else config.max_loras


def open_adapters(
    config: ExecutorConfig, kernels: Kernels, sites: Sequence[Site], prefixes: Sequence[str]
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
    if len(set(config.pinned_loras)) >= count:
        raise StartupError(f"pinned_loras must leave one of the {count} slots free; raise max_loras")

    info = AdapterInfo(list(sites), config.max_lora_rank or _RANK, list(folders), torch.finfo(kernels.dtype).max)
    read = functools.partial(read_folder, info=info, prefixes=prefixes, allow_pickle=config.allow_pickle)
    paths = {name: Path(folder).expanduser().absolute() for name, folder in folders.items()}
    capacity = config.lora_cache_bytes or _CACHE_BYTES
    store = AdapterStore(Bank(kernels, info, count), paths, read, capacity, config.pinned_loras)
    for name in sorted(folders, key=lambda name: name not in config.pinned_loras):
        try:
            store.claim(AdapterUse(name))[1]()
        except HeadraceError as error:
            raise StartupError(str(error)) from None
    return store
