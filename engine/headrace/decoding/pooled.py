"""A request that ends with its prompt, in an embedding or a classifier's scores."""

import numpy as np

from headrace.decoding.base import Decoding
from headrace.protocol.output import EngineOutput, Finish
from headrace.protocol.pooling_head import normalized, run_head, sigmoid
from headrace.scheduling.plan import ScheduledSequence
from headrace.scheduling.step import SamplingMetadata, StepOutput


class PoolingDecoding(Decoding):
    def prepare(self, scheduled: ScheduledSequence, sampling: SamplingMetadata) -> None:
        pooling = self.params.pooling
        assert pooling is not None
        if not scheduled.samples:
            return
        if pooling.per_token:
            first_token = scheduled.first_token
            sampling.token_states[scheduled.sampled_output] = range(first_token, first_token + scheduled.num_tokens)
        elif pooling.score_token_ids:
            sampling.raw.append(scheduled.sampled_output)
        else:
            sampling.hidden.append(scheduled.sampled_output)

    def commit(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        return self.advance(scheduled, step_output) if scheduled.samples else []

    def advance(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        pooling = self.params.pooling
        assert pooling is not None
        if pooling.score_token_ids:
            true_logit, *false_logits = step_output.raw[scheduled.sampled_output][list(pooling.score_token_ids)]
            values = np.array([true_logit - sum(false_logits)], np.float32)
        else:
            values = run_head(pooling.head, step_output.hidden[scheduled.sampled_output])[: pooling.dimensions].copy()
        if not np.isfinite(values).all():
            return self.end(Finish("error", error="the model gave NaN or infinite values; in float16, try bfloat16"))
        if pooling.normalizes and pooling.classifies:
            values = sigmoid(values)
        elif pooling.normalizes:
            values = normalized(values)
        name = "token_logits" if pooling.per_token else "class_scores" if pooling.classifies else "embedding"
        self.arrays[name] = values[: pooling.truncate_dim]
        return self.end(Finish("stop"))
