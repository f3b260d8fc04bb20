"""The process of a rank other than 0. It holds its shard, and does as it is told."""

import contextlib
import functools
import gc
import json
import logging
import os
import queue
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import safetensors.torch
import torch
import zmq

from headrace.api.config import ExecutorConfig
from headrace.base.errors import HeadraceError, first_line
from headrace.base.host import release_freed_memory
from headrace.base.logs import log_to_stderr
from headrace.ipc.auth import inherited_secret
from headrace.ipc.channel import Channel
from headrace.ipc.codec import encode
from headrace.ipc.launch import Launch
from headrace.ipc.processes import die, end_with_parent, run_or_exit, start_vital_thread
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.loading import open_model
from headrace.parallel import commands
from headrace.parallel.adapter_bank import ShardBank
from headrace.parallel.collectives import LinkedShard
from headrace.parallel.groups import open_store
from headrace.runner.model_loader import load_network
from headrace.runner.sizing import usable_memory
from headrace.runner.worker import Worker
from headrace.startup.adapters import count_slots, open_adapters
from headrace.startup.device import open_device, resolve_config

logger = logging.getLogger("headrace.follower")

_LAST_WORDS_SECONDS = 0.5  # so that rank 0 learns the reason before the loss


class _Updated(Mapping[str, torch.Tensor]):
    """Weights that only rank 0 keeps in host memory."""

    def __init__(self, names: list[str], follower: "_Follower") -> None:
        self._names, self._follower = set(names), follower

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._follower.fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Follower:
    """A thread of its own listens, so that it ends with rank 0 even while a collective waits."""

    _device: Worker

    def __init__(self, launch: Launch) -> None:
        self._launch, self._rank = launch, launch.rank or 0
        self._orders, self._weights = queue.SimpleQueue[tuple[int, commands.Order]](), queue.SimpleQueue[bytes]()
        self._aside = ThreadPoolExecutor(2, "headrace-aside")
        self._channel = Channel(zmq.DEALER, copies=False, secret=inherited_secret(launch.address))
        self._channel.connect(f"tcp://{launch.address}:{launch.port}")
        self._channel.send(encode(commands.Hello(self._rank)))

    def listen(self) -> None:
        while True:
            for (payload,) in self._channel.receive(None):
                number, order = commands.decode_order(payload.buffer)
                match order:
                    case commands.Stop():
                        os._exit(0)
                    case commands.Weight(content):
                        self._weights.put(content)
                    case commands.Checksum() | commands.FillSlot():  # steps go on meanwhile
                        self._aside.submit(self._obey, number, order)
                    case _ if not isinstance(order, commands.Ping):
                        self._orders.put((number, order))
            if self._channel.broken:
                die(f"rank {self._rank} has lost rank 0, or their secrets differ")

    def run(self) -> None:
        while True:
            self._obey(*self._orders.get())

    def fetch(self, name: str) -> torch.Tensor:
        self._channel.send(encode(commands.Want(name)))
        return safetensors.torch.load(self._weights.get())[name]

    def _obey(self, number: int, order: commands.Order) -> None:
        try:
            value = self._perform(order)
        except Exception as error:
            if not isinstance(error, HeadraceError):
                logger.error("rank %d failed", self._rank, exc_info=error)
            with contextlib.suppress(zmq.ZMQError):
                self._channel.send(encode(commands.Failed(first_line(error))))
            time.sleep(_LAST_WORDS_SECONDS)
            die(f"on rank {self._rank}, {first_line(error)}")
        if number:
            done = commands.Done(number, array=value) if isinstance(value, np.ndarray) else commands.Done(number, value)
            self._channel.send(encode(done))

    def _perform(self, order: commands.Order) -> object:
        match order:
            case commands.Run() if runner := self._device.runner:
                runner.note_sampled(order.sampled)
                runner.launch(order.step())
            case commands.Read(blocks) if runner := self._device.runner:
                return runner.read_blocks(blocks)
            case commands.Open(checkpoint, options):
                self._open(checkpoint, ExecutorConfig(**json.loads(options)))
            case commands.Join(store_port):
                return self._join(store_port)
            case commands.Build(capacity):
                self._device = self._make_device(capacity)
                del self._make_device  # which would keep the first weights alive
                release_freed_memory()
                gc.freeze()
            case commands.Release(tags):
                self._device.release(tags)
            case commands.Resume(tags):
                self._device.resume(tags)
            case commands.Update(names):
                self._device.load_weights(replace(self._device.source, twins={}, replaced=_Updated(names, self)))
            case commands.Checksum():
                return self._device.checksum()
            case commands.FillSlot(slot, pairs) if adapters := self._device.adapters:
                adapter = adapters.bank.pack({(site, part): (down, up) for site, part, down, up in pairs}, None)
                adapters.bank.load(slot, adapter).result()
        return None

    def _open(self, checkpoint: str, config: ExecutorConfig) -> None:
        self._model = open_model(
            checkpoint, replace(config.load_config, revision=None, tokenizer=None, chat_template=None)
        )
        self._config = replace(resolve_config(config, self._model, self._launch.position), storage=None)
        self._kernels = open_device(self._model, self._config)
        torch.set_num_threads(self._config.threads or 1)
        torch.cuda.set_device(self._kernels.device.index if self._kernels.device.type == "cuda" else -1)

    def _join(self, store_port: int) -> int:
        config, kernels, spec = self._config, self._kernels, self._model.spec
        store = open_store(self._launch.address, store_port, hosts=False)
        shard = LinkedShard.join(store, self._rank, config.parallel_config, kernels.device)
        attention = KvCacheSpec.of(spec, config.cache_config, kernels, config.speculative_config.drafts_trees, shard)
        loaded = load_network(self._model, config.load_config, kernels, shard, hashes=False)
        unnamed = replace(config, lora=None, pinned_loras=(), max_loras=count_slots(config, kernels))
        bank = functools.partial(ShardBank, loaded.cuts)
        adapters = open_adapters(unnamed, kernels, loaded.sites, spec.names.prefixes, bank)
        self._make_device = lambda capacity: Worker(
            capacity, config.load_config, kernels, loaded, adapters, attention, {}
        )
        return usable_memory(kernels.device, config.gpu_memory_utilization)


def main(launch: Launch) -> None:
    follower = _Follower(launch)
    start_vital_thread(follower.listen)
    follower.run()


if __name__ == "__main__":
    log_to_stderr()
    logging.getLogger("headrace").setLevel(logging.ERROR)  # rank 0 says the same
    end_with_parent()
    run_or_exit(lambda: main(Launch.read(sys.argv[1])))
