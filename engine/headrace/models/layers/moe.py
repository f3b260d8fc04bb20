"""The buffers and kernel calls of mixture-of-experts (MoE) layers."""

import torch

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers import parts
from headrace_kernels import ops
from headrace_kernels.interface import Kernels


class MoeLayer:
    """One instance serves all MoE layers of a stack, which take turns in its buffers."""

    def __init__(self, spec: DecoderSpec, kernels: Kernels, tokens: int) -> None:
        moe = spec.moe
        assert moe is not None
        self.spec = spec
        self.kernels = kernels
        self.tokens = tokens
        self.routes = torch.zeros(len(moe.layers), tokens, moe.top_k, dtype=torch.int32, device=kernels.device)
        """The experts that each token of the step was routed to, in each MoE layer."""
        self.expert_load = torch.zeros(len(moe.layers), moe.num_experts, dtype=torch.int64, device=kernels.device)
        """How many tokens have been routed to each expert of each MoE layer."""
        self._moe = moe
        self._topk_weights = torch.zeros(tokens, moe.top_k, device=kernels.device)
        self._router_logits = kernels.buffer(tokens, moe.num_experts, torch.float32)
        self._gate_up = kernels.buffer(tokens * moe.top_k, 2 * moe.intermediate_size)
        self._activated = kernels.buffer(tokens * moe.top_k, moe.intermediate_size)
        self._expert_outputs = kernels.buffer(tokens * moe.top_k, spec.hidden_size)

    def routing(self, layer: int, experts: parts.Experts, x: torch.Tensor) -> list[ops.Op]:
        """Returns the calls that choose each token's experts."""
        return [*experts.router(x, self._router_logits, ops.Rows.TOKENS), self._route(layer)]

    def calls(
        self, layer: int, experts: parts.Experts, x: torch.Tensor, out: torch.Tensor, accumulate: bool
    ) -> list[ops.Op]:
        """Returns the calls that route the tokens and run this rank's experts on them."""
        run_experts = ops.Experts(
            x,
            out,
            self._route(layer),
            experts.ups,
            experts.downs,
            self.spec.activation,
            self._gate_up,
            self._activated,
            self._expert_outputs,
            experts.first,
            accumulate,
        )
        return [*self.routing(layer, experts, x), *experts.fetches, run_experts]

    def _route(self, layer: int) -> ops.Route:
        index = self._moe.layers.index(layer)
        return ops.Route(
            self._router_logits, self.routes[index], self._topk_weights, self._moe.normalizes, self.expert_load[index]
        )
