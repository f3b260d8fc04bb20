"""The body of the step loop: schedule a step, launch it, and commit the tokens of a step that has run."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.base.errors import RequestError, UnavailableError, first_line
from headrace.decoding.base import Decoding
from headrace.decoding.beam_search import BeamSearch
from headrace.decoding.logits_processors.chain import ProcessorChain, ProcessorFactory
from headrace.decoding.pooled import PoolingDecoding
from headrace.decoding.sampled import SampledDecoding
from headrace.engine.preparation import Preparer
from headrace.engine.recovery import Recovery
from headrace.engine.stats_recorder import StatsRecorder, summarize
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.output import INITIAL_WEIGHT_VERSION, EngineOutput, Finish, RequestSummary
from headrace.protocol.request import EngineRequest
from headrace.scheduling.plan import ScheduledSequence, StepPlan
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import NO_ATTACHMENTS, RequestAttachments, RequestState
from headrace.scheduling.step import SamplingMetadata, StepOutput, StepRunner
from headrace.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from headrace.models.checkpoint.weight_source import WeightSource
    from headrace.runner.worker import Worker

logger = logging.getLogger(__name__)

ABORTED = Finish("abort")
_SAVING_SECONDS = 10
# While other requests could run, a step waits for masks for this share of a step's time, within these bounds.
_MASK_WAIT_SHARE = 0.3
_MIN_MASK_WAIT_SECONDS = 0.0003
_MAX_MASK_WAIT_SECONDS = 0.02


class _StepError(Exception):
    """The runner has raised this error's argument. The scheduler's state is still sound."""


@dataclass(frozen=True, slots=True)
class _StepInFlight:
    plan: StepPlan
    wait: Callable[[], StepOutput]
    launched_at: float


@dataclass(frozen=True, slots=True)
class _CompilingRequest:
    """A request that gets no place in the scheduler until its grammar has compiled."""

    params: EngineRequest
    arrived_at: float
    processors: ProcessorChain
    attachments: RequestAttachments


class EngineCore:
    """Joins the scheduler, the model runner and each request's decoding. It is not thread-safe.

    Every request that is added ends with exactly one output that has a summary.
    """

    def __init__(
        self,
        model: ModelInfo,
        scheduler: Scheduler,
        runner: StepRunner,
        recorder: StatsRecorder,
        vocabulary: Vocabulary | None,
        overlap: bool,
        preparer: Preparer | None = None,
        worker: "Worker | None" = None,
    ) -> None:
        self.model = model
        self.scheduler = scheduler
        self.runner = runner
        self.recorder = recorder
        self.worker = worker
        self.preparer = preparer or Preparer(model)
        self.processor_factory = ProcessorFactory(model, vocabulary)
        self.grammar_workers = self.processor_factory.workers
        self.weight_version = INITIAL_WEIGHT_VERSION
        self.on_failure: Callable[[Exception], None] = lambda error: None
        """It is told of each error in a step that is not a request's own fault."""
        self.is_stalled = False
        """Whether the last call of `step` could do nothing, since all requests wait for storage, adapters or masks."""
        self._recovery = Recovery(scheduler)
        self._max_steps_ahead = max(int(overlap), scheduler.pp_size - 1)
        self._in_flight: deque[_StepInFlight] = deque()
        self._unretired: list[StepPlan] = []
        """The plans of the steps in flight, and of one whose launch has failed."""
        self._last_step_seconds = 0.0
        self._compiling: dict[int, _CompilingRequest] = {}
        self._decodings: dict[RequestState, Decoding] = {}
        self._without_output: set[RequestState] = set()
        self._without_token: set[RequestState] = set()

    @property
    def busy(self) -> bool:
        scheduler = self.scheduler
        has_requests = scheduler.running or scheduler.waiting or self._compiling
        return bool(self._in_flight or has_requests or scheduler.kv.tiers.has_work)

    @property
    def awaits_only_masks(self) -> bool:
        """Whether no step can run until a grammar worker answers or a request arrives."""
        scheduler = self.scheduler
        if self._in_flight or scheduler.kv.tiers.has_work:
            return False
        return all(request.is_blocked for request in itertools.chain(scheduler.running.values(), scheduler.waiting))

    @property
    def has_memory(self) -> bool:
        """It is False while the operator has released the weights or the KV cache."""
        return self.worker is None or self.worker.runner is not None

    def add(
        self,
        params: EngineRequest,
        arrived_at: float,
        processors: ProcessorChain | None = None,
        attachments: RequestAttachments = NO_ATTACHMENTS,
    ) -> None:
        """Takes a request. Its logits processors can be slow to build, so the caller may have built them already."""
        processors = processors or self.processor_factory.make(params)
        if processors.session is None:
            self._add_to_scheduler(params, arrived_at, processors, attachments)
        else:
            processors.request_first_masks()
            self._compiling[params.id] = _CompilingRequest(params, arrived_at, processors, attachments)

    def cancel(self, request_id: int, finish: Finish = ABORTED) -> list[EngineOutput]:
        """Ends a request and returns its last outputs. An unknown id gives none."""
        compiling = self._compiling.pop(request_id, None)
        if compiling is not None:
            compiling.processors.close()
            return [EngineOutput(request_id, 0, [], finish, RequestSummary())]
        request = self.scheduler.find(request_id)
        if request is None:
            return []
        return self._add_summaries(request, self._decodings[request].end(finish))

    def step(self) -> list[EngineOutput]:
        """Launches the next step, and commits the oldest one unless it may stay in flight."""
        if self.grammar_workers.is_busy and (late_outputs := self._take_masks(0.0)):
            # These have waited for a mask, so they must not wait for another step too.
            self.is_stalled = False
            self.recorder.count_tokens(late_outputs)
            return late_outputs
        self.recorder.begin_step()
        outputs: list[EngineOutput] = []
        try:
            plan = self.scheduler.schedule()
            if plan is not None:
                self._launch(plan, outputs)
            self.is_stalled = not self._in_flight
            # After a failed step, each runs alone, so that the next failure can be pinned on its requests.
            may_run_ahead = plan is not None and not self.scheduler.limits.suspects
            if len(self._in_flight) > (self._max_steps_ahead if may_run_ahead else 0):
                outputs += self._commit(self._in_flight.popleft())
        except _StepError as failure:
            return outputs + self._recover(failure.args[0])
        if self._recovery.is_active:
            self._recovery.note_success()
        return outputs

    def settle(self) -> list[EngineOutput]:
        """Waits for all steps in flight, and commits them."""
        outputs: list[EngineOutput] = []
        try:
            while self._in_flight:
                outputs += self._commit(self._in_flight.popleft())
        except _StepError as failure:
            outputs += self._recover(failure.args[0])
        return outputs

    def set_weight_version(self, version: str) -> None:
        self.weight_version = version
        self.scheduler.kv.version = b"" if version == INITIAL_WEIGHT_VERSION else version.encode()

    def load_weights(self, source: "WeightSource") -> None:
        self._rebuild(lambda worker: worker.load_weights(source))

    def resume_memory(self, tags: Collection[str]) -> None:
        self._rebuild(lambda worker: worker.resume(tags))

    def save_cache(self) -> None:
        """Before a stop, gives storage some seconds to take the blocks that it has not got yet."""
        tiers = self.scheduler.kv.tiers
        if tiers.storage is None or not self.has_memory:
            return
        deadline = time.monotonic() + _SAVING_SECONDS
        block_hashes = tiers.unsaved_block_hashes()
        batch_size = tiers.storage.max_backlog
        while tiers.storage.drain(deadline) and block_hashes and time.monotonic() < deadline:
            tiers.save_later(block_hashes[:batch_size])
            del block_hashes[:batch_size]
            while self.busy:
                self.step()

    def close(self) -> None:
        if storage := self.scheduler.kv.tiers.storage:
            storage.close()
        self.scheduler.kv.tiers.host_blocks.clear()
        self.grammar_workers.close()
        self.preparer.close()
        if self.worker is not None:
            self.worker.close()
        self.runner.close()
        if self.scheduler.drafter is not None:
            self.scheduler.drafter.close()

    def _rebuild(self, change: Callable[["Worker"], None]) -> None:
        assert self.worker is not None
        try:
            change(self.worker)
        finally:
            self.runner = self.worker.runner or self.runner
            self.preparer.tower = self.worker.tower

    def _add_to_scheduler(
        self, params: EngineRequest, arrived_at: float, processors: ProcessorChain, attachments: RequestAttachments
    ) -> None:
        request = self.scheduler.add(params, arrived_at, attachments)
        vocabulary = self.processor_factory.vocabulary_of(params)
        decoding: Decoding
        if params.beam_search:
            decoding = BeamSearch(request, self.scheduler, processors, vocabulary, params.beam_search)
        elif params.pooling:
            decoding = PoolingDecoding(request, self.scheduler, processors, vocabulary)
        else:
            decoding = SampledDecoding(request, self.scheduler, processors, vocabulary)
        request.check_stop = decoding.stop_checkers[0].check
        request.score_query = decoding.output_query
        if processors.session is not None:
            request.forced_tokens = processors.forced_tokens
        self._decodings[request] = decoding
        self._without_output.add(request)
        self._without_token.add(request)

    def _prepare_sampling(self, plan: StepPlan, outputs: list[EngineOutput]) -> SamplingMetadata:
        """Collects what the step's requests want of the sampler. The error of one that fails goes into `outputs`."""
        if self.scheduler.drafter is not None:
            self._ask_for_draft_masks(plan)
        sampling = SamplingMetadata()
        plan.fast_decodes.ask_for_scores(sampling)
        for scheduled in plan.scheduled:
            if scheduled.sequence.finish is None:
                decoding = self._decodings[scheduled.sequence.request]
                try:
                    decoding.prepare(scheduled, sampling)
                except Exception as error:
                    outputs += self._fail_on_host(decoding.request, error)
        return sampling

    def _launch(self, plan: StepPlan, outputs: list[EngineOutput]) -> None:
        """Starts a step. What has to be committed or fails on the way goes into `outputs`."""
        self._unretired.append(plan)
        launched_at = time.monotonic()
        try:
            self.runner.execute_model(plan.step)
        except Exception as error:
            raise _StepError(error) from None
        self._await_last_tokens(plan, outputs)
        sampling = self._prepare_sampling(plan, outputs)
        try:
            wait = self.runner.sample_tokens(sampling)
        except Exception as error:
            raise _StepError(error) from None
        self._in_flight.append(_StepInFlight(plan, wait, launched_at))

    def _await_last_tokens(self, plan: StepPlan, outputs: list[EngineOutput]) -> None:
        """Commits the step before if this one's sampling depends on its tokens, while the forward pass runs.

        So a request with a grammar takes part in every step. If its mask comes too late, it loses this step's token.
        """
        dependent = [
            scheduled
            for scheduled in plan.scheduled
            if scheduled.sequence.request.reads_last_token and scheduled.sequence.num_pending_tokens > 1
        ]
        while dependent and self._in_flight:
            outputs += self._commit(self._in_flight.popleft())
        for scheduled in dependent:
            sequence = scheduled.sequence
            if sequence.finish is None and self._decodings[sequence.request].lacks_mask(sequence):
                self.scheduler.discard_sample(scheduled)

    def _commit(self, in_flight: _StepInFlight) -> list[EngineOutput]:
        try:
            step_output = in_flight.wait()
        except Exception as error:
            raise _StepError(error) from None
        self._last_step_seconds = time.monotonic() - in_flight.launched_at
        plan = self._unretired.pop(0)
        self.scheduler.retire(plan)
        for request_id, encoder_output in step_output.encoded.items():
            if request := self.scheduler.find(request_id):
                self._decodings[request].arrays["encoder_output"] = encoder_output
        single_tokens, outputs = self._commit_fast_decodes(plan, step_output)
        for scheduled in plan.scheduled:
            # With overlap, a sequence that has stopped or was cancelled has one more token in flight. It is dropped.
            if scheduled.sequence.finish is None:
                outputs += self._commit_sequence(scheduled, step_output)
        if self.grammar_workers.is_busy:
            outputs += self._take_masks(self._mask_wait_seconds())
        if plan.step.rows:
            self.recorder.end_step(plan, outputs, len(single_tokens))
        else:
            self.recorder.count_tokens(outputs)
        return single_tokens + outputs

    def _commit_fast_decodes(
        self, plan: StepPlan, step_output: StepOutput
    ) -> tuple[list[EngineOutput], list[EngineOutput]]:
        """Returns the single tokens of the requests that go on, and all other outputs of the fast path."""
        result = self.scheduler.commit_fast_decodes(plan, step_output)
        outputs = result.verified
        for request, last_output in result.finished:
            outputs += self._add_summaries(request, [last_output])
        for request, error in result.failed:
            outputs += self._fail_on_host(request, error)
        return result.outputs, outputs

    def _commit_sequence(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        request = scheduled.sequence.request
        if scheduled.samples and request in self._without_token:
            self._without_token.remove(request)
            request.record_event("first_token")
        decoding = self._decodings[request]
        try:
            outputs = decoding.commit(scheduled, step_output)
        except Exception as error:
            return self._fail_on_host(request, error)
        self.scheduler.set_blocked(request, decoding.is_waiting)
        return self._add_summaries(request, outputs)

    def _mask_wait_seconds(self) -> float:
        """Says how long to wait for the grammar masks that have just been asked for."""
        return min(max(_MASK_WAIT_SHARE * self._last_step_seconds, _MIN_MASK_WAIT_SECONDS), _MAX_MASK_WAIT_SECONDS)

    def _take_masks(self, wait_seconds: float) -> list[EngineOutput]:
        """Lets the requests go on for which the grammar workers have answers."""
        self.grammar_workers.exchange(wait_seconds)
        outputs: list[EngineOutput] = []
        for session in self.grammar_workers.take_updated_sessions():
            request_id = session.request_id
            if session.failure is not None:
                outputs += self.cancel(request_id, _finish_of(session.failure))
            elif (compiling := self._compiling.get(request_id)) is not None:
                if compiling.processors.has_first_masks:
                    del self._compiling[request_id]
                    self._add_to_scheduler(
                        compiling.params, compiling.arrived_at, compiling.processors, compiling.attachments
                    )
            elif (request := self.scheduler.find(request_id)) is not None:
                outputs += self._resume(self._decodings[request])
        return outputs

    def _resume(self, decoding: Decoding) -> list[EngineOutput]:
        try:
            outputs = decoding.resume()
        except Exception as error:
            return self._fail_on_host(decoding.request, error)
        self.scheduler.set_blocked(decoding.request, decoding.is_waiting)
        return self._add_summaries(decoding.request, outputs)

    def _ask_for_draft_masks(self, plan: StepPlan) -> None:
        has_asked = False
        for scheduled in plan.scheduled:
            if scheduled.draft and (decoding := self._decodings.get(scheduled.sequence.request)):
                has_asked |= decoding.ask_for_draft_masks(scheduled)
        if has_asked:
            is_alone = len(self.scheduler.running) == 1
            self.grammar_workers.exchange(_MAX_MASK_WAIT_SECONDS if is_alone else self._mask_wait_seconds())

    def _recover(self, error: Exception) -> list[EngineOutput]:
        """Goes on after a failed step. Raises the error if the device is at fault, and not a request."""
        plans = self._unretired
        self._unretired = []
        self._in_flight.clear()
        try:
            self.runner.probe()
        except Exception:
            raise error from None
        self.on_failure(error)
        culprit = self._recovery.recover(error, plans)
        return self._fail(culprit, error) if culprit else []

    def _fail_on_host(self, request: RequestState, error: Exception) -> list[EngineOutput]:
        """Ends a request for an error in the host's work on it alone."""
        if not isinstance(error, RequestError):
            logger.error("a request failed in the engine", exc_info=error)
            self.on_failure(error)
        return self._fail(request, error)

    def _fail(self, request: RequestState, error: Exception) -> list[EngineOutput]:
        finish = _finish_of(error)
        outputs = self._decodings[request].end(finish)
        return self._add_summaries(request, outputs or [EngineOutput(request.params.id, 0, [], finish)])

    def _add_summaries(self, request: RequestState, outputs: list[EngineOutput]) -> list[EngineOutput]:
        """Gives a request's first and last output their summaries, and forgets the request after its last."""
        if not outputs:
            return outputs
        if request in self._without_output:
            self._without_output.remove(request)
            outputs[0].first_summary = summarize(request, self.weight_version)
        last_output = outputs[-1]
        if last_output.finish is not None and not request.unfinished:
            request.record_event("finished")
            decoding = self._decodings.pop(request)
            decoding.processors.close()
            last_output.summary = summarize(request, self.weight_version)
            last_output.arrays = decoding.final_arrays()
            self._without_token.discard(request)
            self.recorder.note_finished(request)
        return outputs


def _finish_of(error: Exception) -> Finish:
    if isinstance(error, RequestError):
        return Finish("error", error=str(error), is_request_error=True)
    message = f"the engine failed on this request: {first_line(error)}"
    return Finish("error", error=message, is_retryable=isinstance(error, UnavailableError))
