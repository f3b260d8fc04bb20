"""The router's state of a request. It has all that another replica needs to resume the request."""

import time
from dataclasses import replace

from headrace.protocol.output import EngineOutput, Finish, RequestSummary
from headrace.protocol.request import EngineRequest, KvTransferTicket, StopParams
from headrace.service.replicas.connection import ReplicaConnection


class RoutedRequest:
    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        self.connection: ReplicaConnection | None = None
        """The replica that the request was last sent to."""
        self.num_losses = 0
        """How many replicas have died while they had the request."""
        self.is_cancelled = False
        self.first_output_token_ids: list[int] = []
        """The tokens of sequence 0, which are kept after it has finished."""
        self._output_token_ids: list[list[int] | None] = [self.first_output_token_ids]
        """The tokens of each sequence so far, or None once it has finished."""
        self._output_token_ids += [[] for _ in range(1, request.num_sequences)]
        self._arrived_at = time.monotonic()
        self._held_outputs: list[EngineOutput] = []
        self._has_output = False
        """Whether any output has been passed on to the client."""
        self._longest_beam = 0
        self._first_summary: RequestSummary | None = None

    @property
    def can_prefill_elsewhere(self) -> bool:
        """It is False if the outputs need the prompt's own forward pass, or a replica already keeps its blocks."""
        request = self.request
        logprobs = request.logprobs
        if logprobs.num_prompt_logprobs is not None or logprobs.context_logits or logprobs.routed_experts:
            return False
        return not (request.pooling or request.session or request.kv_ticket) and request.stopping.max_tokens != 0

    def _with_remaining_timeout(self) -> EngineRequest:
        timeout = self.request.timeout
        if timeout is None:
            return self.request
        return replace(self.request, timeout=max(self._arrived_at + timeout - time.monotonic(), 1e-9))

    def for_prefill(self) -> EngineRequest:
        """Returns the request for a prefill replica, which only computes the prompt and exports its KV cache."""
        request = self._with_remaining_timeout()
        return EngineRequest(
            id=request.id,
            prompt_token_ids=request.prompt_token_ids,
            stopping=StopParams(0),
            priority=request.priority,
            timeout=request.timeout,
            cache_salt=request.cache_salt,
            lora=request.lora,
            prompt_embeddings=request.prompt_embeddings,
            media=request.media,
            processor_options=request.processor_options,
            mrope_positions=request.mrope_positions,
            observability=replace(request.observability, no_logs=True),
            exports_kv=True,
            tenant=request.tenant,
            batch_id=request.batch_id,
        )

    def for_decode(self, ticket: KvTransferTicket | None) -> EngineRequest:
        """Returns the request for a decode replica, which resumes after the tokens that the client has got."""
        request = replace(self._with_remaining_timeout(), kv_ticket=ticket or self.request.kv_ticket)
        self._held_outputs = []
        if request.session and request.session.id:
            _, session_id = split_session_id(request.session.id)
            request = replace(request, session=replace(request.session, id=session_id))
        if not self._has_output:
            return request
        logprobs = replace(request.logprobs, num_prompt_logprobs=None, context_logits=False)
        request = replace(request, kv_ticket=None, logprobs=logprobs)
        if request.beam_search and not request.recording:
            return request  # Beam search begins again, since only the engine knows the beams that have finished.
        resumed = tuple(None if token_ids is None else tuple(token_ids) for token_ids in self._output_token_ids)
        return replace(request, resumed_token_ids=resumed)

    def add_output(self, output: EngineOutput) -> list[EngineOutput]:
        """Records a replica's output, and returns the outputs to pass on.

        The prompt's log-probs and logits wait for the first token, since another replica would send them again.
        """
        if output.first_summary is not None:
            output.first_summary = self._client_summary(output.first_summary)
        if output.summary is not None:
            output.summary = self._client_summary(output.summary)
        if output.prompt_scores is not None or output.context_logits is not None:
            self._held_outputs.append(output)
            return []
        if output.beam_scores is not None:
            if len(output.token_ids) < self._longest_beam and output.finish is None:
                return []  # The search has begun again, and has not caught up with what the client has seen.
            self._longest_beam = len(output.token_ids)
        elif (token_ids := self._output_token_ids[output.index]) is not None:
            token_ids += output.token_ids
            if output.finish:
                self._output_token_ids[output.index] = None
        outputs = [*self._held_outputs, output]
        self._held_outputs = []
        self._has_output = True
        return outputs

    def _client_summary(self, summary: RequestSummary) -> RequestSummary:
        """Adds the replica's name, and keeps the number of cached tokens that the client was told first."""
        if self.connection is None:
            return summary
        if self._first_summary is None or not self._has_output:
            self._first_summary = summary
        session = summary.session
        if session is not None:
            session = replace(session, id=f"{self.connection.name}-{session.id}")
        num_cached_tokens = self._first_summary.num_cached_tokens
        return replace(summary, num_cached_tokens=num_cached_tokens, session=session, replica=int(self.connection.name))

    def end(self, finish: Finish) -> list[EngineOutput]:
        """Returns the last outputs of a request that no replica is going to finish."""
        unfinished = [index for index, token_ids in enumerate(self._output_token_ids) if token_ids is not None]
        outputs = [EngineOutput(self.request.id, index, [], finish) for index in unfinished or [0]]
        outputs[-1].summary = self._first_summary or RequestSummary()
        return outputs


def split_session_id(session_id: str) -> tuple[str, str]:
    """Splits the id that a client knows into the name of the session's replica and the id that it has there."""
    replica_name, _, local_id = session_id.rpartition("-")
    return replica_name, local_id
