"""Collects one request's deltas into results."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.api.result import OPERATOR, TIMEOUT, Completion, DraftStats, Result, TokenScores
from headrace.base.errors import HeadraceError, RequestError, UnavailableError
from headrace.frontend.kv_transfer import as_params
from headrace.protocol.output import EngineOutput, Finish, RequestSummary
from headrace.protocol.request import EngineRequest
from headrace.text.chat.replies import ReplyPlan
from headrace.text.detokenizer import Detokenizer
from headrace.text.logprob_texts import TokenTexts
from headrace.text.parsers.reasoning import Trimmer
from headrace.text.parsers.response_template import TemplateParser
from headrace.text.parsers.tool_calls import CallParser, Parts
from headrace.text.vocabulary import Vocabulary

_LONGEST_CHARACTER = 4
# These say how many tokens could be rendered and sent in the same time.
_LOGPROB_COST = 16
_SEQUENCE_COST = 256
_ARRAY_VALUES_PER_TOKEN = 8


@dataclass(frozen=True)
class OutputOptions:
    """How the caller wants the answer."""

    streaming: bool = False
    cumulative: bool = False
    num_returned: int = 1
    echo: Completion | None = None
    reply: ReplyPlan | None = None


@dataclass
class _Track:
    """One sequence."""

    renderer: Detokenizer | None = None
    token_texts: TokenTexts | None = None
    reasoning_trimmer: Trimmer | None = None
    token_ids: list[int] = field(default_factory=list)
    scores: list[TokenScores] = field(default_factory=list)
    parser: CallParser | TemplateParser | None = None
    so_far: Parts = field(default_factory=Parts)
    num_taken: int = 0
    logprob: float | None = None
    beam_score: float | None = None
    ending: Finish | None = None
    was_taken: bool = False


class OutputCollector:
    """Whatever has arrived since the last `take` goes into one result."""

    def __init__(self, request: EngineRequest, delivery: OutputOptions, vocabulary: Vocabulary | None) -> None:
        self.request, self._delivery = request, delivery
        self.summary: RequestSummary | None = None
        self.facts = RequestSummary()
        """Known from the first delta on."""
        self.error: HeadraceError | None = None
        self.has_results = self.timed_out = self.was_cut = False
        self.was_aborted = False
        self.pending_cost = len(delivery.echo.token_ids) * delivery.num_returned if delivery.echo else 0
        """An estimate of the work of rendering and sending the next result, in which one plain token counts 1."""
        self._repeats_tokens = delivery.cumulative or request.logprobs.top is not None
        self._pieces = vocabulary
        self._tracks = defaultdict[int, _Track](lambda: _new_track(request, delivery.reply, vocabulary))
        self._changed: set[int] = set()
        self._prompt_scores: list[TokenScores] = []
        self._context_logits: list[np.ndarray] = []
        self._drafts = DraftStats()
        self._arrays: dict[str, Any] | None = None

    @property
    def num_output_tokens(self) -> int:
        return sum(len(track.token_ids) for track in self._tracks.values())

    def add(self, output: EngineOutput) -> None:
        self.summary, self.facts = output.summary, output.summary or output.first_summary or self.facts
        self._arrays = output.arrays
        self.pending_cost += len(output.token_ids)
        if output.scores or output.prompt_scores or output.arrays or output.context_logits is not None:
            self.pending_cost += _cost_of_scores(output)
        if output.prompt_scores is not None or output.context_logits is not None:
            self._prompt_scores += output.prompt_scores or []
            self._context_logits += [] if output.context_logits is None else [output.context_logits]
            return
        if output.beam is not None and output.index == 0:
            self._tracks.clear()
            self._changed.clear()
        track = self._tracks[output.index]
        if output.index and output.index not in self._changed:
            self.pending_cost += _SEQUENCE_COST
        self._changed.add(output.index)
        track.token_ids += output.token_ids
        if output.scores:
            track.scores += output.scores
            track.logprob = sum((one.chosen.logprob for one in output.scores), track.logprob or 0.0)
        if output.beam is not None:
            track.logprob, track.beam_score = output.beam
        if output.verified is not None:
            self._drafts = self._drafts.plus(*output.verified)
        track.ending = output.finish
        if (finish := output.finish) is not None:
            self.was_aborted |= finish.reason == "abort"
            self.timed_out |= (finish.reason, finish.stop_reason) == ("abort", TIMEOUT)
            self.was_cut |= (finish.reason, finish.stop_reason) == ("abort", OPERATOR)
            if finish.error is not None:
                kind = RequestError if finish.refused else UnavailableError if finish.unavailable else HeadraceError
                self.error = self.error or kind(finish.error)

    def take(self) -> Result | None:
        delivery = self._delivery
        if not self._changed or self.error or not (delivery.streaming or self.summary):
            return None
        indices, self._changed = sorted(self._changed), set()
        if delivery.num_returned < self.request.num_sequences:
            if self.request.beam_search is None:
                indices.sort(key=lambda index: -(self._tracks[index].logprob or 0))
            numbered = list(enumerate(indices[: delivery.num_returned]))
        else:
            numbered = [(index, index) for index in indices]
        session = self.facts.session
        result = Result(
            [self._complete(number, self._tracks[index]) for number, index in numbered],
            self.summary is not None,
            session.num_input_tokens if session else self.facts.num_input_tokens or self.request.num_input_tokens,
            self.num_output_tokens,
            self.facts.num_cached_tokens,
            self._described_prompt_scores(),
            np.concatenate(self._context_logits) if self._context_logits else None,
            self._drafts,
            self.facts.metrics,
            session.id if session else None,
            session.turn if session else None,
            len(delivery.echo.token_ids) if delivery.echo else 0,
            self.facts.weight_version,
            self.facts.replica,
            as_params(self.facts.ticket) if self.facts.ticket else None,
            **self._arrays or {},
        )
        self._prompt_scores, self._context_logits, self.has_results = [], [], True
        # Some dialects send all the log-probs so far with each response.
        self.pending_cost = result.num_output_tokens if self._repeats_tokens else 0
        if delivery.cumulative and delivery.echo:
            self.pending_cost += len(delivery.echo.token_ids)
        if delivery.cumulative and self.request.logprobs.top is not None:
            self.pending_cost *= _LOGPROB_COST * (1 + self.request.logprobs.top)
        return result

    def _complete(self, number: int, track: _Track) -> Completion:
        finish, echo, cumulative = track.ending, self._delivery.echo, self._delivery.cumulative
        text = "" if track.renderer is None else track.renderer.render(track.token_ids[track.num_taken :], finish)
        if track.token_texts is not None:
            new = slice(track.num_taken, None)
            track.scores[new] = track.token_texts.describe(track.scores[new], final=finish is not None)
        start = 0 if cumulative else track.num_taken
        track.num_taken = len(track.token_ids)
        parts = Parts(text) if self._delivery.reply is None else self._split(track, text)
        if cumulative:
            old = track.so_far
            parts = track.so_far = Parts(
                old.text + parts.text, old.reasoning + parts.reasoning, old.tool_calls + parts.tool_calls
            )
        token_ids, text = track.token_ids[start:], parts.text
        if echo is not None and (cumulative or not track.was_taken):
            token_ids, text = echo.token_ids + token_ids, echo.text + text
        track.was_taken = True
        return Completion(
            number,
            token_ids,
            text,
            finish_reason=finish.reason if finish else None,
            stop_reason=finish.stop_reason if finish else None,
            scores=track.scores[start:],
            cumulative_logprob=track.logprob,
            beam_score=track.beam_score,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
            tool_call_deltas=parts.tool_call_deltas
            if self._delivery.streaming and self.request.beam_search is None
            else [],
        )

    def _split(self, track: _Track, text: str) -> Parts:
        stop_id = track.ending and track.ending.stop_reason
        if isinstance(track.parser, TemplateParser) and isinstance(stop_id, int) and self._pieces is not None:
            track.parser.note_stop_token(self._pieces.text([stop_id]))
        parts = track.parser.feed(text, final=track.ending is not None) if track.parser else Parts(text)
        if track.renderer is not None and track.reasoning_trimmer is not None:
            parts.reasoning = track.reasoning_trimmer.feed(track.renderer.reasoning) + parts.reasoning
        return parts

    def _described_prompt_scores(self) -> list[TokenScores]:
        if not self._prompt_scores or self._pieces is None:
            return self._prompt_scores
        start = self.request.logprobs.prompt_start
        earlier = self.request.prompt_token_ids[max(start - _LONGEST_CHARACTER, 0) : start]
        return TokenTexts(self._pieces, earlier=earlier).describe(self._prompt_scores, final=True)


def _cost_of_scores(output: EngineOutput) -> int:
    places = [*(output.scores or ()), *(output.prompt_scores or ())]
    arrays = [output.context_logits, *(output.arrays or {}).values()]
    arrays += [array for place in output.scores or () for array in (place.logits, place.hidden_state)]
    num_values = sum(array.size for array in arrays if array is not None)
    return _LOGPROB_COST * sum(1 + len(place.others) for place in places) + num_values // _ARRAY_VALUES_PER_TOKEN


def _new_track(request: EngineRequest, reply: ReplyPlan | None, vocabulary: Vocabulary | None) -> _Track:
    if vocabulary is None:
        return _Track()
    return _Track(
        Detokenizer(request, vocabulary),
        token_texts=None if request.logprobs.top is None else TokenTexts(vocabulary, request.detokenizer.starts_text),
        reasoning_trimmer=Trimmer(reply.is_prefilled) if reply and reply.reasoning else None,
        parser=reply.new_parser() if reply and reply.new_parser else None,
    )
