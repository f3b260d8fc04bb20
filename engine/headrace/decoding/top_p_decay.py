"""Top-p decay: each token lowers top-p, until a reset id restores it."""

import dataclasses

from headrace.protocol.request import EngineRequest, SamplingParams


class TopPDecay:
    """Follows one sequence, and looks at each of its tokens once."""

    def __init__(self, request: EngineRequest) -> None:
        self._sampling = request.sampling
        self._num_seen = len(request.prompt_token_ids)
        self._reset_at = len(request.prompt_token_ids)

    def sampling_after(self, token_ids: list[int]) -> SamplingParams:
        """`token_ids` is the whole sequence, which may only have grown since the last call."""
        sampling = self._sampling
        for position in range(self._num_seen, len(token_ids)):
            if token_ids[position] in sampling.top_p_reset_ids:
                self._reset_at = position + 1
        self._num_seen = len(token_ids)
        age = len(token_ids) - self._reset_at
        if not age:
            return sampling
        top_p = max(sampling.top_p * sampling.top_p_decay**age, sampling.top_p_min, 1e-30)
        return dataclasses.replace(sampling, top_p=top_p)
