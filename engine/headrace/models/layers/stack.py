"""The model definition that all families share: embeddings, a list of layers and a final norm."""

import functools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from headrace.models.families.embedding_modules import NgramSpec, PerLayerEmbeddingSpec
from headrace.models.families.gathered_modules import LatentAttentionSpec, SparseAttentionSpec
from headrace.models.families.modules import AttentionSpec, Block, CrossAttentionSpec, MlpSpec, MoeSpec
from headrace.models.families.recurrent_modules import GatedDeltaNetSpec, Mamba2Spec, ShortConvSpec
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers import positions
from headrace.models.layers.attention import CrossAttention, SelfAttention
from headrace.models.layers.latent_attention import LatentAttention
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.mlp import Mlp
from headrace.models.layers.moe import Moe
from headrace.models.layers.ngram_embedding import NgramEmbedding
from headrace.models.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInputs
from headrace.models.layers.recorder import FINAL_STATES, ForwardContext, Module, Recorder
from headrace.models.layers.recurrent import GatedDeltaNet, Mamba2, ShortConv
from headrace.models.layers.residual import NormConnection, StreamConnection
from headrace.models.layers.sparse_attention import SparseAttention
from headrace_kernels import ops

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 3
_MODULES: dict[type, Callable[[Any, LayerLoader], Module]] = {
    AttentionSpec: SelfAttention,
    LatentAttentionSpec: LatentAttention,
    SparseAttentionSpec: SparseAttention,
    CrossAttentionSpec: CrossAttention,
    ShortConvSpec: ShortConv,
    GatedDeltaNetSpec: GatedDeltaNet,
    Mamba2Spec: Mamba2,
    MlpSpec: Mlp,
    MoeSpec: Moe,
    PerLayerEmbeddingSpec: PerLayerEmbedding,
    NgramSpec: NgramEmbedding,
}


@dataclass(frozen=True)
class LoadedBlock:
    """A `Block` with its weights."""

    module: Module
    connection: NormConnection | StreamConnection


def load_block(block: Block, loader: LayerLoader) -> LoadedBlock:
    connection = StreamConnection(block.stream_gate, loader) if block.stream_gate else NormConnection(block, loader)
    return LoadedBlock(_MODULES[type(block.module)](block.module, loader), connection)


def _load_layers(spec: DecoderSpec, loader: WeightLoader) -> Iterator[list[LoadedBlock]]:
    """Yields the layers of this rank's pipeline stage."""
    reported_at = time.monotonic()
    for index, layer in enumerate(spec.layers):
        if time.monotonic() - reported_at > _PROGRESS_SECONDS:
            logger.info("loaded %d of %d layers", index, spec.num_layers)
            reported_at = time.monotonic()
        layer_loader = LayerLoader(loader, spec, index)
        blocks = [load_block(block, layer_loader) for block in layer]
        if layer_loader.is_local:
            yield blocks


class LayerStack:
    """The weights that one rank holds of the embeddings, the layers and the final norm."""

    def __init__(self, spec: DecoderSpec, loader: WeightLoader) -> None:
        names = spec.names
        shard = loader.shard
        self.shard = shard
        self.kernels = loader.kernels
        self.spec = shard.local_spec(spec)
        """This has the sizes on this rank, while the argument `spec` has those of the whole model."""

        vocab_rows = slice(0, spec.vocab_size) if shard.is_first else None
        self.embed_tokens = loader.vocab_embedding(spec, names.embedding, vocab_rows)
        self.embed_positions = loader.small_embedding(
            spec, names.position_embedding, spec.max_positions, spec.position_offset
        )
        self.embed_token_types = loader.small_embedding(spec, names.type_embedding, spec.token_types)
        self.embedding_norm = loader.norm(spec, names.embedding_norm) if names.embedding_norm else None
        self.relative_bias = None
        if spec.relative_buckets:
            num_buckets, _ = spec.relative_buckets
            bias = loader.read(spec, f"{names.relative_bias}.weight", num_buckets, spec.num_heads)
            self.relative_bias = bias[:, shard.tp_slice(spec.num_heads)].clone()
        self.per_layer_inputs = None
        if per_layer := next((module for module in spec.modules() if isinstance(module, PerLayerEmbeddingSpec)), None):
            self.per_layer_inputs = PerLayerInputs(per_layer, LayerLoader(loader, spec, 0, prefix=""))
        self.layers = list(_load_layers(spec, loader))
        self.final_norm = loader.norm(spec, names.final_norm) if names.final_norm and shard.is_last else None
        self.final_gate = None
        if spec.streams:
            last_loader = LayerLoader(loader, spec, spec.num_layers - 1, prefix="")
            self.final_gate = StreamConnection(spec.streams.final_gate, last_loader, only_reads=True)

    def modules(self) -> Iterator[Module]:
        return (block.module for layer in self.layers for block in layer)

    def buffer_bytes(self, num_tokens: int) -> int:
        buffers = {buffer for module in self.modules() for buffer in module.buffer_widths()}
        width = 4 * self.spec.hidden_size + sum(width for _, width in buffers)
        if towers := self.spec.towers:
            width += towers.num_deepstack_layers * self.spec.hidden_size
        if streams := self.spec.streams:
            width += 4 * streams.count * self.spec.hidden_size + streams.gate_rank
        return num_tokens * width * self.kernels.activation_dtype.itemsize


class StackRecorder(Recorder):
    """Records the forward pass of a stack.

    When the calls run, they leave the final hidden states in `states`, and their values before the final norm in
    `residual`. These have a row for each token, or with `outputs_only`, a row for each token that gets logits.
    """

    def __init__(self, stack: LayerStack, context: ForwardContext, outputs_only: bool) -> None:
        super().__init__(stack.spec, stack.kernels, stack.shard, context)
        self.inputs = self.buffer("hidden", self.spec.hidden_size)
        self.residual = self.inputs
        if self.spec.streams:
            self.residual = self.buffer("streams", self.spec.streams.count * self.spec.hidden_size)
        self.carried = [self.residual]
        """The buffers that go from one pipeline stage to the next."""
        if stack.per_layer_inputs:
            self.carried.append(self.buffer("per-layer inputs", stack.per_layer_inputs.width))
        if stack.relative_bias is not None:
            bias = positions.relative_attention_bias(self.spec, stack.relative_bias, self.limits.length)
            self.attention_bias = bias.to(self.kernels.device)
        num_deepstack_layers = self.spec.towers.num_deepstack_layers if self.spec.towers else 0
        self.deepstack_inputs = [
            self.kernels.buffer(self.limits.tokens, self.spec.hidden_size).zero_() for _ in range(num_deepstack_layers)
        ]
        self.tapped = self.buffer("taps", len(context.taps) * self.spec.hidden_size) if context.taps else None
        self.states = self._forward(stack, outputs_only)

    def _forward(self, stack: LayerStack, outputs_only: bool) -> torch.Tensor:
        if self.shard.is_first:
            self._embed(stack)
        blocks = [block for layer in stack.layers for block in layer]
        # After the last module that needs all tokens, only those that get logits go on.
        last_full_block = next((block for block in reversed(blocks) if block.module.needs_all_tokens), blocks[0])
        last_full_layer = next(index for index, layer in enumerate(stack.layers) if last_full_block in layer)
        has_late_taps = any(tap == FINAL_STATES or tap > last_full_layer for tap in self.context.taps)
        for index, layer in zip(self.shard.layers(self.spec), stack.layers, strict=True):
            self._tap(index, self.residual)
            for block in layer:
                self._block(block, ends_with_outputs=outputs_only and not has_late_taps and block is last_full_block)
            if index < len(self.deepstack_inputs):
                self._add_to_residual(self.deepstack_inputs[index])
        self._tap(self.spec.num_layers, self.residual)
        if FINAL_STATES in self.context.taps:
            self._tap(FINAL_STATES, self.normed(stack.final_norm, self.residual))
        if outputs_only and has_late_taps:
            self._keep_outputs_only()
        if stack.final_gate and self.shard.is_last:
            return stack.final_gate.read(self, self.residual)
        return self.normed(stack.final_norm, self.residual)

    def _tap(self, tap: int, x: torch.Tensor) -> None:
        for index, wanted in enumerate(self.context.taps):
            if wanted == tap and self.tapped is not None:
                slots = self.tapped.unflatten(1, (len(self.context.taps), -1))
                self.calls.append(ops.Multiply(x[:, None], slots[:, index : index + 1]))

    def _embed(self, stack: LayerStack) -> None:
        scale = self.spec.embedding_scale
        extras = self.context.slots and self.context.slots.extras
        saved = extras.embeddings if extras else None
        self.calls.append(
            ops.Embed(stack.embed_tokens, self.inputs, stack.embed_positions, scale, stack.embed_token_types, saved)
        )
        if stack.embedding_norm:
            self.calls += stack.embedding_norm(self.inputs, self.inputs, self.rows)
        if stack.per_layer_inputs:
            stack.per_layer_inputs.record(self, self.inputs)
        if self.spec.streams:
            streams = self.residual.unflatten(1, (self.spec.streams.count, -1))
            self.calls.append(ops.Multiply(self.inputs[:, None].expand_as(streams), streams))

    def _block(self, block: LoadedBlock, ends_with_outputs: bool) -> None:
        module = block.module
        x = module.forward(self, block.connection.read(self, self.residual))
        gathers_early = module.projects_any_rows and block.connection.writes_any_rows
        if ends_with_outputs and gathers_early:
            self._keep_outputs_only()
            x = self._gather_outputs(x)
        block.connection.write(self, functools.partial(module.project, self, x), self.residual)
        if ends_with_outputs and not gathers_early:
            self._keep_outputs_only()

    def _add_to_residual(self, x: torch.Tensor) -> None:
        if self.rows == ops.Rows.OUTPUTS:
            x = self._gather_outputs(x)
        self.calls.append(ops.Multiply(x[:, None], self.residual[:, None], accumulate=True, rows=self.rows))

    def _keep_outputs_only(self) -> None:
        """Makes the rest of the pass compute only the tokens that get logits."""
        self.residual = self._gather_outputs(self.residual)
        self.rows = ops.Rows.OUTPUTS

    def _gather_outputs(self, x: torch.Tensor) -> torch.Tensor:
        out = self.kernels.buffer(self.limits.outputs, x.shape[1])
        self.calls.append(ops.Gather(x, out))
        return out
