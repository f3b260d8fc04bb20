"""The program of each rank other than 0. It holds its shard of the model, and carries out rank 0's commands."""

import contextlib
import functools
import gc
import json
import logging
import os
import queue
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import safetensors.torch
import torch
import zmq

from headrace.adapters.adapter import AdapterWeights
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
from headrace.parallel.collectives import DistributedShard
from headrace.parallel.groups import open_store
from headrace.runner.block_copier import pinned_copy
from headrace.runner.model_loader import load_network
from headrace.runner.sizing import Capacity, usable_memory
from headrace.runner.worker import Worker, WorkerSetup, cuda_index
from headrace.scheduling.step import DraftPass
from headrace.startup.adapters import count_lora_slots, open_adapters
from headrace.startup.device import open_device, resolve_config
from headrace.startup.heads import load_layer_head
from headrace.startup.pinning import cores_to_pin, on_nodes_of

logger = logging.getLogger("headrace.follower")

_EXIT_DELAY_SECONDS = 0.5
"""A follower that fails waits this long, so that rank 0 learns the reason before it notices the loss."""


class _UpdatedWeights(Mapping[str, torch.Tensor]):
    """The updated weights, which only rank 0 keeps in host memory. Each lookup fetches one from there."""

    def __init__(self, names: list[str], fetch: Callable[[str], torch.Tensor]) -> None:
        self._names = set(names)
        self._fetch = fetch

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Follower:
    """One thread listens and another runs the commands, so that it ends with rank 0 even while a collective waits.

    The commands `Open`, `Join` and `Build` come first, in this order, and set the attributes that start out unset.
    """

    _worker_setup: WorkerSetup
    _worker: Worker

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._rank = launch.rank or 0
        self._commands = queue.SimpleQueue[tuple[int, commands.Command]]()
        self._weights = queue.SimpleQueue[bytes]()
        self._background = ThreadPoolExecutor(2, "headrace-aside")
        self._channel = Channel(zmq.DEALER, copies=False, secret=inherited_secret(launch.address))
        self._channel.connect(f"tcp://{launch.address}:{launch.port}")
        self._channel.send(encode(commands.Hello(self._rank)))

    def listen(self) -> None:
        while True:
            for (payload,) in self._channel.receive(None):
                command_id, command = commands.decode_command(payload.buffer)
                match command:
                    case commands.Ping():
                        pass
                    case commands.Stop():
                        os._exit(0)
                    case commands.Weight(content):
                        self._weights.put(content)
                    case commands.Checksum() | commands.LoadAdapter():  # Steps go on while these run.
                        self._background.submit(self._execute_and_reply, command_id, command)
                    case _:
                        self._commands.put((command_id, command))
            if self._channel.is_broken:
                die(f"rank {self._rank} has lost rank 0, or their secrets differ")

    def run(self) -> None:
        while True:
            self._execute_and_reply(*self._commands.get())

    def _execute_and_reply(self, command_id: int, command: commands.Command) -> None:
        """Any error ends the process, since the ranks are then out of step."""
        try:
            result = self._execute(command)
        except Exception as error:
            if not isinstance(error, HeadraceError):
                logger.error("rank %d failed", self._rank, exc_info=error)
            with contextlib.suppress(zmq.ZMQError):
                self._channel.send(encode(commands.Failed(first_line(error))))
            time.sleep(_EXIT_DELAY_SECONDS)
            die(f"on rank {self._rank}, {first_line(error)}")
        if not command_id:
            return
        if isinstance(result, np.ndarray):
            self._channel.send(encode(commands.Done(command_id, array=result)))
        else:
            self._channel.send(encode(commands.Done(command_id, value=result)))

    def _execute(self, command: commands.Command) -> object:
        match command:
            case commands.Run() if runner := self._worker.runner:
                runner.write_sampled(command.sampled)
                runner.execute_model(self._pinned(command).step())
                runner.sample_tokens()
            case commands.Draft(run, sources, depth) if runner := self._worker.runner:
                runner.draft(DraftPass(run.step(), sources, depth))
            case commands.ReadBlocks(blocks) if runner := self._worker.runner:
                return runner.read_blocks(blocks)
            case commands.Open(checkpoint, options):
                self._open(checkpoint, ExecutorConfig(**json.loads(options)))
            case commands.Join(store_port):
                return self._join(store_port)
            case commands.Build(capacity):
                self._build(capacity)
            case commands.Release(tags):
                self._worker.release(tags)
            case commands.Resume(tags):
                self._worker.resume(tags)
            case commands.UpdateWeights(names):
                updated = _UpdatedWeights(names, self._fetch_weight)
                self._worker.load_weights(replace(self._worker.source, tied_aliases={}, replaced=updated))
            case commands.Checksum():
                return self._worker.checksum()
            case commands.LoadAdapter(slot, pairs, factors, embeddings) if adapters := self._worker.adapters:
                weights = AdapterWeights(
                    {(site, part): (down, up) for site, part, down, up in pairs},
                    {(site, part): values for site, part, values in factors},
                    next(iter(embeddings), None),
                )
                adapters.bank.load(slot, adapters.bank.pack(weights, None)).result()
        return None

    def _pinned(self, command: commands.Run) -> commands.Run:
        """A copy to a GPU from memory that is not pinned would make the host wait."""
        if self._kernels.device.type == "cuda":
            command.writes = [(block, pinned_copy(content)) for block, content in command.writes]
        return command

    def _open(self, checkpoint: str, config: ExecutorConfig) -> None:
        load_config = replace(config.load_config, revision=None, tokenizer=None, chat_template=None)
        self._model = open_model(checkpoint, load_config)
        self._config = replace(resolve_config(config, self._model, self._launch.gpu_index), storage=None)
        self._cores = cores_to_pin(self._config, self._launch.gpu_index)
        self._kernels = open_device(self._model, self._config, self._cores)
        torch.set_num_threads(self._config.threads or 1)
        torch.cuda.set_device(cuda_index(self._kernels.device))

    def _join(self, store_port: int) -> int:
        """Joins the process groups and loads the weights. Returns the memory that is left for the KV pool."""
        config = self._config
        kernels = self._kernels
        spec = self._model.spec
        store = open_store(self._launch.address, store_port, hosts=False)
        shard = DistributedShard.open(store, self._rank, config.parallel_config, kernels.device)
        shard.connect(kernels.device)
        kv_spec = KvCacheSpec.of(spec, config.cache_config, kernels, config.speculative_config.drafts_trees, shard)
        with on_nodes_of(self._cores):
            head = load_layer_head(self._model, config, kernels, shard, with_digest=False)
            loaded = load_network(self._model, config.load_config, kernels, shard, with_digest=False)
        if head is not None:
            kv_spec = kv_spec.with_head(head.layer_spec, kernels)
        # A follower needs only the slots, since rank 0 reads the adapters and sends them.
        slots_config = replace(config, lora=None, pinned_loras=(), max_loras=count_lora_slots(config, kernels))
        make_bank = functools.partial(ShardBank, loaded)
        adapters = open_adapters(slots_config, kernels, loaded, make_bank)
        self._worker_setup = WorkerSetup(config.load_config, kernels, loaded, adapters, kv_spec, {}, head)
        return usable_memory(kernels.device, config.gpu_memory_utilization, has_peers=True)

    def _build(self, capacity: Capacity) -> None:
        self._worker = Worker(self._worker_setup, capacity)
        del self._worker_setup  # It would keep the first weights alive.
        release_freed_memory()
        gc.freeze()

    def _fetch_weight(self, name: str) -> torch.Tensor:
        self._channel.send(encode(commands.WantWeight(name)))
        return safetensors.torch.load(self._weights.get())[name]


def main(launch: Launch) -> None:
    follower = _Follower(launch)
    start_vital_thread(follower.listen)
    follower.run()


if __name__ == "__main__":
    log_to_stderr()
    logging.getLogger("headrace").setLevel(logging.ERROR)  # Rank 0 logs the same warnings.
    end_with_parent()
    run_or_exit(lambda: main(Launch.from_json(sys.argv[1])))
