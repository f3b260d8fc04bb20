"""Builds the store and the device slots for the LoRA adapters that a configuration asks for."""

from dataclasses import replace
from pathlib import Path

import torch

from headrace.adapters.bank import MakeBank
from headrace.adapters.folders import saved_table_rows
from headrace.adapters.store import AdapterStore
from headrace.adapters.vocabularies import read_vocabulary
from headrace.api.config import LORA_CACHE_BYTES, ExecutorConfig
from headrace.base.errors import HeadraceError, StartupError
from headrace.base.messages import unknown_name
from headrace.models.families.spec import DecoderSpec
from headrace.protocol.model_info import AdapterInfo
from headrace.runner.model_loader import LoadedModel
from headrace_kernels.interface import Kernels

_LORA_OPTIONS = {"lora", "lora_folders", "max_lora_rank", "max_lora_vocab_size", "lora_cache_bytes", "pinned_loras"}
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


def with_lora_vocab_size(config: ExecutorConfig, spec: DecoderSpec) -> ExecutorConfig:
    """Makes room for the embeddings and LM heads of the named adapters, unless the operator has given a size."""
    if config.max_lora_vocab_size is not None:
        return config
    sizes = [saved_table_rows(folder, spec, config.allow_pickle) for folder in _named_folders(config).values()]
    return replace(config, max_lora_vocab_size=max(*sizes, spec.vocab_size)) if any(sizes) else config


def _named_folders(config: ExecutorConfig) -> dict[str, Path]:
    return {name: Path(folder).expanduser().absolute() for name, folder in (config.lora or {}).items()}


def _table_shape(config: ExecutorConfig, kernels: Kernels, spec: DecoderSpec) -> tuple[int, int] | None:
    """On a CPU, room for an adapter's embedding and LM head costs nothing until it is filled."""
    if not spec.generates or spec.encoder:
        if config.max_lora_vocab_size:
            raise StartupError("max_lora_vocab_size applies only to a decoder that generates")
        return None
    default_rows = 0 if kernels.replays_shapes else spec.vocab_size
    num_rows = config.max_lora_vocab_size or default_rows
    return (num_rows, spec.hidden_size) if num_rows else None


def open_adapters(
    config: ExecutorConfig, kernels: Kernels, loaded: LoadedModel, make_bank: MakeBank
) -> AdapterStore | None:
    """Returns None if the engine takes no adapters."""
    sites = loaded.lora_sites
    model = loaded.source.model
    given = sorted(config.changed().keys() & _LORA_OPTIONS)
    num_slots = count_lora_slots(config, kernels)
    if not sites and (given or config.max_loras):
        raise StartupError("adapters need Headrace's own layers, and this model runs through transformers'")
    if not num_slots and given:
        raise StartupError(f"{given[0]} would have no effect, since max_loras is 0")
    if not (num_slots and sites):
        return None
    folders = _named_folders(config)
    if unknown := set(config.pinned_loras) - folders.keys():
        raise StartupError(f"pinned_loras has an {unknown_name('adapter', min(unknown), folders or ['none'])}")

    vocabularies = {name: read_vocabulary(folder, model, config.load_config) for name, folder in folders.items()}
    info = AdapterInfo(
        list(sites),
        config.max_lora_rank or _DEFAULT_MAX_RANK,
        torch.finfo(kernels.dtype).max,
        _table_shape(config, kernels, model.spec),
        {name: vocabulary for name, vocabulary in vocabularies.items() if vocabulary},
    )
    cache_bytes = config.lora_cache_bytes or LORA_CACHE_BYTES
    roots = [Path(folder).expanduser().resolve() for folder in config.lora_folders]
    store = AdapterStore(make_bank(kernels, info, num_slots), cache_bytes, loaded.source, config.allow_pickle, roots)
    _add_named_adapters(store, config)
    return store


def _add_named_adapters(store: AdapterStore, config: ExecutorConfig) -> None:
    """Reads every named adapter once, the pinned ones first, so that a bad one stops the start."""
    folders = _named_folders(config)
    for name in sorted(folders, key=lambda name: name not in config.pinned_loras):
        try:
            store.add_folder(name, folders[name], name in config.pinned_loras)
        except HeadraceError as error:
            raise StartupError(str(error)) from None
