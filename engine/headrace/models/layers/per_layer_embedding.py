"""Gemma 4's per-layer embeddings: a second embedding of each token, of which every layer takes a part."""

import torch

from headrace.models.families.embedding_modules import PerLayerEmbeddingSpec
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.recorder import Recorder
from headrace.models.layers.shard import LinearSlice
from headrace_kernels import ops


class PerLayerInputs:
    """Computes the parts of all layers at once, from the tokens and from their ordinary embeddings."""

    def __init__(self, spec: PerLayerEmbeddingSpec, loader: LayerLoader) -> None:
        self._spec = spec
        self.width = loader.model_spec.num_layers * spec.width
        # An id past the model's vocabulary stands for an embedding, so the table must end there.
        known_ids = (slice(0, loader.model_spec.vocab_size),)
        rows = LinearSlice((spec.vocab_size,), known_ids, slice(0, self.width)) if loader.is_local else None
        names = ["embed_tokens_per_layer.weight"]
        self._table = loader.model_loader.matrix(loader.model_spec, names, [spec.vocab_size], self.width, rows)
        self._scale = (spec.width / 2) ** 0.5
        self._media_row = None
        if loader.model_spec.towers and loader.is_local:
            table = loader.model_loader.read_matrix(loader.model_spec, names[0], spec.vocab_size, self.width)
            row = table[spec.media_token_id : spec.media_token_id + 1]
            row = row if isinstance(row, torch.Tensor) else row.dequantize()
            self._media_row = loader.kernels.vector(row.float() * self._scale, torch.float32)
        self._projection = loader.replicated("per-layer inputs", ["per_layer_model_projection"], [self.width])
        # The two terms of the sum each carry its factor.
        self._norm_scales = loader.head_scales("per_layer_projection_norm", 1, spec.width, factor=0.5**0.5)

    def record(self, recorder: Recorder, embeddings: torch.Tensor) -> None:
        inputs = recorder.linear(self._projection, embeddings, "per-layer inputs")
        by_layer = inputs.unflatten(1, (-1, self._spec.width))
        looked_up = recorder.buffer("per-layer rows", self.width)
        # The projection is to be divided by the root of the hidden size, which matters to the norm only through eps.
        eps = recorder.spec.norm_eps * recorder.spec.hidden_size
        if self._media_row is not None:
            # The lookup leaves this row in place for the tokens of images and audio.
            recorder.calls.append(ops.Multiply(self._media_row.expand_as(looked_up)[:, None], looked_up[:, None]))
        recorder.calls += [
            ops.NormRope(by_layer, by_layer, self._norm_scales, eps),
            ops.Embed(self._table, looked_up, scale=self._scale),
            ops.Multiply(looked_up[:, None], inputs[:, None], accumulate=True),
        ]


class PerLayerEmbedding:
    needs_all_tokens = True
    projects_any_rows = True

    def __init__(self, spec: PerLayerEmbeddingSpec, loader: LayerLoader) -> None:
        self._activation = spec.activation
        self._inputs_width = loader.model_spec.num_layers * spec.width
        local = loader.shard.tp_slice(spec.width)
        self._columns = slice(loader.index * spec.width + local.start, loader.index * spec.width + local.stop)
        self._gate_proj = loader.column_parallel("per-layer gate", ["per_layer_input_gate"], [spec.width], [False])
        self._out_proj = loader.row_parallel("per-layer out", "per_layer_projection", spec.width, has_bias=False)

    def buffer_widths(self) -> set[tuple[str, int]]:
        return {("per-layer inputs", 3 * self._inputs_width)}

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        gate = recorder.linear(self._gate_proj, x, "per-layer gate")
        own_input = recorder.buffer("per-layer inputs", self._inputs_width)[:, None, self._columns]
        recorder.calls += [
            ops.Activation(gate, gate, self._activation, gated=False),
            ops.Multiply(gate[:, None], gate[:, None], own_input),
        ]
        return gate

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        recorder.linear_into(self._out_proj, x, out, accumulate)
