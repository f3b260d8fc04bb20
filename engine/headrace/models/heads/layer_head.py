"""The weights and the passes of an MTP or EAGLE-3 head."""

import functools
from dataclasses import replace

import torch

from headrace.base.errors import StartupError
from headrace.models.checkpoint.weights import Checkpoint, DigestedWeights
from headrace.models.heads.interface import HeadPrograms
from headrace.models.heads.spec import LayerHeadSpec
from headrace.models.layers import parts
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.loader import WeightLoader, stored_name
from headrace.models.layers.network import ForwardPass, Taps
from headrace.models.layers.recorder import ForwardContext, Recorder
from headrace.models.layers.shard import Shard
from headrace.models.layers.stack import load_block
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits
from headrace_kernels.interface import Kernels

_TOKENS = ops.Rows.TOKENS
_OUTPUTS = ops.Rows.OUTPUTS


class LayerHead:
    """A `DraftHead`. Its keys and values for a position lie in the same blocks as the model's.

    With one layer, those depend only on the head's inputs. So the head follows a step without attention or an MLP.
    """

    def __init__(
        self, spec: LayerHeadSpec, kernels: Kernels, shard: Shard, quantization: str, with_digest: bool
    ) -> None:
        decoder = spec.decoder
        hidden_size = decoder.hidden_size
        checkpoint = spec.open_weights()
        weights = DigestedWeights(checkpoint, with_digest)
        loader = WeightLoader(weights, kernels, quantization, shard=shard)
        self.taps = spec.taps
        self.layer_spec = shard.local_spec(decoder)
        self._spec = spec
        self._kernels = kernels
        self._shard = shard

        num_inputs = len(spec.taps) * spec.tap_size if spec.is_eagle else 2 * hidden_size
        outside = LayerLoader(loader, decoder, 0, prefix="")
        self._projection = outside.replicated("head", [spec.projection], [hidden_size], num_inputs)
        self._embedding_norm = loader.norm(decoder, spec.embedding_norm)
        self._hidden_norm = loader.norm(decoder, spec.hidden_norm)
        attention, feed_forward = decoder.layers[0]
        attention_inputs = 2 * hidden_size if spec.is_eagle else hidden_size
        self._attention = load_block(attention, LayerLoader(loader, decoder, 0, input_size=attention_inputs))
        self._feed_forward = load_block(feed_forward, LayerLoader(loader, decoder, 0))
        self._final_norm = loader.norm(decoder, str(decoder.names.final_norm))
        self._embed_tokens = None
        if decoder.names.embedding:
            self._embed_tokens = loader.vocab_embedding(decoder, decoder.names.embedding, slice(0, decoder.vocab_size))
        self._lm_head = None
        if spec.draft_vocab_size is not None:
            self._lm_head = _ReducedLmHead(spec, spec.draft_vocab_size, checkpoint, loader)
        self.digest = weights.digest() if with_digest else ""
        checkpoint.close()

    def buffer_bytes(self, limits: BatchLimits) -> int:
        """Most of the layer's buffers are the model's own, so this is more than the head takes."""
        modules = self._attention.module, self._feed_forward.module
        width = sum(width for module in modules for _, width in module.buffer_widths())
        width += 6 * self.layer_spec.hidden_size + len(self.taps) * self._spec.tap_size
        logits_bytes = 4 * limits.outputs * self.layer_spec.vocab_size
        return limits.tokens * width * self._kernels.activation_dtype.itemsize + 2 * logits_bytes

    def build(self, context: ForwardContext, forward: ForwardPass) -> HeadPrograms:
        assert forward.taps is not None
        own_context = replace(context, kv_cache_spec=context.kv_cache_spec.of_head(), slots=None)
        recorder = Recorder(self.layer_spec, self._kernels, self._shard, own_context, forward.taps.buffers)
        # These rows hold the hidden states of a step's tokens, and later those of the outputs of the head's last pass.
        states = forward.taps.states
        if self._spec.is_eagle:
            states = recorder.linear(self._projection, states, "head states")
        self._attend(recorder, forward.taps, states)
        writes = [index for index, call in enumerate(recorder.calls) if isinstance(call, ops.RopeWrite | ops.Store)]
        kv_calls = [call for call in recorder.calls[: writes[-1] + 1] if not isinstance(call, ops.Index)]

        recorder.calls = []
        self._record_pass(recorder, forward.taps, states, forward.logits)
        build = functools.partial(self._kernels.build, batch=context.batch)
        return HeadPrograms([build(recorder.calls)], build(kv_calls), recorder.rope_tables)

    def _attend(self, recorder: Recorder, taps: Taps, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Records the calls up to attention's last projection. Returns the residual, and that projection's input."""
        hidden_size = self.layer_spec.hidden_size
        embeddings = recorder.buffer("head embeddings", hidden_size)
        joined = recorder.heads("head inputs", 2, hidden_size)
        residual = recorder.buffer("head residual", hidden_size)
        table = self._embed_tokens or taps.embed_tokens
        recorder.calls.append(ops.Embed(table, embeddings, scale=self.layer_spec.embedding_scale, shift=1))
        normed = recorder.normed(self._embedding_norm, embeddings)
        recorder.calls.append(ops.Multiply(normed[:, None], joined[:, :1]))
        normed = recorder.normed(self._hidden_norm, hidden)
        recorder.calls.append(ops.Multiply(normed[:, None], joined[:, 1:]))
        if self._spec.is_eagle:
            start = normed if self._spec.norms_residual else hidden
            recorder.calls.append(ops.Multiply(start[:, None], residual[:, None]))
            x = joined.flatten(1)
        else:
            recorder.linear_into(self._projection, joined.flatten(1), residual, accumulate=False)
            x = self._attention.connection.read(recorder, residual)
        return residual, self._attention.module.forward(recorder, x)

    def _record_pass(self, recorder: Recorder, taps: Taps, states: torch.Tensor, logits: torch.Tensor | None) -> None:
        batch = recorder.context.batch
        hidden = recorder.buffer("head hidden", self.layer_spec.hidden_size)
        recorder.calls.append(ops.Gather(states, hidden, _TOKENS, batch.draft_sources))
        residual, x = self._attend(recorder, taps, hidden)
        self._attention.connection.write(
            recorder, functools.partial(self._attention.module.project, recorder, x), residual
        )
        block = self._feed_forward
        x = block.module.forward(recorder, block.connection.read(recorder, residual))
        block.connection.write(recorder, functools.partial(block.module.project, recorder, x), residual)

        # EAGLE-3 goes on from the state before the final norm, and MTP from the one after it.
        before_norm, after_norm = (states, hidden) if self._spec.is_eagle else (hidden, states)
        recorder.calls.append(ops.Gather(residual, before_norm))
        recorder.calls += self._final_norm(before_norm, after_norm, _OUTPUTS)
        if self._lm_head is None:
            recorder.calls += self._shared_lm_head(taps.lm_head, after_norm, logits, batch.limits.outputs)
        elif logits is not None:
            recorder.calls += self._lm_head(after_norm, logits)
        if logits is not None:
            recorder.calls.append(ops.Sample(logits, shift=1))
        recorder.calls += self._shard.broadcast_sampled(batch, shift=1)

    def _shared_lm_head(
        self, lm_head: parts.Linear, x: torch.Tensor, logits: torch.Tensor | None, max_outputs: int
    ) -> list[ops.Op]:
        width = lm_head.weight.outputs
        is_whole = self._shard.tp_size == 1
        if logits is not None and is_whole and logits.shape[1] == width:
            return lm_head(x, logits, _OUTPUTS)
        local_logits = self._kernels.buffer(max_outputs, width, torch.float32)
        calls = lm_head(x, local_logits, _OUTPUTS) + self._shard.gather_logits(local_logits, logits)
        if logits is not None and is_whole:
            calls.append(ops.Multiply(local_logits[:, None], logits[:, None, :width], rows=_OUTPUTS))
        return calls


class _ReducedLmHead:
    """Scores the head's own tokens, and spreads the scores over the model's ids. So both sample with the same noise."""

    def __init__(self, spec: LayerHeadSpec, size: int, checkpoint: Checkpoint, loader: WeightLoader) -> None:
        decoder = spec.decoder
        self._kernels = loader.kernels
        self._token_ids = torch.arange(size)
        offsets_name = stored_name(checkpoint, decoder, "d2t")
        if offsets_name in checkpoint or size != decoder.vocab_size:
            offsets = checkpoint.stored(offsets_name).long()
            if offsets.shape != (size,):
                raise StartupError(f"the head's d2t has the shape {list(offsets.shape)}, but it drafts {size} tokens")
            self._token_ids += offsets
        if self._token_ids.min() < 0 or self._token_ids.max() >= decoder.vocab_size:
            raise StartupError(f"the head's d2t leads to ids outside the model's {decoder.vocab_size}")
        # One more output, which is always minus infinity, stands for all other ids.
        matrix = torch.nn.functional.pad(
            loader.read(decoder, "lm_head.weight", size, decoder.hidden_size), (0, 0, 0, 1)
        )
        bias = torch.nn.functional.pad(torch.zeros(size), (0, 1), value=-torch.inf)
        self._linear = parts.Linear(loader.packer.pack(matrix), self._kernels.vector(bias))

    def __call__(self, x: torch.Tensor, logits: torch.Tensor) -> list[ops.Op]:
        size = len(self._token_ids)
        columns = torch.full((logits.shape[1],), size, dtype=torch.int32)
        columns[self._token_ids] = torch.arange(size, dtype=torch.int32)
        own_logits = self._kernels.buffer(len(logits), size + 1, torch.float32)
        spread = ops.Select(own_logits, logits, columns.to(self._kernels.device), _OUTPUTS)
        return [*self._linear(x, own_logits, _OUTPUTS), spread]
