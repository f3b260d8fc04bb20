"""Keeps the engine's totals, and bounded histories of its steps."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from itertools import chain, pairwise
from typing import Any

import numpy as np
import psutil

from headrace.api.result import RequestEvent, RequestMetrics
from headrace.api.stats import (
    InflightBatchingStats,
    IterationStats,
    KvCacheStats,
    RequestStats,
    RequestStatsPerIteration,
    Stage,
    StaticBatchingStats,
)
from headrace.protocol.load import TIERS, EngineLoad
from headrace.protocol.output import EngineOutput, RequestSummary
from headrace.scheduling.plan import StepPlan
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import RequestState

_NO_BATCHING = InflightBatchingStats(0, 0, 0, 0, 0)
_RATE_SECONDS = 5.0
_MEMORY_PERIOD = 0.5
"""Asking the system for the memory in use in every step would cost more than all other statistics."""


class StatsRecorder:
    def __init__(
        self,
        scheduler: Scheduler,
        iteration_history: int,
        request_history: int,
        gpu_memory: Callable[[], int],
        expert_load: Callable[[], np.ndarray | None] = lambda: None,
        transfers: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        self._scheduler = scheduler
        self.transfers = transfers
        self._gpu_memory = gpu_memory
        self.expert_load = expert_load
        self.iterations: deque[IterationStats] = deque(maxlen=iteration_history)
        self.requests: deque[RequestStatsPerIteration] = deque(maxlen=request_history)
        self._finished: deque[RequestState] = deque(maxlen=scheduler.max_batch_size if request_history else 0)
        self._num_steps = 0
        self._num_finished = 0
        self._prompt_tokens = 0
        self._generation_tokens = 0
        self._preemptions = 0
        self._step_began = 0.0
        self._memory_read = 0.0
        self._memory = 0, 0
        self._batching = _NO_BATCHING
        self._empty_slots = 0
        self.num_drafted = 0
        self.num_accepted = 0
        self._progress: deque[tuple[float, int]] = deque([(0.0, 0)], maxlen=int(_RATE_SECONDS / _MEMORY_PERIOD) + 1)

    def tokens_per_second(self) -> float:
        """Returns the rate of output tokens in the last few seconds. It may be called from another thread."""
        now = time.monotonic()
        total = self._generation_tokens
        for moment, earlier_total in list(self._progress):
            if moment > now - _RATE_SECONDS:
                return (total - earlier_total) / (now - moment)
        return 0.0

    def load(self) -> EngineLoad:
        """Reports how busy the engine is. It may be called from another thread, during a step."""
        tiers = self._scheduler.kv.tiers
        cached = list(self._scheduler.residency.cached_tokens)
        pool = tiers.pool
        batching = self._batching if self._scheduler.running else _NO_BATCHING
        cpu_memory, gpu_memory = self._read_memory()
        slots = self._scheduler.attachments.slots
        experts = self.expert_load()
        by_tier: dict[str, Any] = {f"cached_from_{tier}": count for tier, count in zip(TIERS, cached, strict=True)}
        num_rows = self._scheduler.max_batch_size
        state_bytes = self._scheduler.kv.layout.state_bytes
        return EngineLoad(
            requests_running=len(self._scheduler.running),
            requests_waiting=len(self._scheduler.waiting),
            kv_blocks_used=pool.capacity - pool.num_free,
            kv_blocks_cached=len(pool.cached),
            kv_blocks_capacity=pool.capacity,
            state_bytes_used=(num_rows - len(self._scheduler.residency.rows.free)) * state_bytes,
            state_bytes_capacity=num_rows * state_bytes,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=sum(cached),
            generation_tokens=self._generation_tokens,
            preemptions=self._preemptions,
            max_batch_size=self._scheduler.max_batch_size,
            kv_blocks_reused=self._scheduler.kv.num_reused,
            steps=self._num_steps,
            requests_scheduled=batching.num_scheduled_requests,
            requests_paused=batching.num_paused_requests,
            context_requests=batching.num_context_requests,
            context_tokens=batching.num_ctx_tokens,
            cpu_memory=cpu_memory,
            gpu_memory=gpu_memory,
            empty_slots=self._empty_slots if self._scheduler.running else 0,
            host_blocks_used=len(tiers.host_blocks),
            host_blocks_capacity=tiers.host.capacity,
            blocks_offloaded=tiers.num_offloaded,
            blocks_onboarded=tiers.num_onboarded,
            blocks_saved=tiers.storage_stats.saved,
            storage_faults=tiers.storage_stats.faults,
            adapters_on_device=len(slots.resident) if slots else 0,
            adapter_loads=slots.num_loads if slots else 0,
            expert_tokens=() if experts is None else tuple(experts.sum(0).tolist()),
            **by_tier,
            **self.transfers(),
        )

    def _read_memory(self) -> tuple[int, int]:
        if (now := time.monotonic()) - self._memory_read > _MEMORY_PERIOD:
            self._memory = (psutil.Process().memory_info().rss, self._gpu_memory())
            self._memory_read = now
        return self._memory

    def begin_step(self) -> None:
        self._step_began = time.monotonic()

    def note_finished(self, request: RequestState) -> None:
        self._finished.append(request)
        self._num_finished += 1

    def count_tokens(self, outputs: list[EngineOutput]) -> None:
        """Counts output and draft tokens. `end_step` does this for all but the outputs that waited for a mask."""
        for output in outputs:
            if output.draft_counts:
                num_drafted, num_accepted = output.draft_counts
                self.num_drafted += num_drafted
                self.num_accepted += num_accepted
            # A beam's tokens may yet be replaced, so they count only at its end.
            if output.beam_scores is None or output.finish:
                self._generation_tokens += len(output.token_ids)

    def end_step(self, plan: StepPlan, outputs: list[EngineOutput], num_single_tokens: int) -> None:
        """`outputs` leaves out the single tokens of the fast path, which are only counted."""
        scheduler = self._scheduler
        if self._step_began - self._progress[-1][0] > _MEMORY_PERIOD:
            self._progress.append((self._step_began, self._generation_tokens))
        self.count_tokens(outputs)
        self._generation_tokens += num_single_tokens
        self._prompt_tokens += sum(request.params.num_input_tokens for request in plan.started)
        self._batching = _batching_of(plan, scheduler.num_preempted - self._preemptions)
        self._preemptions = scheduler.num_preempted
        if scheduler.policy.static:
            present = {sequence for request in scheduler.running.values() for sequence in request.unfinished}
            self._empty_slots = scheduler.static_batch_size - len(present.union(plan.sequences))
        if self.iterations.maxlen:
            self.iterations.append(self._iteration_stats(plan))
        if self.requests.maxlen:
            self.requests.append(self._request_stats(plan))
        self._finished.clear()
        self._num_finished = 0
        self._num_steps += 1

    def _iteration_stats(self, plan: StepPlan) -> IterationStats:
        now = time.monotonic()
        scheduler = self._scheduler
        cpu_memory, gpu_memory = self._read_memory()
        queue_seconds = sum((request.started_at or now) - request.arrived_at for request in plan.started)
        return IterationStats(
            timestamp=time.time(),
            iter=self._num_steps,
            iter_latency_ms=(now - self._step_began) * 1000,
            new_active_requests_queue_latency_ms=queue_seconds * 1000,
            num_new_active_requests=len(plan.started),
            num_active_requests=len(scheduler.running),
            num_queued_requests=len(scheduler.waiting),
            num_completed_requests=self._num_finished,
            max_num_active_requests=scheduler.max_batch_size,
            cpu_mem_usage=cpu_memory,
            gpu_mem_usage=gpu_memory,
            kv_cache_stats=self._kv_cache_stats(),
            inflight_batching_stats=self._batching,
            static_batching_stats=self._static_stats() if scheduler.policy.static else None,
        )

    def _static_stats(self) -> StaticBatchingStats:
        step = self._batching
        counts = step.num_scheduled_requests, step.num_context_requests, step.num_ctx_tokens, step.num_gen_requests
        return StaticBatchingStats(*counts, self._empty_slots)

    def _kv_cache_stats(self) -> KvCacheStats:
        kv = self._scheduler.kv
        return KvCacheStats(
            max_num_blocks=kv.pool.capacity,
            free_num_blocks=kv.pool.num_free,
            used_num_blocks=kv.pool.capacity - kv.pool.num_free,
            tokens_per_block=kv.block_tokens,
            alloc_total_blocks=kv.num_allocated + kv.num_reused,
            alloc_new_blocks=kv.num_allocated,
            reused_blocks=kv.num_reused,
            missed_blocks=kv.num_missed,
            cache_hit_rate=kv.num_reused / max(1, kv.num_reused + kv.num_missed),
            host_max_num_blocks=kv.tiers.host.capacity,
            host_used_num_blocks=len(kv.tiers.host_blocks),
            offloaded_blocks=kv.tiers.num_offloaded,
            onboarded_blocks=kv.tiers.num_onboarded,
            saved_blocks=kv.tiers.storage_stats.saved,
        )

    def _request_stats(self, plan: StepPlan) -> RequestStatsPerIteration:
        scheduler = self._scheduler
        scheduled = {sequence.request for sequence in plan.sequences}
        # Only the head of the queue is reported, so that a step's cost does not grow with the backlog.
        queued = scheduler.waiting.first(scheduler.max_batch_size)
        requests = chain(self._finished, scheduler.running.values(), queued)
        return RequestStatsPerIteration(
            self._num_steps, [_describe(request, request in scheduled) for request in requests]
        )


def _batching_of(plan: StepPlan, num_preempted: int) -> InflightBatchingStats:
    context = [
        scheduled.num_tokens
        for scheduled in plan.scheduled
        if scheduled.num_tokens > 1 or scheduled.start < len(scheduled.sequence.request.params.prompt_token_ids)
    ]
    return InflightBatchingStats(
        num_scheduled_requests=len(plan.step.rows),
        num_context_requests=len(context),
        num_gen_requests=len(plan.step.rows) - len(context),
        num_paused_requests=num_preempted,
        num_ctx_tokens=sum(context),
    )


def _describe(request: RequestState, scheduled: bool) -> RequestStats:
    first = request.sequences[0]
    prompt_length = len(request.params.prompt_token_ids)
    stage = stage_of(request)
    prefilled = (
        prompt_length if stage == "generation_complete" and first.num_output_tokens else first.num_computed_tokens
    )
    return RequestStats(
        id=request.params.id,
        stage=stage,
        context_prefill_position=min(prefilled, prompt_length),
        num_generated_tokens=sum(sequence.num_output_tokens for sequence in request.sequences),
        num_cached_tokens=sum(request.cached_tokens),
        num_preemptions=request.num_preemptions,
        scheduled=scheduled,
        paused=stage == "queued" and request.num_preemptions > 0,
    )


def stage_of(request: RequestState) -> Stage:
    unfinished = request.unfinished
    if not unfinished:
        return "generation_complete"
    if unfinished[0].row is None:
        return "queued"
    return "generation_in_progress" if unfinished[0].num_output_tokens else "context_in_progress"


def summarize(request: RequestState, weight_version: str) -> RequestSummary:
    seconds = dict.fromkeys(("queue", "prefill", "decode"), 0.0)
    phase = "prefill"
    for (kind, began), (_, ended) in pairwise(request.events):
        if kind == "first_token":
            phase = "decode"
        seconds["queue" if kind in ("queued", "preempted") else phase] += ended - began
    epoch = time.time() - time.monotonic()
    metrics = RequestMetrics(
        stage_of(request),
        [RequestEvent(kind, epoch + moment) for kind, moment in request.events],
        request.num_preemptions,
        seconds["queue"],
        seconds["prefill"],
        seconds["decode"],
        dict(zip(TIERS, request.cached_tokens, strict=True)),
    )
    first_wait = None if request.started_at is None else request.started_at - request.arrived_at
    cached = sum(request.cached_tokens)
    inputs = request.params.num_input_tokens
    return RequestSummary(cached, first_wait, metrics, None, inputs, weight_version, request.ticket)
