"""Collects the engine's outputs for one request, and detokenizes them into results."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.api.result import OPERATOR, TIMEOUT, Completion, DraftStats, Result, Segment, TokenScores
from headrace.base.errors import HeadraceError, RequestError, UnavailableError
from headrace.frontend.kv_transfer import ticket_to_params
from headrace.frontend.labels import Labeler
from headrace.frontend.token_scores import unpack_prompt_scores, unpack_token_scores
from headrace.protocol.output import EngineOutput, Finish, RequestSummary, TranscriptUpdate
from headrace.protocol.request import EngineRequest, LogprobsParams
from headrace.text.chat.replies import ReplyPlan
from headrace.text.detokenizer import Detokenizer
from headrace.text.logprob_texts import LogprobsDetokenizer
from headrace.text.parsers.reasoning import WhitespaceTrimmer
from headrace.text.parsers.response_template import ResponseTemplateParser
from headrace.text.parsers.tool_calls import ParsedOutput, ToolCallParser
from headrace.text.vocabulary import Vocabulary

_MAX_CHARACTER_BYTES = 4
# A cost is the number of plain tokens that could be detokenized and sent in the same time.
_LOGPROB_COST = 16
_SEQUENCE_COST = 256
_ARRAY_VALUES_PER_TOKEN = 8


@dataclass(frozen=True)
class OutputOptions:
    """Says in what form the caller wants the results."""

    streaming: bool = False
    cumulative: bool = False
    num_returned: int = 1
    echo: Completion | None = None
    reply: ReplyPlan | None = None
    labeler: Labeler | None = None


@dataclass
class _SequenceState:
    """What has arrived of one sequence, and how much of that the caller has taken."""

    detokenizer: Detokenizer | None = None
    token_texts: LogprobsDetokenizer | None = None
    reasoning_trimmer: WhitespaceTrimmer | None = None
    token_ids: list[int] = field(default_factory=list)
    scores: list[TokenScores] = field(default_factory=list)
    parser: ToolCallParser | ResponseTemplateParser | None = None
    so_far: ParsedOutput = field(default_factory=ParsedOutput)
    num_taken: int = 0
    cumulative_logprob: float | None = None
    beam_score: float | None = None
    finish: Finish | None = None
    was_taken: bool = False


class OutputCollector:
    """Takes a request's outputs with `add`. All that has arrived since the last `take` goes into one result."""

    def __init__(self, request: EngineRequest, options: OutputOptions, vocabulary: Vocabulary | None) -> None:
        self.request = request
        self._options = options
        self.summary: RequestSummary | None = None
        self.latest_summary = RequestSummary()
        """The latest summary, which is known from the first output on. `summary` is set only by the last output."""
        self.error: HeadraceError | None = None
        self.has_results = False
        self.timed_out = False
        self.aborted_by_operator = False
        """Whether a control operation has aborted the request."""
        self.was_aborted = False
        self.pending_cost = len(options.echo.token_ids) * options.num_returned if options.echo else 0
        """An estimate of the work of detokenizing and sending the next result. One plain token counts 1."""
        self._repeats_tokens = options.cumulative or request.logprobs.num_logprobs is not None
        self._vocabulary = vocabulary
        self._sequences = defaultdict[int, _SequenceState](lambda: _new_sequence(request, options.reply, vocabulary))
        self._changed: set[int] = set()
        self._prompt_scores: list[TokenScores] = []
        self._context_logits: list[np.ndarray] = []
        self._drafts = DraftStats()
        self._arrays: dict[str, Any] | None = None
        self._transcript: TranscriptUpdate | None = None
        self._segments: list[Segment] = []

    @property
    def num_output_tokens(self) -> int:
        return sum(len(sequence.token_ids) for sequence in self._sequences.values())

    def add(self, output: EngineOutput) -> None:
        self.summary = output.summary
        self.latest_summary = output.summary or output.first_summary or self.latest_summary
        self._arrays = output.arrays
        self.pending_cost += len(output.token_ids)
        if output.scores or output.prompt_scores or output.arrays or output.context_logits is not None:
            self.pending_cost += _cost_of_scores(output, self.request.logprobs)
        if output.prompt_scores is not None or output.context_logits is not None:
            self._prompt_scores += unpack_prompt_scores(output, self.request.logprobs)
            if output.context_logits is not None:
                self._context_logits.append(output.context_logits)
            return
        if output.beam_scores is not None and output.index == 0:
            # Each report of a beam search replaces all beams of the previous one.
            self._sequences.clear()
            self._changed.clear()
        sequence = self._sequences[output.index]
        if output.index and output.index not in self._changed:
            self.pending_cost += _SEQUENCE_COST
        self._changed.add(output.index)
        sequence.token_ids += output.token_ids
        if output.scores:
            new_scores = unpack_token_scores(output, self.request.logprobs)
            sequence.scores += new_scores
            sequence.cumulative_logprob = sum(
                (scores.chosen.logprob for scores in new_scores), sequence.cumulative_logprob or 0.0
            )
        if output.beam_scores is not None:
            sequence.cumulative_logprob, sequence.beam_score = output.beam_scores
        if output.transcript is not None:
            self._add_segments(output.transcript, output.token_ids)
        if output.draft_counts is not None:
            self._drafts = self._drafts.plus(*output.draft_counts)
        sequence.finish = output.finish
        if output.finish is not None:
            self._note_finish(output.finish)

    def _add_segments(self, transcript: TranscriptUpdate, token_ids: list[int]) -> None:
        self._transcript = transcript
        first = len(token_ids) - sum(num_tokens for *_, num_tokens in transcript.segments)
        for start, end, num_tokens in transcript.segments:
            own = token_ids[first : first + num_tokens]
            first += num_tokens
            text = self._vocabulary.text(own) if self._vocabulary else ""
            self._segments.append(Segment(start, end, text, own, transcript.no_speech_prob))

    def _further_fields(self) -> dict[str, Any]:
        """Returns the fields of the next result that only some kinds of request have."""
        fields = dict(self._arrays or {})
        if self._options.labeler is not None:
            fields |= self._options.labeler(fields)
        if transcript := self._transcript:
            fields |= {"segments": self._segments, "language": transcript.language, "audio_seconds": transcript.seconds}
            self._segments = []
        return fields

    def _note_finish(self, finish: Finish) -> None:
        if finish.reason == "abort":
            self.was_aborted = True
            if finish.stop_reason == TIMEOUT:
                self.timed_out = True
            elif finish.stop_reason == OPERATOR:
                self.aborted_by_operator = True
        if finish.error is None or self.error is not None:
            return
        if finish.is_request_error:
            self.error = RequestError(finish.error)
        elif finish.is_retryable:
            self.error = UnavailableError(finish.error)
        else:
            self.error = HeadraceError(finish.error)

    def take(self) -> Result | None:
        """Returns the next result, or None if there is none to send yet or the request has failed."""
        options = self._options
        if not self._changed or self.error or not (options.streaming or self.summary):
            return None
        indices = sorted(self._changed)
        self._changed = set()
        if options.num_returned < self.request.num_sequences:
            if self.request.beam_search is None:
                indices.sort(key=lambda index: -(self._sequences[index].cumulative_logprob or 0))
            numbered = list(enumerate(indices[: options.num_returned]))
        else:
            numbered = [(index, index) for index in indices]
        session = self.latest_summary.session
        num_input_tokens = self.latest_summary.num_input_tokens or self.request.num_input_tokens
        result = Result(
            completions=[self._complete(number, self._sequences[index]) for number, index in numbered],
            is_final=self.summary is not None,
            num_input_tokens=session.num_input_tokens if session else num_input_tokens,
            num_output_tokens=self.num_output_tokens,
            num_cached_tokens=self.latest_summary.num_cached_tokens,
            prompt_scores=self._described_prompt_scores(),
            context_logits=np.concatenate(self._context_logits) if self._context_logits else None,
            drafts=self._drafts,
            metrics=self.latest_summary.metrics,
            session_id=session.id if session else None,
            session_turn=session.turn if session else None,
            num_echoed_tokens=len(options.echo.token_ids) if options.echo else 0,
            weight_version=self.latest_summary.weight_version,
            replica=self.latest_summary.replica,
            kv_transfer_params=ticket_to_params(self.latest_summary.kv_ticket)
            if self.latest_summary.kv_ticket
            else None,
            **self._further_fields(),
        )
        self._prompt_scores = []
        self._context_logits = []
        self.has_results = True
        # Some dialects send all the log-probs so far with each response.
        self.pending_cost = result.num_output_tokens if self._repeats_tokens else 0
        if options.cumulative and options.echo:
            self.pending_cost += len(options.echo.token_ids)
        if options.cumulative and self.request.logprobs.num_logprobs is not None:
            self.pending_cost *= _LOGPROB_COST * (1 + self.request.logprobs.num_logprobs)
        return result

    def _complete(self, number: int, sequence: _SequenceState) -> Completion:
        finish = sequence.finish
        echo = self._options.echo
        cumulative = self._options.cumulative
        text = ""
        if sequence.detokenizer is not None:
            text = sequence.detokenizer.render(sequence.token_ids[sequence.num_taken :], finish)
        if sequence.token_texts is not None:
            new = slice(sequence.num_taken, None)
            sequence.scores[new] = sequence.token_texts.describe(sequence.scores[new], final=finish is not None)
        start = 0 if cumulative else sequence.num_taken
        sequence.num_taken = len(sequence.token_ids)
        parts = ParsedOutput(text) if self._options.reply is None else self._split(sequence, text)
        if cumulative:
            old = sequence.so_far
            parts = ParsedOutput(
                old.text + parts.text, old.reasoning + parts.reasoning, old.tool_calls + parts.tool_calls
            )
            sequence.so_far = parts
        token_ids = sequence.token_ids[start:]
        text = parts.text
        if echo is not None and (cumulative or not sequence.was_taken):
            token_ids = echo.token_ids + token_ids
            text = echo.text + text
        sequence.was_taken = True
        is_incremental = self._options.streaming and self.request.beam_search is None
        return Completion(
            number,
            token_ids,
            text,
            finish_reason=finish.reason if finish else None,
            stop_reason=finish.stop_reason if finish else None,
            scores=sequence.scores[start:],
            cumulative_logprob=sequence.cumulative_logprob,
            beam_score=sequence.beam_score,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
            tool_call_deltas=parts.tool_call_deltas if is_incremental else [],
        )

    def _split(self, sequence: _SequenceState, text: str) -> ParsedOutput:
        """Splits the new text of a chat reply into its text, its reasoning and its tool calls."""
        stop_id = sequence.finish and sequence.finish.stop_reason
        if (
            isinstance(sequence.parser, ResponseTemplateParser)
            and isinstance(stop_id, int)
            and self._vocabulary is not None
        ):
            sequence.parser.note_stop_token(self._vocabulary.text([stop_id]))
        parts = sequence.parser.feed(text, final=sequence.finish is not None) if sequence.parser else ParsedOutput(text)
        if sequence.detokenizer is not None and sequence.reasoning_trimmer is not None:
            parts.reasoning = sequence.reasoning_trimmer.feed(sequence.detokenizer.reasoning) + parts.reasoning
        return parts

    def _described_prompt_scores(self) -> list[TokenScores]:
        if not self._prompt_scores or self._vocabulary is None:
            return self._prompt_scores
        start = self.request.logprobs.prompt_start
        earlier = self.request.prompt_token_ids[max(start - _MAX_CHARACTER_BYTES, 0) : start]
        return LogprobsDetokenizer(self._vocabulary, earlier=earlier).describe(self._prompt_scores, final=True)


def _cost_of_scores(output: EngineOutput, wanted: LogprobsParams) -> int:
    num_always = 1 + len(wanted.token_ids)
    num_logprobs = len(output.scores or ()) * (num_always + (wanted.num_logprobs or 0))
    num_logprobs += len(output.prompt_scores or ()) * (num_always + (wanted.num_prompt_logprobs or 0))
    arrays = [output.context_logits, *(output.arrays or {}).values()]
    arrays += [array for position in output.score_arrays or () for array in (position.logits, position.hidden_state)]
    num_values = sum(array.size for array in arrays if array is not None)
    return _LOGPROB_COST * num_logprobs + num_values // _ARRAY_VALUES_PER_TOKEN


def _new_sequence(request: EngineRequest, reply: ReplyPlan | None, vocabulary: Vocabulary | None) -> _SequenceState:
    if vocabulary is None:
        return _SequenceState()
    return _SequenceState(
        Detokenizer(request, vocabulary),
        token_texts=None
        if request.logprobs.num_logprobs is None
        else LogprobsDetokenizer(vocabulary, request.detokenizer.starts_text),
        reasoning_trimmer=WhitespaceTrimmer(reply.is_prefilled) if reply and reply.reasoning else None,
        parser=reply.new_parser() if reply and reply.new_parser else None,
    )
