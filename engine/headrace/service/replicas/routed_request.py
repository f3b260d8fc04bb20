"""A job on its way through replicas, with all that another would need to go on with it."""

import time
from dataclasses import dataclass, field, replace

from headrace.protocol.output import EngineOutput, Finish, RequestSummary
from headrace.protocol.request import EngineRequest, KvTransferTicket, StopParams
from headrace.service.replicas.link import ReplicaConnection

_KEPT_FOR_PREFILL = ("priority", "timeout", "tenant", "batch_id", "cache_salt", "lora", "prompt_embeddings", "images")


@dataclass(eq=False)
class RoutedRequest:
    job: EngineRequest
    arrived_at: float = field(default_factory=time.monotonic)
    link: ReplicaConnection | None = None
    num_losses: int = 0
    is_cancelled: bool = False

    def __post_init__(self) -> None:
        self.answers: list[list[int] | None] = [[] for _ in range(self.job.num_sequences)]
        """None once a sequence has ended."""
        self.first_answer = self.answers[0]
        self._held: list[EngineOutput] = []
        self._has_answered, self._longest_beam = False, 0
        self._opening: RequestSummary | None = None

    @property
    def may_be_split(self) -> bool:
        """Not if what it returns needs the prompt's own forward pass, or its blocks are kept for it somewhere."""
        request, scoring = self.job, self.job.logprobs
        scores_prompt = scoring.prompt_top is not None or scoring.context_logits or scoring.routed_experts
        return not (
            scores_prompt or request.pooling or request.session or request.ticket or not request.stopping.max_tokens
        )

    def _timely(self) -> EngineRequest:
        if (timeout := self.job.timeout) is None:
            return self.job
        return replace(self.job, timeout=max(self.arrived_at + timeout - time.monotonic(), 1e-9))

    def for_prefill(self) -> EngineRequest:
        request = self._timely()
        bare = EngineRequest(request.id, request.prompt_token_ids, StopParams(0), exports_kv=True)
        kept = {name: getattr(request, name) for name in _KEPT_FOR_PREFILL}
        return replace(bare, **kept, observability=replace(request.observability, no_logs=True))

    def for_answering(self, ticket: KvTransferTicket | None) -> EngineRequest:
        """Beams begin again, since only the engine knows those that have finished."""
        request, self._held = replace(self._timely(), ticket=ticket or self.job.ticket), []
        if request.session and request.session.id:
            request = replace(request, session=replace(request.session, id=request.session.id.rpartition("-")[2]))
        if not self._has_answered:
            return request
        request = replace(
            request, ticket=None, logprobs=replace(request.logprobs, prompt_top=None, context_logits=False)
        )
        return (
            request
            if request.beam_search
            else replace(request, resumed_token_ids=tuple(one if one is None else tuple(one) for one in self.answers))
        )

    def follow(self, output: EngineOutput) -> list[EngineOutput]:
        """What to pass on now. The prompt's scores wait for the first token, since a move would repeat them."""
        if output.first_summary or output.summary:
            output.first_summary, output.summary = map(self._stamped, (output.first_summary, output.summary))
        if output.prompt_scores is not None or output.context_logits is not None:
            self._held.append(output)
            return []
        if output.beam is not None:
            if len(output.token_ids) < self._longest_beam and output.finish is None:
                return []
            self._longest_beam = len(output.token_ids)
        elif (answer := self.answers[output.index]) is not None:
            answer += output.token_ids
            self.answers[output.index] = None if output.finish else answer
        outputs, self._held, self._has_answered = [*self._held, output], [], True
        return outputs

    def _stamped(self, facts: RequestSummary | None) -> RequestSummary | None:
        if facts is None or self.link is None:
            return facts
        self._opening = first = self._opening if self._opening and self._has_answered else facts
        session = facts.session and replace(facts.session, id=f"{self.link.name}-{facts.session.id}")
        return replace(facts, num_cached_tokens=first.num_cached_tokens, session=session, replica=int(self.link.name))

    def end(self, finish: Finish) -> list[EngineOutput]:
        """Without a replica."""
        unfinished = [index for index, answer in enumerate(self.answers) if answer is not None]
        outputs = [EngineOutput(self.job.id, index, [], finish) for index in unfinished or [0]]
        outputs[-1].summary = self._opening or RequestSummary()
        return outputs
