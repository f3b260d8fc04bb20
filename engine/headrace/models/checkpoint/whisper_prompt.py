"""The tokens that open a Whisper transcript, by the checkpoint's `language`, `task` and `forced_decoder_ids`."""

from collections.abc import Mapping
from typing import Any

from headrace.base.messages import show
from headrace.base.option_types import is_integer
from headrace.protocol.model_info import TimestampRules, TranscriptionInfo

APPLIED = {
    *("language", "task", "lang_to_id", "task_to_id", "forced_decoder_ids", "no_timestamps_token_id"),
    *("max_initial_timestamp_index", "prev_sot_token_id", "condition_on_prev_tokens"),
}
# These keys matter only with timestamps for words, or with several temperatures.
HARMLESS = {
    *("is_multilingual", "alignment_heads", "num_frames"),
    *("prompt_condition_type", "force_unique_generate_call", "return_token_timestamps"),
    *("compression_ratio_threshold", "logprob_threshold"),
}
UNSUPPORTED = {"return_timestamps", "no_speech_threshold"}


def transcript_opening(settings: Mapping[str, Any], model_config: Mapping[str, Any]) -> list[list[Any]]:
    """Returns the allowed ids for each position after the start token. Raises ValueError for a bad setting."""
    language = settings.get("language")
    task = settings.get("task")
    languages = _ids_by_name(settings, "lang_to_id")
    tasks = _ids_by_name(settings, "task_to_id")

    forced: list[int | None] = []
    if language is None and task is None:
        pairs = settings.get("forced_decoder_ids")
        forced = _forced_ids(model_config.get("forced_decoder_ids") if pairs is None else pairs)
    opening = [[token_id] for token_id in forced if token_id is not None]
    if language is not None:
        opening.append([_language_id(language, languages)])
    elif languages and (not forced or forced[0] is None):
        opening.insert(0, list(languages.values()))  # The model detects the language.

    if task is None and language is not None and tasks:
        task = "transcribe"
    if task is not None:
        if not isinstance(task, str) or task not in tasks:
            raise ValueError(f"task is {show(task)}, but task_to_id has {', '.join(tasks) or 'no tasks'}")
        opening.append([tasks[task]])

    no_timestamps = settings.get("no_timestamps_token_id")
    if no_timestamps is not None and opening[-1:] != [[no_timestamps]]:
        opening.append([no_timestamps])
    return opening


def transcription_info(settings: Mapping[str, Any], eos_token_ids: list[int]) -> TranscriptionInfo:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    def integer(key: str) -> int | None:
        value = settings.get(key)
        if value is not None and not is_integer(value):
            raise ValueError(f"{key} must be an integer, not {show(value)}")
        return value

    by_code = {token.strip("<|>"): token_id for token, token_id in _ids_by_name(settings, "lang_to_id").items()}
    by_name = {name: by_code[code] for name, code in TO_LANGUAGE_CODE.items() if code in by_code}
    timestamps = None
    if (no_timestamps_id := integer("no_timestamps_token_id")) is not None and eos_token_ids:
        timestamps = TimestampRules(no_timestamps_id, eos_token_ids[0], integer("max_initial_timestamp_index"))
    return TranscriptionInfo(
        timestamps,
        language_ids=by_code | by_name,
        task_ids=dict(_ids_by_name(settings, "task_to_id")),
        earlier_text_id=integer("prev_sot_token_id"),
        returns_timestamps=bool(settings.get("return_timestamps")),
        conditions_on_earlier_windows=bool(settings.get("condition_on_prev_tokens")),
    )


def _ids_by_name(settings: Mapping[str, Any], key: str) -> Mapping[str, int]:
    ids = settings.get(key) or {}
    if not isinstance(ids, Mapping):
        raise ValueError(f"{key} must map names to token ids, not {show(ids)}")
    return ids


def _forced_ids(pairs: Any) -> list[int | None]:
    if not pairs:
        return []
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"forced_decoder_ids must hold pairs of a position and a token id, not {show(pairs)}")
    positions = [position for position, _ in pairs]
    if is_integer(positions[0]) and positions[0] != 1:
        return []  # transformers passes over such a list too.
    if positions != list(range(1, len(pairs) + 1)):
        raise ValueError(f"forced_decoder_ids must name each position from 1 on, not {show(positions)}")
    return [token_id for _, token_id in pairs]


def _language_id(language: Any, languages: Mapping[str, int]) -> int:
    """A language is given as its token, its code or its English name."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    if isinstance(language, list) and len(language) == 1:
        (language,) = language
    name = str(language).lower()
    token = name if name in languages else f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"
    if token not in languages:
        raise ValueError(f"language is {show(language)}, which is not in lang_to_id")
    return languages[token]
