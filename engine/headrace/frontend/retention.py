"""Validates a request's eviction priorities, which say how long its KV blocks stay cached."""

from dataclasses import dataclass

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.option_types import Integer
from headrace.base.options import Options, option
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import DEFAULT_RETENTION, Retention


@dataclass(frozen=True, kw_only=True)
class _Range(Options):
    error = RequestError

    start: int = option(0, Integer(0), "The position of the range's first token.")
    end: int | None = option(None, Integer(1), "The position after its last token. The default is the prompt's end.")
    priority: int = option(DEFAULT_RETENTION, Integer(0, 100), "Blocks with a lower priority are evicted first.")
    duration_ms: int | None = option(
        None, Integer(0), "How long the priority holds after the request has finished. By default, it never expires."
    )


def resolve_retention(config: SamplingConfig, model: ModelInfo, prompt_length: int) -> tuple[Retention, ...]:
    retentions = []
    for index, described in enumerate(config.retention_ranges):
        try:
            span = _Range.from_mapping(described)
            if span.end is not None and span.end <= span.start:
                raise RequestError(f"end is {span.end}; it must be above start, which is {span.start}")
        except RequestError as error:
            raise RequestError(f"retention_ranges has a bad range at index {index}: {error}") from None
        if span.start < prompt_length:
            end = min(span.end or prompt_length, prompt_length)
            retentions.append(Retention(span.start, end, span.priority, _seconds(span.duration_ms)))
    priority = config.decode_retention_priority
    if priority is not None:
        retentions.append(Retention(prompt_length, None, priority, _seconds(config.decode_retention_duration_ms)))
    if retentions and not model.prefix_caching:
        name = "retention_ranges" if config.retention_ranges else "decode_retention_priority"
        raise RequestError(f"{name} would have no effect, since the engine's prefix_caching is off")
    return tuple(retentions)


def _seconds(milliseconds: int | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
