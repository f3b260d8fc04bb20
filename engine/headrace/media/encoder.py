"""Takes a request's files through the encoder cache, the processor and the tower."""

import hashlib
import json
import os
import threading
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import cachetools
import torch

from headrace.media.items import EncodedMedia, EncodingJob, TowerSetup
from headrace.media.processor import ProcessedMedia, Processor
from headrace.media.splicing import check_prompt_length
from headrace.media.tower import Tower
from headrace.models.families.configs import build_config

_MAX_BATCH_VALUES = 2**25
"""A batch takes further files while its inputs have no more values than this."""
_NICENESS = 5
"""On a CPU, the tower gets the cores that steps leave, and about a quarter of one that a step wants too."""


def _shapes(item: ProcessedMedia) -> Hashable:
    """Files with the same shapes make a batch without padding. One with other inputs than tensors stays alone."""
    if not all(isinstance(value, torch.Tensor) and value.ndim for value in item.inputs.values()):
        return id(item)
    return tuple((name, value.shape) for name, value in item.inputs.items())


def _num_values(item: ProcessedMedia) -> int:
    return sum(value.numel() for value in item.inputs.values() if isinstance(value, torch.Tensor))


class MediaEncoder:
    """Any thread may call it. The tower has one thread, which takes waiting files of several requests together."""

    def __init__(self, setup: TowerSetup, tensors: Mapping[str, torch.Tensor]) -> None:
        self._runs_batches = setup.runs_batches
        self._processor = Processor(setup.processor_folder, build_config(json.loads(setup.model_config)), setup.options)
        self.info = self._processor.info
        self._tower = Tower(setup, tensors)
        # On Linux, this lowers the priority of the calling thread alone, and of the threads that torch starts from it.
        niceness = _NICENESS if setup.device == "cpu" else 0
        self._tower_thread = ThreadPoolExecutor(1, "headrace-tower", os.nice, (niceness,))
        self._lock = threading.Lock()
        self._waiting: deque[tuple[ProcessedMedia, Future[EncodedMedia]]] = deque()
        self._cache = cachetools.LRUCache[Hashable, EncodedMedia](
            setup.options.encoder_cache_bytes, getsizeof=lambda item: item.rows.nbytes
        )

    def encode(self, job: EncodingJob) -> list[EncodedMedia]:
        options = self._processor.options_by_kind(json.loads(job.processor_options), (one.kind for one in job.files))
        keys: list[Hashable] = []
        items: dict[Hashable, Any] = {}
        num_tokens = job.num_other_tokens
        for file, is_framed in zip(job.files, job.are_framed, strict=True):
            settings = json.dumps(options[file.kind], sort_keys=True)
            key: Hashable = job.cache_salt, file.kind, is_framed, settings, hashlib.sha256(file.content).digest()
            keys.append(key)
            if key not in items:
                with self._lock:
                    cached = self._cache.get(key)
                items[key] = cached or self._processor.process(file, is_framed, options[file.kind])
            num_tokens += len(items[key].token_ids)
        # A prompt that is too long is refused before the tower spends any time on it.
        check_prompt_length(num_tokens, job.max_prompt_len)

        fresh = [key for key, item in items.items() if isinstance(item, ProcessedMedia)]
        for key, result in zip(fresh, self._submit([items.pop(key) for key in fresh]), strict=True):
            items[key] = result.result()
            if items[key].rows.nbytes <= self._cache.maxsize:
                with self._lock:
                    self._cache[key] = replace(items[key], device_rows=None)
        return [items[key] for key in keys]

    def join_on_device(self, items: Sequence[EncodedMedia]) -> torch.Tensor:
        """Returns all rows as one tensor on the tower's device. Only those from the cache have to be uploaded."""
        stream = self._tower.stream
        with stream.computing():
            parts = [torch.from_numpy(one.rows) if one.device_rows is None else one.device_rows for one in items]
            joined = torch.cat([part.to(stream.device, stream.dtype) for part in parts])
            stream.wait()
        return joined

    def _submit(self, items: list[ProcessedMedia]) -> list[Future[EncodedMedia]]:
        results = [Future[EncodedMedia]() for _ in items]
        with self._lock:
            self._waiting.extend(zip(items, results, strict=True))
        for _ in results:
            self._tower_thread.submit(self._encode_next)
        return results

    def _take_batch(self) -> list[tuple[ProcessedMedia, Future[EncodedMedia]]]:
        with self._lock:
            if not self._waiting:
                return []  # An earlier batch has taken this turn's file.
            first, _ = self._waiting[0]
            size = max(_MAX_BATCH_VALUES // _num_values(first), 1) if self._runs_batches else 1
            batch = [entry for entry in self._waiting if _shapes(entry[0]) == _shapes(first)][:size]
            taken = {result for _, result in batch}
            self._waiting = deque(entry for entry in self._waiting if entry[1] not in taken)
        return batch

    def _encode_next(self) -> None:
        if batch := self._take_batch():
            self._encode(batch)

    def _encode(self, batch: list[tuple[ProcessedMedia, Future[EncodedMedia]]]) -> None:
        try:
            encoded = self._tower.encode([item for item, _ in batch])
        except BaseException as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
                return
        else:
            for (_, result), item in zip(batch, encoded, strict=True):
                result.set_result(item)
            return
        # One file must not fail the others.
        for entry in batch:
            self._encode([entry])
