"""Turns a request's prompt, with its media or embeddings, into the inputs of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace.api.request import Prompt, SamplingConfig
from headrace.base.errors import RequestError
from headrace.frontend.defaults import resolve_constraints
from headrace.frontend.features import refuse_any
from headrace.frontend.labels import Labeler
from headrace.frontend.media import check_media_kinds, resolve_media, resolve_mrope
from headrace.frontend.pooling_inputs import encode_for_pooling, token_offsets
from headrace.frontend.prompts import PromptEncoder
from headrace.frontend.recordings import RECORDING_OPTIONS, resolve_recording
from headrace.frontend.sessions import check_session_options, resolve_session
from headrace.frontend.spectrogram import padded_frames
from headrace.protocol.media import MEDIA_OPTIONS, MediaFile, MropePositions, PromptEmbeddings
from headrace.protocol.model_info import EncoderInfo, GenerationConstraints, ModelInfo
from headrace.protocol.request import EncoderInput, PoolingParams, SessionParams

_ENCODER_DECODER_OPTIONS = {"decoder_prompt", "encoder_input_features", "return_encoder_output"}
_ENCODER_OPTIONS = {"text_pair", "token_type_ids"}
_POOLING_OPTIONS = {
    "embed",
    "dimensions",
    "normalize",
    "truncate",
    "prompt_name",
    "aggregation_strategy",
    *_ENCODER_OPTIONS,
}
_MEDIA_INPUTS = {"images", "videos", "audio", "mm_processor_kwargs"}
_EMBEDDING_INPUTS = {"prompt_embeds", "prompt_embedding_table", "mrope_cos_sin", "mrope_position_delta", *_MEDIA_INPUTS}
_TEXT_OPTIONS = {"add_special_tokens", "chat_template_kwargs", "tools", "truncate", "prompt_name"}
# A 0 here only overrides the generation config, so it asks nothing of a request that does not generate.
_OFF_AT_ZERO = {"min_tokens", "min_length", "no_repeat_ngram_size"}
_GENERAL_OPTIONS = {
    "priority",
    "timeout",
    "return_metrics",
    "cache_salt",
    "no_logs",
    "no_metrics",
    "labels",
    "traceparent",
    "tracestate",
    "data_parallel_rank",
    "routing_key",
    "lora_name",
    "lora_task_id",
    "lora_weights",
    "lora_config",
}
_ALLOWED_WITH_POOLING = {
    "add_special_tokens",
    "chat_template_kwargs",
    *_GENERAL_OPTIONS,
    *_EMBEDDING_INPUTS,
    *_POOLING_OPTIONS,
}


@dataclass(frozen=True)
class Inputs:
    """The parts of an `EngineRequest` that follow from its prompt."""

    token_ids: list[int]
    session: SessionParams | None = None
    prompt_embeddings: PromptEmbeddings | None = None
    media: tuple[MediaFile, ...] = ()
    mrope_positions: MropePositions | None = None
    encoder_input: EncoderInput | None = None
    constraints: GenerationConstraints | None = None
    pooling: PoolingParams | None = None
    labeler: Labeler | None = None


def resolve_inputs(prompt: Prompt, config: SamplingConfig, encoder: PromptEncoder, name: str) -> Inputs:
    """Validates and tokenizes a prompt. Errors call it `name`, as the client does."""
    model = encoder.model
    given = set(config.changed())
    pooling = _pooling_params(config, given, model)
    embeddings = _prompt_embeddings(config, model)
    if model.encoder is None:
        refuse_any(given & _ENCODER_DECODER_OPTIONS, "needs an encoder-decoder, and this model is none")
    reads_audio = model.encoder is not None and model.encoder.mel_bins > 0
    if not (reads_audio and config.audio):
        refuse_any(given & RECORDING_OPTIONS, "applies only when Whisper transcribes a file in audio")
        check_media_kinds(prompt, config, model)
    if check_session_options(config):
        token_ids, session = resolve_session(prompt, config, encoder, name)
        has_embeddings = embeddings or config.mrope_cos_sin is not None
        if model.encoder or has_embeddings or resolve_media(prompt, token_ids, config, model):
            raise RequestError("a session keeps only tokens, so it cannot have media, embeddings or an encoder")
        return Inputs(token_ids, session=session, constraints=resolve_constraints(config, model, token_ids))
    if model.encoder and model.encoder.mel_bins:
        return _audio_inputs(prompt, config, model.encoder, encoder, name)
    if config.encoder_input_features is not None:
        raise RequestError("encoder_input_features needs a model that reads audio, and this one reads text")

    if config.prompt_embeds is not None:
        token_ids = _prompt_embeds_ids(prompt, config, encoder, name)
    elif pooling is not None:
        token_ids = encode_for_pooling(prompt, config, encoder, name)
    else:
        token_ids = encoder.encode(prompt, config, name)
    media = resolve_media(prompt, token_ids, config, model)
    if media:
        refuse_any(given & _EMBEDDING_INPUTS - _MEDIA_INPUTS, f"cannot be combined with {MEDIA_OPTIONS[media[0].kind]}")
    mrope_positions = resolve_mrope(len(token_ids), config, model)
    if model.encoder:
        encoder_input = EncoderInput(token_ids, None, config.return_encoder_output)
        return _encoder_decoder_inputs(
            encoder_input, embeddings, config.decoder_prompt, "decoder_prompt", config, encoder
        )
    if embeddings or media:
        _check_prompt_logprobs(token_ids, config, model)
    constraints = None if pooling else resolve_constraints(config, model, token_ids)
    return Inputs(
        token_ids,
        prompt_embeddings=embeddings,
        media=media,
        mrope_positions=mrope_positions,
        constraints=constraints,
        pooling=pooling,
        labeler=_labeler(prompt, pooling, config, encoder, name) if pooling else None,
    )


def _labeler(
    prompt: Prompt, pooling: PoolingParams, config: SamplingConfig, encoder: PromptEncoder, name: str
) -> Labeler | None:
    info = encoder.model.pooling
    if info is None or not (info.labels or info.is_sparse):
        return None
    if pooling.per_token and isinstance(prompt, str):
        offsets = token_offsets(prompt, config, encoder, name)
        return Labeler(info, False, offsets, joins_tokens=config.aggregation_strategy == "simple")
    refuse_any(config.changed().keys() & {"aggregation_strategy"}, "needs a text, whose entities it joins")
    return Labeler(info, has_sigmoid=pooling.normalizes)


def _is_empty(prompt: object) -> bool:
    return isinstance(prompt, str | list | tuple) and not prompt


def _pooling_params(config: SamplingConfig, given: set[str], model: ModelInfo) -> PoolingParams | None:
    info = model.pooling
    is_reranking = config.text_pair is not None and info is not None and info.classifies
    if model.is_generative and not (config.embed or is_reranking):
        refuse_any(given & _POOLING_OPTIONS, "would have no effect without embed")
        return None
    if info is None:
        raise RequestError("embed needs an encoder, or a decoder that pools its last token, and this model is neither")
    if info.refusal is not None:
        raise RequestError(f"embed cannot be served, since {info.refusal}")
    given = given - {option for option in _OFF_AT_ZERO if getattr(config, option) == 0}
    cause = f"{'embed' if config.embed else 'text_pair'} is set" if model.is_generative else "this model only encodes"
    refuse_any(given - _ALLOWED_WITH_POOLING, f"applies to generating, and {cause}")
    if info.num_token_types:
        refuse_any(given & _EMBEDDING_INPUTS, "does not apply to an encoder")
    elif model.is_generative and not info.classifies:
        refuse_any(given & _ENCODER_OPTIONS, "does not apply to a decoder")
    else:
        refuse_any(given & {"token_type_ids"}, "does not apply to a model without token types")
    if info.classifies:
        for_embeddings = {"dimensions"} if model.is_generative else {"embed", "dimensions"}
        refuse_any(given & for_embeddings, "applies to embeddings, and this model gives a classifier's scores")
    if not info.modes:
        refuse_any(given & {"normalize", "text_pair"}, "does not apply to a token classifier")
    else:
        refuse_any(given & {"aggregation_strategy"}, "applies only to a token classifier")
    if (config.dimensions or 0) > info.width:
        raise RequestError(f"dimensions is {config.dimensions}, but an embedding has {info.width}")
    params = PoolingParams(
        info.normalizes,
        classifies=info.classifies,
        truncate_dim=info.truncate_dim,
        per_token=not info.modes,
        score_token_ids=info.score_token_ids,
    )
    if config.normalize is None and config.dimensions is None:
        return params
    normalizes = info.normalizes if config.normalize is None else config.normalize
    return replace(params, normalizes=normalizes, dimensions=config.dimensions or info.truncate_dim, truncate_dim=None)


def _prompt_embeddings(config: SamplingConfig, model: ModelInfo) -> PromptEmbeddings | None:
    given = [name for name in ("prompt_embeds", "prompt_embedding_table") if getattr(config, name) is not None]
    if not given:
        return None
    if len(given) > 1 or config.images:
        raise RequestError(f"{given[0]} cannot be combined with {given[-1] if len(given) > 1 else 'images'}")
    rows = getattr(config, given[0])
    if not model.has_hidden_states:
        raise RequestError(f"{given[0]} cannot be applied to a model whose cache transformers keeps")
    if model.needs_token_ids:
        raise RequestError(f"{given[0]} cannot be applied to a model whose layers look up each token's id")
    if rows.shape[1] != model.hidden_size:
        raise RequestError(f"{given[0]} has rows of {rows.shape[1]} values, but the model's have {model.hidden_size}")
    if len(rows) > model.max_prompt_len:
        raise RequestError(f"{given[0]} has {len(rows)} rows; the limit is {model.max_prompt_len}, as for a prompt")
    return PromptEmbeddings(rows.copy(), model.vocab_size)  # The caller may reuse its array.


def _prompt_embeds_ids(prompt: Prompt, config: SamplingConfig, encoder: PromptEncoder, name: str) -> list[int]:
    """Returns the ids past the vocabulary that stand for the rows of `prompt_embeds`."""
    if not _is_empty(prompt):
        raise RequestError(f"prompt_embeds is the whole prompt, so {name} must be empty")
    refuse_any(config.changed().keys() & _TEXT_OPTIONS, "cannot be combined with prompt_embeds")
    return list(range(encoder.model.vocab_size, encoder.model.vocab_size + len(config.prompt_embeds)))


def _check_prompt_logprobs(token_ids: Sequence[int], config: SamplingConfig, model: ModelInfo) -> None:
    if config.prompt_logprobs is None:
        return
    placeholders = set(model.media.placeholders.values())
    embedded = (
        index for index, token_id in enumerate(token_ids) if token_id >= model.vocab_size or token_id in placeholders
    )
    last = max(embedded, default=0)
    if max(config.prompt_logprobs_start, 1) <= last:
        raise RequestError(
            f"prompt_logprobs cannot score an embedding or an image; set prompt_logprobs_start above {last}"
        )


def _audio_inputs(
    prompt: Prompt, config: SamplingConfig, info: EncoderInfo, encoder: PromptEncoder, name: str
) -> Inputs:
    if config.audio:
        if not _is_empty(prompt):
            raise RequestError(f"{name} cannot be combined with audio; use language, translate and transcript_prompt")
        token_ids, recording = resolve_recording(config, info, encoder, _GENERAL_OPTIONS)
        constraints = resolve_constraints(config, encoder.model, token_ids, info.constraints)
        return Inputs(token_ids, encoder_input=EncoderInput([], recording=recording), constraints=constraints)
    features: np.ndarray | None = config.encoder_input_features
    if features is None:
        raise RequestError("audio or encoder_input_features is required, since this model reads audio")
    refuse_any(
        config.changed().keys() & (_EMBEDDING_INPUTS | _TEXT_OPTIONS), "does not apply to a model that reads audio"
    )
    encoder_input = EncoderInput([], padded_frames(features, info), config.return_encoder_output)
    if _is_empty(prompt):
        return _encoder_decoder_inputs(encoder_input, None, config.decoder_prompt, "decoder_prompt", config, encoder)
    if config.decoder_prompt:
        raise RequestError(f"decoder_prompt cannot be combined with {name}, which means the same to this model")
    return _encoder_decoder_inputs(encoder_input, None, prompt, name, config, encoder)


def _encoder_decoder_inputs(
    encoder_input: EncoderInput,
    embeddings: PromptEmbeddings | None,
    decoder_prompt: Prompt | None,
    name: str,
    config: SamplingConfig,
    encoder: PromptEncoder,
) -> Inputs:
    """As in transformers, a decoder prompt that begins with the first start id replaces all the start ids."""
    model = encoder.model
    info = model.encoder
    assert info is not None
    length = len(encoder_input.token_ids)
    if encoder_input.features is not None:
        length = (len(encoder_input.features) + 1) // 2
    if encoder_input.returns_output and 4 * length * model.hidden_size > model.max_logits_bytes:
        raise RequestError(f"return_encoder_output would exceed {model.max_logits_bytes} bytes (max_logits_bytes)")

    constraints = info.constraints
    start = list(constraints.start_ids)
    given_ids = []
    if decoder_prompt is not None and not _is_empty(decoder_prompt):
        given_ids = encoder.encode(decoder_prompt, SamplingConfig(), name, continues=True)
    # Whisper's prompt may quote earlier speech before the start id.
    has_start = start[0] in (given_ids if info.mel_bins else given_ids[:1])
    if given_ids and constraints.opening and not has_start:
        raise RequestError(f"{name} must hold the id {start[0]} that starts a transcript, then a language and a task")
    token_ids = given_ids if has_start else start + given_ids
    if len(token_ids) > info.max_decoder_prompt:
        raise RequestError(f"{name} has {len(token_ids)} tokens with its start; the limit is {info.max_decoder_prompt}")
    if token_ids != start:
        constraints = replace(constraints, opening=(), length_offset=0)
    return Inputs(
        token_ids,
        prompt_embeddings=embeddings,
        encoder_input=encoder_input,
        constraints=resolve_constraints(config, model, token_ids, constraints),
    )
