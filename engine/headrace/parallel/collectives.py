"""What the ranks of one engine exchange within a step."""

import functools
from dataclasses import dataclass
from typing import Any, Self

import torch

from headrace.api.layer_configs import (
    ParallelConfig,
)
from headrace.models.layers.moe import MoeLayer
from headrace.models.layers.shard import Shard
from headrace.parallel.groups import add_up, flat, open_group
from headrace_kernels import ops
from headrace_kernels.batch import Batch

_OUTPUTS = ops.Rows.OUTPUTS


@dataclass(frozen=True)
class LinkedShard(Shard):
    stage_group: Any = None
    """The pieces of its stage."""
    pipeline_group: Any = None
    """The same piece of every stage."""
    adds_in_order: bool = True

    @classmethod
    def join(cls, store: Any, rank: int, config: ParallelConfig, device: torch.device) -> Self:
        pieces, stages = config.tensor_parallel, config.pipeline_parallel
        piece, stage = rank % pieces, stages - 1 - rank // pieces
        of_stage = open_group(store, f"stage {stage}", piece, pieces, device) if pieces > 1 else None
        of_pipeline = open_group(store, f"piece {piece}", stage, stages, device) if stages > 1 else None
        return cls(piece, pieces, stage, stages, of_stage, of_pipeline, device.type == "cpu" or config.deterministic)

    def all_reduce(self, x: torch.Tensor, rows: ops.Rows) -> list[ops.Op]:
        def add(count: int) -> None:
            add_up(self.stage_group, flat(x, count), self.adds_in_order)

        return [ops.Exchange(add, rows)] * (self.tp_size > 1)

    def with_pipeline_calls(self, calls: list[ops.Op], residual: torch.Tensor, mixer: MoeLayer | None) -> list[ops.Op]:
        receive, send = (functools.partial(way, residual, mixer) for way in (self._receive, self._send))
        return [*[ops.Exchange(receive)] * (not self.is_first), *calls, *[ops.Exchange(send)] * (not self.is_last)]

    def _send(self, residual: torch.Tensor, mixer: MoeLayer | None, count: int) -> None:
        """The experts' routes and loads travel along, since rank 0 reports them."""
        for tensor in [
            flat(residual, count),
            *(_records(mixer, self.pp_rank + 1, self.pp_size, count) if mixer else ()),
        ]:
            self.pipeline_group.send([tensor.contiguous()], self.pp_rank + 1, 0).wait()

    def _receive(self, residual: torch.Tensor, mixer: MoeLayer | None, count: int) -> None:
        self.pipeline_group.recv([flat(residual, count)], self.pp_rank - 1, 0).wait()
        for tensor in _records(mixer, self.pp_rank, self.pp_size, count) if mixer else ():
            self.pipeline_group.recv([landing := tensor.new_empty(tensor.shape)], self.pp_rank - 1, 0).wait()
            tensor.copy_(landing)

    def gather_logits(self, part: torch.Tensor, logits: torch.Tensor | None) -> list[ops.Op]:
        width = part.shape[1]

        def gather(count: int) -> None:
            landings = [torch.empty_like(flat(part, count)) for _ in range(self.tp_size)]
            self.stage_group.allgather(landings, flat(part, count)).wait()
            for index, landing in enumerate(landings):
                if logits is not None:
                    target = logits[:count, index * width : (index + 1) * width]
                    target.copy_(landing.view(count, -1)[:, : target.shape[1]])

        return [ops.Exchange(gather, _OUTPUTS)] * (self.tp_size > 1)

    def broadcast_sampled(self, batch: Batch) -> list[ops.Op]:
        """From device to device, so that steps can overlap. A first stage that is not the last is told by the host."""

        def share(count: int) -> None:
            self.stage_group.broadcast(batch.sampled[:count], 0).wait()
            if not self.is_leader:
                batch.keep_sampled(count)

        return [ops.Exchange(share, _OUTPUTS)] * (self.pp_size == 1)


def _records(mixer: MoeLayer, stage: int, stages: int, count: int) -> list[torch.Tensor]:
    """Of the layers before a stage."""
    assert mixer.spec.moe is not None
    first = Shard(pp_rank=stage, pp_size=stages).layers(mixer.spec).start
    earlier = sum(layer < first for layer in mixer.spec.moe.layers)
    return [mixer.routes[:earlier, :count], mixer.load[:earlier]] if earlier else []
