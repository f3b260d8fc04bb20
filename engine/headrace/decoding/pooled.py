"""A request that ends with its prompt, in an embedding or a classifier's scores."""

import numpy as np

from headrace.decoding.base import Decoding
from headrace.protocol.output import EngineOutput, Finish
from headrace.protocol.pooling_head import normalized, run_head, sigmoid
from headrace.scheduling.plan import ScheduledSequence
from headrace.scheduling.step import SamplingMetadata, StepOutput


class PoolingDecoding(Decoding):
    def prepare(self, scheduled: ScheduledSequence, sampling: SamplingMetadata) -> None:
        if scheduled.samples:
            sampling.hidden.append(scheduled.sampled_output)

    def commit(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        return self.advance(scheduled, step_output) if scheduled.samples else []

    def advance(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        pooling = self.params.pooling
        assert pooling is not None
        values = run_head(pooling.head, step_output.hidden[scheduled.sampled_output])[: pooling.dimensions].copy()
        if not np.isfinite(values).all():
            return self.end(Finish("error", error="the model gave NaN or infinite values; in float16, try bfloat16"))
        if pooling.normalizes and pooling.classifies:
            values = sigmoid(values)
        elif pooling.normalizes:
            values = normalized(values)
        self.arrays["class_scores" if pooling.classifies else "embedding"] = values[: pooling.truncate_dim]
        return self.end(Finish("stop"))
