"""Requests and their sequences, while the engine has them."""

from dataclasses import dataclass, field

import numpy as np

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
    needs_last_token: bool = False
    next_scored: int | None = None
    """The first place of the prompt whose logits are wanted, and that no step has yet been planned to give."""
    fork_at: int | None = None
    """While set, only the first unfinished sequence runs. The others will share this many of its tokens."""

    @property
    def unfinished(self) -> list["Sequence"]:
        return [sequence for sequence in self.sequences if sequence.ending is None]


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a proposer may learn from a sequence's last step."""

    accepted: int
    sampled: dict[tuple[int, ...], int]
    """After each node of the draft."""
    hidden_state: np.ndarray | None


@dataclass(slots=True, weakref_slot=True, eq=False)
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
    row_is_stale: bool = True
    """The device has not been told this row's tokens, settings and blocks."""
    last_token_is_stale: bool = False
    """The host chose it, or it is not the last that the device sampled."""
    is_verifying: bool = False
    verdict: Verdict | None = None

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.request.job.prompt)

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_pending

    @property
    def gap(self) -> int:
        """Tokens to compute before the next one can be sampled: a prompt, part of one, or the last token."""
        request = self.request
        if self.ending is not None or self.num_generated + self.num_pending >= (request.job.stopping.max_tokens or 1):
            return 0
        if self.num_pending and (request.needs_last_token or self.is_verifying):
            return 0
        if request.fork_at is not None and not len(self.blocks):
            return 0
        return self.length - self.num_computed
