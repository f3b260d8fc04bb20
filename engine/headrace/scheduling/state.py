"""Requests and their sequences, while the engine has them."""

from dataclasses import dataclass, field

from headrace.core.protocol import Ending, Job
from headrace.kv.manager import SequenceBlocks


@dataclass(slots=True, eq=False)
class RequestState:
    """Its sequences are admitted and preempted together."""

    job: Job
    arrived_at: float
    sequences: list["Sequence"] = field(default_factory=list)
    started_at: float | None = None
    num_cached_tokens: int = 0
    num_preemptions: int = 0

    @property
    def unfinished(self) -> list["Sequence"]:
        return [sequence for sequence in self.sequences if sequence.ending is None]


@dataclass(slots=True, eq=False)
class Sequence:
    request: RequestState
    index: int
    token_ids: list[int]
    blocks: SequenceBlocks
    row: int | None = None
    num_computed: int = 0
    """Tokens whose KV is in the pool, or will be once the steps in flight have run."""
    num_pending: int = 0
    """Tokens that steps in flight are sampling. Only the device knows them."""
    steps_in_flight: int = 0
    ending: Ending | None = None

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.request.job.prompt)

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_pending

    @property
    def gap(self) -> int:
        """Tokens to compute before the next one can be sampled: a prompt, part of one, or the last token."""
        if self.ending is not None or self.num_generated + self.num_pending >= self.request.job.stopping.max_tokens:
            return 0
        if self.num_pending and self.request.job.needs_last_token:
            return 0
        return self.length - self.num_computed
