"""The tensors that the ranks of one engine exchange within a step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from headrace.api.layer_configs import ParallelConfig
from headrace.models.layers.moe import MoeBuffers
from headrace.models.layers.shard import Shard
from headrace.parallel.groups import abort_group, all_reduce, flat_rows, open_group
from headrace_kernels import ops
from headrace_kernels.batch import Batch


@dataclass(frozen=True)
class DistributedShard(Shard):
    """A shard with the process groups that connect it to the other ranks."""

    tp_group: Any = None
    """The ranks with the same `pp_rank`."""
    pp_group: Any = None
    """The ranks with the same `tp_rank`."""
    reduces_in_rank_order: bool = True

    @classmethod
    def open(cls, store: Any, rank: int, config: ParallelConfig, device: torch.device) -> Self:
        """Waits for the other ranks. Rank 0 samples, so it gets the last `pp_rank`."""
        tp_size = config.tensor_parallel
        pp_size = config.pipeline_parallel
        tp_rank = rank % tp_size
        pp_rank = pp_size - 1 - rank // tp_size
        tp_group = open_group(store, f"tp group {pp_rank}", tp_rank, tp_size, device) if tp_size > 1 else None
        pp_group = open_group(store, f"pp group {tp_rank}", pp_rank, pp_size, device) if pp_size > 1 else None
        reduces_in_rank_order = device.type == "cpu" or config.deterministic
        return cls(tp_rank, tp_size, pp_rank, pp_size, tp_group, pp_group, reduces_in_rank_order)

    def connect(self, device: torch.device) -> None:
        """NCCL allocates its buffers at their first use. This uses each, so that the KV pool is sized after that."""
        if device.type != "cuda":
            return
        probe = torch.zeros(1, device=device)
        if self.tp_group is not None:
            self.tp_group.allreduce(probe).wait()
        if not self.is_first:
            self.pp_group.recv([probe], self.pp_rank - 1, 0).wait()
        if not self.is_last:
            self.pp_group.send([probe], self.pp_rank + 1, 0).wait()
        torch.cuda.current_stream(device).synchronize()

    def abort(self) -> None:
        """Ends the collectives that wait for a rank that has gone. Any thread may call it."""
        for group in (self.tp_group, self.pp_group):
            abort_group(group)

    def all_reduce(self, x: torch.Tensor, rows: ops.Rows) -> list[ops.Op]:
        if self.tp_size == 1:
            return []

        def reduce(num_rows: int) -> None:
            all_reduce(self.tp_group, flat_rows(x, num_rows), self.reduces_in_rank_order)

        return [ops.Exchange(reduce, rows, is_capturable=True)]

    def with_pipeline_calls(
        self, calls: list[ops.Op], carried: Sequence[torch.Tensor], moe: MoeBuffers | None
    ) -> list[ops.Op]:
        calls = list(calls)
        if not self.is_first:
            calls.insert(0, ops.Exchange(functools.partial(self._receive, carried, moe)))
        if not self.is_last:
            calls.append(ops.Exchange(functools.partial(self._send, carried, moe)))
        return calls

    def gather_logits(self, part: torch.Tensor, logits: torch.Tensor | None) -> list[ops.Op]:
        if self.tp_size == 1:
            return []
        width = part.shape[1]

        def gather(num_outputs: int) -> None:
            local = flat_rows(part, num_outputs)
            gathered = [torch.empty_like(local) for _ in range(self.tp_size)]
            self.tp_group.allgather(gathered, local).wait()
            if logits is None:
                return
            for tp_rank, rank_logits in enumerate(gathered):
                target = logits[:num_outputs, tp_rank * width : (tp_rank + 1) * width]
                target.copy_(rank_logits.view(num_outputs, -1)[:, : target.shape[1]])

        return [ops.Exchange(gather, ops.Rows.OUTPUTS, is_capturable=True)]

    def broadcast_sampled(self, batch: Batch, shift: int = 0) -> list[ops.Op]:
        """The ids go from device to device, so that steps can overlap. In a pipeline, they go by `commands.Run`."""
        if self.pp_size > 1:
            return []

        def broadcast(num_outputs: int) -> None:
            self.tp_group.broadcast(batch.sampled[:num_outputs], 0).wait()
            if not self.is_leader:
                batch.keep_sampled(num_outputs, shift)

        return [ops.Exchange(broadcast, ops.Rows.OUTPUTS, is_capturable=True)]

    def _send(self, carried: Sequence[torch.Tensor], moe: MoeBuffers | None, num_tokens: int) -> None:
        """Sends the buffers to the next `pp_rank`. The experts' routes and loads go along, as rank 0 reports them."""
        tensors = [flat_rows(buffer, num_tokens) for buffer in carried]
        if moe:
            tensors += self._moe_records_before(self.pp_rank + 1, moe, num_tokens)
        for tensor in tensors:
            self.pp_group.send([tensor.contiguous()], self.pp_rank + 1, 0).wait()

    def _receive(self, carried: Sequence[torch.Tensor], moe: MoeBuffers | None, num_tokens: int) -> None:
        for buffer in carried:
            self.pp_group.recv([flat_rows(buffer, num_tokens)], self.pp_rank - 1, 0).wait()
        if not moe:
            return
        for tensor in self._moe_records_before(self.pp_rank, moe, num_tokens):
            contiguous = tensor.new_empty(tensor.shape)
            self.pp_group.recv([contiguous], self.pp_rank - 1, 0).wait()
            tensor.copy_(contiguous)

    def _moe_records_before(self, pp_rank: int, moe: MoeBuffers, num_tokens: int) -> list[torch.Tensor]:
        """Returns views of the routes and the expert loads of the layers that come before those of this `pp_rank`."""
        first_layer = Shard(pp_rank=pp_rank, pp_size=self.pp_size).layers(moe.spec).start
        num_earlier = sum(1 for layer in moe.layers if layer < first_layer)
        if not num_earlier:
            return []
        return [moe.routes[:num_earlier, :num_tokens], moe.expert_load[:num_earlier]]
