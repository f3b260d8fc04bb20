"""Reads a checkpoint's generation config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.core.model_info import Script
from headrace.errors import RequestError, StartupError
from headrace.models.files import read_json
from headrace.models.spec import DecoderSpec
from headrace.request import SamplingConfig
from headrace.sampling.defaults import CHECKPOINT_OPTIONS


@dataclass(frozen=True)
class Generation:
    """What a checkpoint says about how its answers are generated."""

    eos_token_ids: list[int] = field(default_factory=list)
    samples_by_default: bool = False
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    script: Script | None = None


def read_generation(
    folder: Path | None, described: dict[str, Any], spec: DecoderSpec, tokenizer_eos: int | None
) -> Generation:
    has_own = folder is not None and (folder / "generation_config.json").exists()
    generation = read_json(folder / "generation_config.json") if folder and has_own else described
    try:
        defaults = SamplingConfig.normalise({name: generation.get(name) for name in CHECKPOINT_OPTIONS})
    except RequestError as error:
        raise StartupError(f"in the checkpoint's generation config, {error}") from None

    # Chat models often name the end of a turn in only one of these three places.
    named = _ids(described.get("eos_token_id")) + _ids(generation.get("eos_token_id")) + _ids(tokenizer_eos)
    return Generation(
        eos_token_ids=sorted({token_id for token_id in named if 0 <= token_id < spec.vocab_size}),
        samples_by_default=generation.get("do_sample") is True,
        sampling_defaults=defaults,
        script=_script(described | generation, spec) if spec.encoder else None,
    )


def _script(generation: Mapping[str, Any], spec: DecoderSpec) -> Script:
    """How an encoder-decoder's answer begins. A multilingual Whisper chooses the language, and then transcribes."""

    def ids(value: Any) -> tuple[int, ...]:
        return tuple(one for one in _ids(value) if 0 <= one < spec.vocab_size)

    start = ids(generation.get("decoder_start_token_id")) or ids(generation.get("pad_token_id"))
    if not start:
        raise StartupError("the checkpoint names no decoder_start_token_id")
    start += ids(generation.get("forced_bos_token_id"))
    no_timestamps, opening = ids(generation.get("no_timestamps_token_id")), tuple[tuple[int, ...], ...]()
    if no_timestamps and generation.get("is_multilingual") and generation.get("lang_to_id"):
        task = ids((generation.get("task_to_id") or {}).get("transcribe"))
        opening = tuple(filter(None, (ids([*generation["lang_to_id"].values()]), task, no_timestamps)))
    suppressed = (ids(generation.get(name)) for name in ("suppress_tokens", "begin_suppress_tokens"))
    return Script(start if opening else start + no_timestamps, opening, *suppressed)


def _ids(value: Any) -> list[int]:
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, int)]
