"""A request that ends with its prompt, in an embedding or a classifier's scores."""

import numpy as np

from headrace.decoding.base import Decoding
from headrace.protocol.output import Delta, Ending
from headrace.protocol.pooling_head import normalised, run_head, sigmoid
from headrace.scheduling.plan import Share
from headrace.scheduling.step import Outcome, Step


class Pooled(Decoding):
    def prepare(self, share: Share, step: Step) -> None:
        step.hidden += [share.sampled_output] * share.samples

    def commit(self, share: Share, outcome: Outcome) -> list[Delta]:
        return self.advance(share, outcome) if share.samples else []

    def advance(self, share: Share, outcome: Outcome) -> list[Delta]:
        pooling = self.job.pooling
        assert pooling is not None
        values = run_head(pooling.head, outcome.hidden[share.sampled_output])[: pooling.dimensions].copy()
        if not np.isfinite(values).all():
            return self.end(Ending("error", error="the model gave NaN or infinite values; in float16, try bfloat16"))
        if pooling.normalises and pooling.classifies:
            values = sigmoid(values)
        elif pooling.normalises:
            values = normalised(values)
        self.arrays["class_scores" if pooling.classifies else "embedding"] = values[: pooling.truncate_dim]
        return self.end(Ending("stop"))
