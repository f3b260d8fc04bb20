"""The buffers and kernel calls of a stack's layers with experts."""

import functools

import torch

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers import parts
from headrace_kernels import ops
from headrace_kernels.interface import Kernels


class MoeLayer:
    def __init__(self, spec: DecoderSpec, kernels: Kernels, tokens: int) -> None:
        assert spec.moe is not None
        self.spec, self.kernels, self.tokens, self._mixture = spec, kernels, tokens, (mixture := spec.moe)
        count, device = len(mixture.layers), kernels.device
        self.routes = torch.zeros(count, tokens, mixture.top_k, dtype=torch.int32, device=device)
        self.load = torch.zeros(count, mixture.num_experts, dtype=torch.int64, device=device)
        self._shares = torch.zeros(tokens, mixture.top_k, device=device)
        self._logits = kernels.buffer(tokens, mixture.num_experts, torch.float32)
        by_choice = functools.partial(kernels.buffer, tokens * mixture.top_k)
        self._room = (
            by_choice(2 * mixture.intermediate_size),
            by_choice(mixture.intermediate_size),
            by_choice(spec.hidden_size),
        )

    def _route(self, layer: int) -> ops.Route:
        place = self._mixture.layers.index(layer)
        return ops.Route(self._logits, self.routes[place], self._shares, self._mixture.normalizes, self.load[place])

    def routing(self, layer: int, experts: parts.Experts, x: torch.Tensor) -> list[ops.Op]:
        return [*experts.router(x, self._logits, ops.Rows.TOKENS), self._route(layer)]

    def calls(
        self, layer: int, experts: parts.Experts, x: torch.Tensor, out: torch.Tensor, accumulate: bool
    ) -> list[ops.Op]:
        room, weights = self._room, (experts.ups, experts.downs)
        mixed = ops.Experts(
            x, out, self._route(layer), *weights, self.spec.activation, *room, experts.first, accumulate
        )
        return [*self.routing(layer, experts, x), *experts.fetches, mixed]
