"""Splits the running sequences into micro-batches, one for each stage of a pipeline."""

from typing import Any

from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import Sequence


class PipelineScheduler(Scheduler):
    """A sequence whose token is in the pipeline sits out, since the first stage would need that token."""

    def __init__(self, stages: int, *parts: Any) -> None:
        super().__init__(*parts)
        self.stages = stages

    def _gaps(self, coasts: bool) -> tuple[list[Sequence], list[Sequence], list[Sequence]]:
        coasting, singles, prompts = (
            [one for one in own if not one.num_pending_tokens] for own in super()._gaps(coasts)
        )
        if coasts:  # or else it drafts, and only one step is in flight
            most = -(-sum(len(request.sequences) for request in self.running.values()) // self.stages)
            coasting, singles = coasting[: max(most - len(singles), 0)], singles[:most]
        return coasting, singles, prompts
