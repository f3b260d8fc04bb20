"""Validates a request to transcribe an audio file with Whisper."""

from dataclasses import replace

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.messages import show
from headrace.frontend.features import refuse_any
from headrace.frontend.media import file_content
from headrace.frontend.prompts import PromptEncoder
from headrace.protocol.media import Recording
from headrace.protocol.model_info import EncoderInfo, ModelInfo, TranscriptionInfo
from headrace.text.tokenization import TokenLimit, encode, without_added_tokens

RECORDING_OPTIONS = {"language", "translate", "return_timestamps", "transcript_prompt"}
_DECODING_OPTIONS = {
    *("audio", "max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "logprobs"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "bad_words"),
    *("beam_width", "length_penalty", "early_stopping", "ignore_generation_config", "num_draft_tokens"),
}


def resolve_recording(
    config: SamplingConfig, info: EncoderInfo, encoder: PromptEncoder, general_options: set[str]
) -> tuple[list[int], Recording]:
    """Returns the decoder's prompt up to the token that starts a transcript, and the recording.

    `general_options` are those that any request may have.
    """
    known = info.transcription
    assert known is not None
    given = config.changed().keys() - ({"n"} if config.n == 1 else set())
    refuse_any(given - _DECODING_OPTIONS - RECORDING_OPTIONS - general_options, "cannot be combined with audio")
    if len(config.audio) > 1:
        raise RequestError(f"audio has {len(config.audio)} files, but this model transcribes one in each request")
    asked = known.returns_timestamps if config.return_timestamps is None else config.return_timestamps
    recording = Recording(file_content("audio", "audio", config.audio[0]), _opening(config, info, known), asked)
    return [*_earlier_text(config, known, encoder), info.constraints.start_ids[0]], recording


def without_applied_keys(model: ModelInfo) -> ModelInfo:
    """Returns the model as a request with a file sees it, for which `return_timestamps` is a default like any other."""
    rules = model.generation_rules
    unsupported = {
        mode: [key for key in keys if key != "return_timestamps"] for mode, keys in rules.unsupported.items()
    }
    return replace(model, generation_rules=replace(rules, unsupported=unsupported))


def _opening(config: SamplingConfig, info: EncoderInfo, known: TranscriptionInfo) -> tuple[tuple[int, ...], ...]:
    """The request's language and task replace those of the generation config."""
    own = [*((token_id,) for token_id in info.constraints.start_ids[1:]), *info.constraints.opening]
    own = [choices for choices in own if known.timestamps is None or choices != (known.timestamps.no_timestamps_id,)]
    if not known.language_ids:
        if config.translate or (config.language or "en").lower() not in ("en", "english"):
            name = "translate" if config.translate else "language"
            raise RequestError(f"{name} cannot be applied, since this model only transcribes English")
        return tuple(own)
    all_languages = tuple(dict.fromkeys(known.language_ids.values()))
    language = next((choices for choices in own if choices[0] in all_languages), all_languages)
    if config.language is not None:
        if config.language.lower() not in known.language_ids:
            raise RequestError(
                f"language is {show(config.language)}, which this model does not know; give a code such as en"
            )
        language = (known.language_ids[config.language.lower()],)
    task = [choices for choices in own if choices[0] not in all_languages]
    if config.translate is not None or (config.language is not None and not task):
        name = "translate" if config.translate else "transcribe"
        if name not in known.task_ids:
            raise RequestError(f"translate cannot be applied, since the generation config has no token to {name}")
        task = [(known.task_ids[name],)]
    return language, *task


def _earlier_text(config: SamplingConfig, known: TranscriptionInfo, encoder: PromptEncoder) -> list[int]:
    text = (config.transcript_prompt or "").strip()
    if not text:
        return []
    if encoder.tokenizer is None or known.earlier_text_id is None:
        raise RequestError("transcript_prompt needs a tokenizer, and prev_sot_token_id in the generation config")
    # The text may take half of the decoder's context, and cannot spell a control token or a timestamp.
    limit = TokenLimit(encoder.model.max_model_len // 2 - 1, "half of max_model_len")
    tokenizer = without_added_tokens(encoder.tokenizer)
    token_ids = encode(tokenizer, limit.bounded(tokenizer, f" {text}", "transcript_prompt"), False)
    if len(token_ids) > limit.max_tokens:
        raise limit.refusal("transcript_prompt", len(token_ids))
    return [known.earlier_text_id, *token_ids]
