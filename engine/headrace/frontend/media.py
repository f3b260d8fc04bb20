"""Finds a request's images, videos and audio, and returns each as the bytes of its file. The engine decodes them."""

import base64
import binascii
import json
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.protocol.media import MEDIA_LIMITS, MEDIA_OPTIONS, MediaFile, MropePositions
from headrace.protocol.model_info import ModelInfo
from headrace.text.chat.messages import as_plain, is_chat, media_kind

MAX_IMAGE_BYTES = 2**27
MAX_RECORDING_BYTES = 2**30
"""The largest video or audio file."""
_MAX_PROCESSOR_OPTIONS_BYTES = 4096
_NEEDS = {"image": "a vision tower", "video": "a tower for video", "audio": "a tower for audio"}
# Decoding base64 holds the GIL, so it is done in slices.
_SLICE_BYTES = 2**20


def check_media_kinds(prompt: Any, config: SamplingConfig, model: ModelInfo) -> None:
    """Refuses a kind of media that is not served, before a chat template could drop its parts or fail on them."""
    in_messages = {media_kind(part) for part in _parts(prompt)}
    for kind, option in MEDIA_OPTIONS.items():
        if kind in model.media.limits or not (kind in in_messages or getattr(config, option)):
            continue
        if kind in model.media.refusals:
            raise RequestError(f"{option} cannot be served, since {model.media.refusals[kind]}")
        if getattr(config, option) or model.media.placeholders:
            raise RequestError(f"{option} needs a model with {_NEEDS[kind]}, and this engine has none")


def resolve_media(
    prompt: Any, token_ids: Sequence[int], config: SamplingConfig, model: ModelInfo
) -> tuple[MediaFile, ...]:
    """Returns the files in the order of their placeholders. `check_media_kinds` must have passed."""
    files: dict[int, Iterator[MediaFile]] = {}
    for kind, token_id in model.media.placeholders.items():
        option = MEDIA_OPTIONS[kind]
        inline = list(_in_messages(prompt, kind))
        if inline and getattr(config, option):
            raise RequestError(f"{option} cannot be combined with {option} inside messages")
        given = inline or getattr(config, option)
        limit = model.media.limits.get(kind, 0)
        if len(given) > limit:
            raise RequestError(f"{option} has {len(given)} elements; the limit is {limit} ({MEDIA_LIMITS[kind]})")
        if (count := token_ids.count(token_id)) != len(given):
            raise RequestError(f"{option} has {len(given)} elements, but the prompt has {count} {kind} tokens")
        names = [f"{option}[{index}]" for index in range(len(given))]
        own = [MediaFile(kind, name, file_content(name, kind, one)) for name, one in zip(names, given, strict=True)]
        if own:
            files[token_id] = iter(own)
    if config.mm_processor_kwargs and not files:
        raise RequestError("mm_processor_kwargs would have no effect without images, videos or audio")
    return tuple(next(files[token_id]) for token_id in token_ids if token_id in files) if files else ()


def processor_options(config: SamplingConfig) -> str:
    try:
        text = json.dumps(config.mm_processor_kwargs or {})
    except (TypeError, ValueError, RecursionError):
        raise RequestError("mm_processor_kwargs must hold only JSON values") from None
    if len(text) > _MAX_PROCESSOR_OPTIONS_BYTES:
        raise RequestError(f"mm_processor_kwargs has {len(text)} bytes; the limit is {_MAX_PROCESSOR_OPTIONS_BYTES}")
    return text


def resolve_mrope(prompt_length: int, config: SamplingConfig, model: ModelInfo) -> MropePositions | None:
    """Returns the positions that a client has computed itself."""
    rows = config.mrope_cos_sin
    if rows is None:
        return None
    if not model.mrope_dim:
        raise RequestError("mrope_cos_sin needs a model with multimodal RoPE on Headrace's own layers")
    if len(rows) < prompt_length or rows.shape[1] != model.mrope_dim:
        raise RequestError(
            f"mrope_cos_sin has the shape {list(rows.shape)}; it must have {prompt_length} rows of {model.mrope_dim}"
        )
    delta = config.mrope_position_delta
    if not 0 <= prompt_length + delta < model.max_model_len:
        highest = model.max_model_len - prompt_length - 1
        raise RequestError(f"mrope_position_delta is {delta}; it must be from {-prompt_length} to {highest}")
    return MropePositions(delta, cos_sin=np.array(rows[:prompt_length], np.float32))


def _parts(prompt: Any) -> Iterator[Any]:
    for message in prompt if is_chat(prompt) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list | tuple):
            yield from map(as_plain, content)


def _in_messages(prompt: Any, kind: str) -> Iterator[Any]:
    keys = (f"{kind}_url", f"input_{kind}", kind, "url", "base64", "path")
    for part in (part for part in _parts(prompt) if media_kind(part) == kind):
        source = next((part[key] for key in keys if key in part), None)
        if source is not None:
            yield source.get("url", source.get("data")) if isinstance(source, Mapping) else source


def file_content(name: str, kind: str, given: Any) -> bytes:
    if not isinstance(given, str | bytes):
        raise RequestError(f"{name} must be a file's bytes, or those in base64")
    limit = MAX_IMAGE_BYTES if kind == "image" else MAX_RECORDING_BYTES
    if len(given) > limit:
        raise RequestError(f"{name} has {len(given)} bytes as it was sent; the limit is {limit}")
    text = given.encode(errors="replace") if isinstance(given, str) else given
    if not text.startswith(b"data:") and b"://" in text[:16]:
        raise RequestError(f"{name} is a URL, and the server fetches none; send the bytes, or a data URL")
    try:
        return _decode_base64(text.partition(b";base64,")[2] if text.startswith(b"data:") else text)
    except binascii.Error:
        if isinstance(given, str):
            raise RequestError(f"{name} is text, but not base64") from None
        return given


def _decode_base64(text: bytes) -> bytes:
    decoded = []
    rest = b""
    for start in range(0, len(text), _SLICE_BYTES):
        chunk = rest + text[start : start + _SLICE_BYTES].translate(None, string.whitespace.encode())
        whole = len(chunk) - len(chunk) % 4
        decoded.append(base64.b64decode(chunk[:whole], validate=True))
        rest = chunk[whole:]
    return b"".join([*decoded, base64.b64decode(rest, validate=True)])
