"""Checks a request's wishes for how long its blocks are kept."""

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

    start: int = option(0, Integer(0), "Its first token")
    end: int | None = option(None, Integer(1), "The token after its last. Default: the prompt's end")
    priority: int = option(DEFAULT_RETENTION, Integer(0, 100), "Lower ones are evicted first")
    duration_ms: int | None = option(None, Integer(0), "From the request's end. Default: for good")


def resolve_retention(config: SamplingConfig, model: ModelInfo, prompt_length: int) -> tuple[Retention, ...]:
    keeps = []
    for index, described in enumerate(config.retention_ranges):
        try:
            one = _Range.from_mapping(described)
            if one.end is not None and one.end <= one.start:
                raise RequestError(f"end is {one.end}; it must be above start, which is {one.start}")
        except RequestError as error:
            raise RequestError(f"retention_ranges has a bad range at index {index}: {error}") from None
        if one.start < prompt_length:
            end = min(one.end or prompt_length, prompt_length)
            keeps.append(Retention(one.start, end, one.priority, _seconds(one.duration_ms)))
    if (priority := config.decode_retention_priority) is not None:
        keeps.append(Retention(prompt_length, None, priority, _seconds(config.decode_retention_duration_ms)))
    if keeps and not model.prefix_caching:
        name = "retention_ranges" if config.retention_ranges else "decode_retention_priority"
        raise RequestError(f"{name} would have no effect, since the engine's prefix_caching is off")
    return tuple(keeps)


def _seconds(milliseconds: int | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
