"""What is reported of one request."""

import time
from itertools import pairwise

from headrace.api.result import RequestEvent, RequestMetrics
from headrace.api.stats import Stage
from headrace.protocol.load import TIERS
from headrace.protocol.output import RequestSummary
from headrace.scheduling.state import RequestState


def stage_of(request: RequestState) -> Stage:
    if not (unfinished := request.unfinished):
        return "generation_complete"
    if unfinished[0].row is None:
        return "queued"
    return "generation_in_progress" if unfinished[0].num_output_tokens else "context_in_progress"


def summarize(request: RequestState, weight_version: str) -> RequestSummary:
    seconds, phase = dict.fromkeys(("queue", "prefill", "decode"), 0.0), "prefill"
    for (kind, began), (_, ended) in pairwise(request.events):
        phase = "decode" if kind == "first_token" else phase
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
    cached, inputs = sum(request.cached_tokens), request.params.num_input_tokens
    return RequestSummary(cached, first_wait, metrics, None, inputs, weight_version, request.ticket)
