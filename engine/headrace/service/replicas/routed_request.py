"""A job on its way through replicas, with all that another would need to go on with it."""

import time
from dataclasses import dataclass, field, replace

from headrace.protocol.output import Delta, Ending, Summary
from headrace.protocol.request import Job, Stopping, Ticket
from headrace.service.replicas.link import Link

_KEPT_FOR_PREFILL = ("priority", "timeout", "tenant", "batch_id", "salt", "adapter", "table", "images")


@dataclass(eq=False)
class Trip:
    job: Job
    arrived_at: float = field(default_factory=time.monotonic)
    link: Link | None = None
    num_losses: int = 0
    is_cancelled: bool = False

    def __post_init__(self) -> None:
        self.answers: list[list[int] | None] = [[] for _ in range(self.job.num_sequences)]
        """None once a sequence has ended."""
        self.first_answer = self.answers[0]
        self._held: list[Delta] = []
        self._has_answered, self._longest_beam = False, 0
        self._opening: Summary | None = None

    @property
    def may_be_split(self) -> bool:
        """Not if what it returns needs the prompt's own forward pass, or its blocks are kept for it somewhere."""
        job, scoring = self.job, self.job.scoring
        scores_prompt = scoring.prompt_top is not None or scoring.context_logits or scoring.routed_experts
        return not (scores_prompt or job.pooling or job.session or job.ticket or not job.stopping.max_tokens)

    def _timely(self) -> Job:
        if (timeout := self.job.timeout) is None:
            return self.job
        return replace(self.job, timeout=max(self.arrived_at + timeout - time.monotonic(), 1e-9))

    def for_prefill(self) -> Job:
        job = self._timely()
        bare = Job(job.id, job.prompt, Stopping(0), hands_over=True)
        kept = {name: getattr(job, name) for name in _KEPT_FOR_PREFILL}
        return replace(bare, **kept, observing=replace(job.observing, no_logs=True))

    def for_answering(self, ticket: Ticket | None) -> Job:
        """Beams begin again, since only the engine knows those that have finished."""
        job, self._held = replace(self._timely(), ticket=ticket or self.job.ticket), []
        if job.session and job.session.id:
            job = replace(job, session=replace(job.session, id=job.session.id.rpartition("-")[2]))
        if not self._has_answered:
            return job
        job = replace(job, ticket=None, scoring=replace(job.scoring, prompt_top=None, context_logits=False))
        return (
            job
            if job.beams
            else replace(job, answered=tuple(one if one is None else tuple(one) for one in self.answers))
        )

    def follow(self, delta: Delta) -> list[Delta]:
        """What to pass on now. The prompt's scores wait for the first token, since a move would repeat them."""
        if delta.opening or delta.summary:
            delta.opening, delta.summary = map(self._stamped, (delta.opening, delta.summary))
        if delta.prompt_scores is not None or delta.context_logits is not None:
            self._held.append(delta)
            return []
        if delta.beam is not None:
            if len(delta.token_ids) < self._longest_beam and delta.ending is None:
                return []
            self._longest_beam = len(delta.token_ids)
        elif (answer := self.answers[delta.index]) is not None:
            answer += delta.token_ids
            self.answers[delta.index] = None if delta.ending else answer
        deltas, self._held, self._has_answered = [*self._held, delta], [], True
        return deltas

    def _stamped(self, facts: Summary | None) -> Summary | None:
        if facts is None or self.link is None:
            return facts
        self._opening = first = self._opening if self._opening and self._has_answered else facts
        session = facts.session and replace(facts.session, id=f"{self.link.name}-{facts.session.id}")
        return replace(facts, num_cached_tokens=first.num_cached_tokens, session=session, replica=int(self.link.name))

    def end(self, ending: Ending) -> list[Delta]:
        """Without a replica."""
        unfinished = [index for index, answer in enumerate(self.answers) if answer is not None]
        deltas = [Delta(self.job.id, index, [], ending) for index in unfinished or [0]]
        deltas[-1].summary = self._opening or Summary()
        return deltas
