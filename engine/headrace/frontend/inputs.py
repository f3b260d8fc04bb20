"""Turns a request's prompt, and what it brings beside it, into what the model reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace.api.request import Prompt, SamplingConfig
from headrace.base.errors import RequestError
from headrace.frontend.defaults import resolve_script
from headrace.frontend.images import resolve_images
from headrace.frontend.pooling_inputs import encode_for_pooling
from headrace.frontend.prompts import PromptEncoder
from headrace.frontend.sessions import check_session_options, resolve_session
from headrace.frontend.spectrogram import padded_frames
from headrace.protocol.model_info import EncoderInfo, GenerationConstraints, ModelInfo
from headrace.protocol.request import EncoderInput, PoolingParams, PromptEmbeddings, SessionParams

_OF_ENCODER_DECODERS = {"decoder_prompt", "encoder_input_features", "return_encoder_output"}
_OF_ENCODERS = {"text_pair", "token_type_ids"}
_OF_POOLING = {"embed", "dimensions", "normalize", "truncate", "prompt_name", *_OF_ENCODERS}
_EMBEDDINGS = {"prompt_embeds", "prompt_embedding_table", "images"}
_OF_TEXT = {"add_special_tokens", "chat_template_kwargs", "tools", "truncate", "prompt_name"}
# A 0 here only overrides the generation config, so it asks nothing of a request that does not generate.
_OFF_AT_ZERO = {"min_tokens", "min_length", "no_repeat_ngram_size"}
_BESIDE_POOLING = {
    *("add_special_tokens", "chat_template_kwargs", "priority", "timeout", "return_metrics", "cache_salt"),
    *("no_logs", "no_metrics", "labels", "traceparent", "tracestate", "data_parallel_rank", "routing_key"),
    *("lora_name", "lora_task_id", "lora_weights", "lora_config", *_EMBEDDINGS),
}


@dataclass(frozen=True)
class Inputs:
    prompt: list[int]
    session: SessionParams | None = None
    table: PromptEmbeddings | None = None
    images: tuple[bytes, ...] = ()
    source: EncoderInput | None = None
    script: GenerationConstraints | None = None
    pooling: PoolingParams | None = None


def resolve_inputs(prompt: Prompt, config: SamplingConfig, encoder: PromptEncoder, name: str) -> Inputs:
    """`name` is what the client calls the prompt."""
    model, given = encoder.model, config.changed().keys()
    pooling, table = _pooling(config, set(given), model), _table(config, model)
    for option in sorted(given & _OF_ENCODER_DECODERS) if model.encoder is None else ():
        raise RequestError(f"{option} needs an encoder-decoder, and this model is none")
    if check_session_options(config):
        token_ids, session = resolve_session(prompt, config, encoder, name)
        if model.encoder or table or resolve_images(prompt, token_ids, config, model):
            raise RequestError("a session keeps only tokens, so it cannot have images, embeddings or an encoder")
        return Inputs(token_ids, session, script=resolve_script(config, model, token_ids))
    if model.encoder and model.encoder.mel_bins:
        return _transcription(prompt, config, model.encoder, encoder, name)
    if config.encoder_input_features is not None:
        raise RequestError("encoder_input_features needs a model that reads audio, and this one reads text")

    if config.prompt_embeds is not None:
        token_ids = _embedded(prompt, config, encoder, name)
    elif pooling is not None:
        token_ids = encode_for_pooling(prompt, config, encoder, name)
    else:
        token_ids = encoder.encode(prompt, config, name)
    images = resolve_images(prompt, token_ids, config, model)
    if model.encoder:
        source = EncoderInput(token_ids, None, config.return_encoder_output)
        return _with_source(source, table, config.decoder_prompt, "decoder_prompt", config, encoder)
    if table or images:
        _check_unscored(token_ids, config, model)
    script = None if pooling else resolve_script(config, model, token_ids)
    return Inputs(token_ids, None, table, images, script=script, pooling=pooling)


def _is_empty(prompt: object) -> bool:
    return isinstance(prompt, str | list | tuple) and not prompt


def _pooling(config: SamplingConfig, given: set[str], model: ModelInfo) -> PoolingParams | None:
    if model.generates and not config.embed:
        for option in sorted(given & _OF_POOLING):
            raise RequestError(f"{option} would have no effect without embed")
        return None
    if (info := model.pooling) is None:
        raise RequestError("embed needs an encoder, or a decoder that pools its last token, and this model is neither")
    if info.refusal is not None:
        raise RequestError(f"embed cannot be served, since {info.refusal}")
    given -= {option for option in _OFF_AT_ZERO if getattr(config, option) == 0}
    for option in sorted(given - _OF_POOLING - _BESIDE_POOLING):
        raise RequestError(
            f"{option} applies to generating, and " + ("embed is set" if model.generates else "this model only encodes")
        )
    for option in sorted(given & (_EMBEDDINGS if info.token_types else _OF_ENCODERS)):
        raise RequestError(f"{option} does not apply to {'an encoder' if info.token_types else 'a decoder'}")
    for option in sorted(given & {"embed", "dimensions"}) if info.classifies else ():
        raise RequestError(f"{option} applies to embeddings, and this model gives a classifier's scores")
    if (config.dimensions or 0) > info.width:
        raise RequestError(f"dimensions is {config.dimensions}, but an embedding has {info.width}")
    if config.normalize is None and config.dimensions is None:
        return PoolingParams(info.normalizes, None, info.classifies, info.truncate_dim)
    normalizes = info.normalizes if config.normalize is None else config.normalize
    return PoolingParams(normalizes, config.dimensions or info.truncate_dim, info.classifies)


def _table(config: SamplingConfig, model: ModelInfo) -> PromptEmbeddings | None:
    given = [name for name in ("prompt_embeds", "prompt_embedding_table") if getattr(config, name) is not None]
    if not given:
        return None
    if len(given) > 1 or config.images:
        raise RequestError(f"{given[0]} cannot be combined with {given[-1] if len(given) > 1 else 'images'}")
    rows = getattr(config, given[0])
    if rows.shape[1] != model.hidden_size:
        raise RequestError(f"{given[0]} has rows of {rows.shape[1]} values, but the model's have {model.hidden_size}")
    if len(rows) > model.max_prompt_len:
        raise RequestError(f"{given[0]} has {len(rows)} rows; the limit is {model.max_prompt_len}, as for a prompt")
    return PromptEmbeddings(rows.copy(), model.vocab_size)  # the caller may reuse its array


def _embedded(prompt: Prompt, config: SamplingConfig, encoder: PromptEncoder, name: str) -> list[int]:
    if not _is_empty(prompt):
        raise RequestError(f"prompt_embeds is the whole prompt, so {name} must be empty")
    for option in sorted(config.changed().keys() & _OF_TEXT):
        raise RequestError(f"{option} cannot be combined with prompt_embeds")
    return list(range(encoder.model.vocab_size, encoder.model.vocab_size + len(config.prompt_embeds)))


def _check_unscored(token_ids: Sequence[int], config: SamplingConfig, model: ModelInfo) -> None:
    image_id = model.vision.token_id if model.vision else None
    last = max((place for place, one in enumerate(token_ids) if one >= model.vocab_size or one == image_id), default=0)
    if config.prompt_logprobs is not None and max(config.prompt_logprobs_start, 1) <= last:
        raise RequestError(
            f"prompt_logprobs cannot score an embedding or an image; set prompt_logprobs_start above {last}"
        )


def _transcription(
    prompt: Prompt, config: SamplingConfig, info: EncoderInfo, encoder: PromptEncoder, name: str
) -> Inputs:
    features: np.ndarray | None = config.encoder_input_features
    if features is None:
        raise RequestError("encoder_input_features is required, since this model reads audio")
    for option in sorted(config.changed().keys() & (_EMBEDDINGS | _OF_TEXT)):
        raise RequestError(f"{option} does not apply to a model that reads audio")
    source = EncoderInput([], padded_frames(features, info), config.return_encoder_output)
    if _is_empty(prompt):
        return _with_source(source, None, config.decoder_prompt, "decoder_prompt", config, encoder)
    if config.decoder_prompt:
        raise RequestError(f"decoder_prompt cannot be combined with {name}, which means the same to this model")
    return _with_source(source, None, prompt, name, config, encoder)


def _with_source(
    source: EncoderInput,
    table: PromptEmbeddings | None,
    given: Prompt | None,
    name: str,
    config: SamplingConfig,
    encoder: PromptEncoder,
) -> Inputs:
    """As in transformers, a decoder's prompt that begins with the first start id replaces them all."""
    model, info = encoder.model, encoder.model.encoder
    assert info is not None
    length = len(source.token_ids) if source.features is None else (len(source.features) + 1) // 2
    if source.returns_output and 4 * length * model.hidden_size > model.max_logits_bytes:
        raise RequestError(f"return_encoder_output would exceed {model.max_logits_bytes} bytes (max_logits_bytes)")
    script, start = info.script, list(info.script.start_ids)
    own = [] if given is None or _is_empty(given) else encoder.encode(given, SamplingConfig(), name, continues=True)
    is_started = start[0] in (own if info.mel_bins else own[:1])  # Whisper may be told of earlier speech first
    if own and script.opening and not is_started:
        raise RequestError(f"{name} must hold the id {start[0]} that starts a transcript, then a language and a task")
    prompt = own if is_started else start + own
    if len(prompt) > info.max_decoder_prompt:
        raise RequestError(f"{name} has {len(prompt)} tokens with its start; the limit is {info.max_decoder_prompt}")
    if prompt != start:
        script = replace(script, opening=(), length_offset=0)
    return Inputs(prompt, table=table, source=source, script=resolve_script(config, model, prompt, script))
