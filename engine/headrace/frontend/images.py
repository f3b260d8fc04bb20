"""Finds a request's images, and returns each as the bytes of its file. The engine decodes the pixels."""

import base64
import binascii
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.protocol.model_info import ModelInfo
from headrace.text.chat.messages import is_image_part

MAX_IMAGE_BYTES = 2**27
# Decoding base64 holds the GIL, so it is done in slices.
_SLICE_BYTES = 2**20


def resolve_images(
    prompt: Any, token_ids: Sequence[int], config: SamplingConfig, model: ModelInfo
) -> tuple[bytes, ...]:
    inline = list(_in_messages(prompt)) if isinstance(prompt, list | tuple) else []
    if inline and config.images:
        raise RequestError("images cannot be combined with images inside messages")
    given = inline or config.images
    if model.vision is None:
        if given:
            raise RequestError("images needs a model with a vision tower, and this engine has none")
        return ()
    if len(given) > model.vision.max_images:
        raise RequestError(f"images has {len(given)} elements; the limit is {model.vision.max_images} (max_images)")
    count = token_ids.count(model.vision.token_id)
    if count != len(given):
        raise RequestError(f"images has {len(given)} elements, but the prompt has {count} image tokens")
    return tuple(_content(f"images[{index}]", image) for index, image in enumerate(given))


def _in_messages(messages: Sequence[Any]) -> Iterator[Any]:
    if not messages or not isinstance(messages[0], Mapping):
        return
    for message in messages:
        if not isinstance(message.get("content"), list):
            continue
        for part in filter(is_image_part, message["content"]):
            image = next((part[key] for key in ("image_url", "image", "url", "base64", "path") if key in part), None)
            if image is not None:
                yield image.get("url") if isinstance(image, Mapping) else image


def _content(name: str, image: Any) -> bytes:
    if not isinstance(image, str | bytes):
        raise RequestError(f"{name} must be a file's bytes, or those in base64")
    if len(image) > MAX_IMAGE_BYTES:
        raise RequestError(f"{name} has {len(image)} bytes as it was sent; the limit is {MAX_IMAGE_BYTES}")
    text = image.encode(errors="replace") if isinstance(image, str) else image
    if not text.startswith(b"data:") and b"://" in text[:16]:
        raise RequestError(f"{name} is a URL, and the server fetches none; send the bytes, or a data URL")
    try:
        return _decode_base64(text.partition(b";base64,")[2] if text.startswith(b"data:") else text)
    except binascii.Error:
        if isinstance(image, str):
            raise RequestError(f"{name} is text, but not base64") from None
        return image


def _decode_base64(text: bytes) -> bytes:
    decoded = []
    rest = b""
    for start in range(0, len(text), _SLICE_BYTES):
        chunk = rest + text[start : start + _SLICE_BYTES].translate(None, string.whitespace.encode())
        whole = len(chunk) - len(chunk) % 4
        decoded.append(base64.b64decode(chunk[:whole], validate=True))
        rest = chunk[whole:]
    return b"".join([*decoded, base64.b64decode(rest, validate=True)])
