"""OpenAI's `/v1/audio/transcriptions` and `/v1/audio/translations`."""

import contextlib
import html
import math
import zlib
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np
from starlette.responses import Response

from headrace_triton.gateway.apis.options import SCHEDULING_OPTIONS
from headrace_triton.gateway.bodies import Body
from headrace_triton.gateway.calls import Call, Events, event
from headrace_triton.gateway.errors import ApiError
from headrace_triton.gateway.triton import ModelRequest, Tensors

_OUTPUTS = ("text_output", "segments", "language", "audio_seconds", "finish_reason", "logprobs")
_OUTPUTS_OF_USAGE = ("num_input_tokens", "num_output_tokens")
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_VTT_HEADER = "WEBVTT\n\n"
_FRAMES_PER_SECOND = 100


class AudioBody(Body, kw_only=True):
    file: bytes
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = msgspec.field(default_factory=list)
    stream: bool = False
    max_completion_tokens: int | None = None

    is_form: ClassVar[bool] = True
    engine_options: ClassVar[tuple[str, ...]] = (
        *SCHEDULING_OPTIONS,
        *("language", "temperature", "top_p", "top_k", "min_p", "seed", "beam_width", "length_penalty"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "no_repeat_ngram_size"),
    )
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {"include": ([],), "to_language": ("en",), "chunking_strategy": ()}


async def transcribe(call: Call, body: AudioBody) -> Any:
    """Writes down what is said in an audio file."""
    return await _answer(call, body, "transcribe")


async def translate(call: Call, body: AudioBody) -> Any:
    """Writes down in English what is said in an audio file."""
    return await _answer(call, body, "translate")


async def _answer(call: Call, body: AudioBody, task: str) -> Any:
    model = await call.resolve(body.model)
    if model.description.kind != "generation":
        raise ApiError(f"the model {model.name!r} only encodes text, and this route needs Whisper", param="model")
    if not body.file:
        raise ApiError("file is empty", param="file")
    is_verbose = body.response_format == "verbose_json"
    options = call.options | {
        "translate": task == "translate",
        "transcript_prompt": body.prompt,
        "max_tokens": body.max_completion_tokens,
        "return_timestamps": body.response_format not in ("json", "text") or None,
        "logprobs": 0 if is_verbose and not body.stream else None,
        "n": 1,
    }
    names = {"audio": "file", "transcript_prompt": "prompt", "max_tokens": "max_completion_tokens"}
    request = call.request(
        model, {"audio": body.file, "stream": body.stream}, options, names, _OUTPUTS + _OUTPUTS_OF_USAGE
    )
    if body.stream:
        return _stream(call, request, body.response_format)

    response = await call.services.triton.ask(request)
    _check_not_aborted(response)
    text = _text_of(response).strip()
    if body.response_format == "text":
        return Response(text + "\n", media_type=_MEDIA_TYPES["text"])
    if body.response_format in _MEDIA_TYPES:
        cues = _cues(_segments_of(response), body.response_format, first_number=1)
        header = _VTT_HEADER if body.response_format == "vtt" else ""
        return Response(header + cues, media_type=_MEDIA_TYPES[body.response_format])
    answer = {"text": text, "usage": _usage(response)}
    if not is_verbose:
        return answer
    segments = _verbose_segments(response, float(call.options.get("temperature", 0)))
    language = b"".join(response.strings("language")).decode()
    return answer | {"task": task, "language": language, "duration": _seconds(response), "segments": segments}


async def _stream(call: Call, request: ModelRequest, response_format: str) -> Events:
    """With a format of subtitles, the deltas join to that file."""
    text = ""
    num_cues = 0
    async with contextlib.aclosing(call.services.triton.stream(request)) as responses:
        async for response in responses:
            _check_not_aborted(response)
            segments = _segments_of(response)
            if response_format in ("srt", "vtt"):
                header = _VTT_HEADER if response_format == "vtt" and not text else ""
                delta = header + _cues(segments, response_format, first_number=num_cues + 1)
                num_cues += len(segments)
            else:
                delta = _text_of(response) if text else _text_of(response).lstrip()
            text += delta
            if delta:
                details = {"segments": segments} if response_format == "verbose_json" else {}
                yield event({"type": "transcript.text.delta", "delta": delta} | details)
            if "finish_reason" in response:
                yield event({"type": "transcript.text.done", "text": text, "usage": _token_usage(response)})
    yield b"data: [DONE]\n\n"


def _check_not_aborted(response: Tensors) -> None:
    """A transcript has no field that could say that it is incomplete."""
    if response.strings("finish_reason") == [b"abort"]:
        raise ApiError("the request timed out or was aborted before the transcript was complete", 504)


def _text_of(response: Tensors) -> str:
    return b"".join(response.strings("text_output")).decode()


def _segments_of(response: Tensors) -> list[dict[str, Any]]:
    return [segment for listed in response.strings("segments") for segment in msgspec.json.decode(listed)]


def _seconds(response: Tensors) -> float:
    return round(float(response.array("audio_seconds", np.float32)[0]), 3)


def _usage(response: Tensors) -> dict[str, Any]:
    return {"type": "duration", "seconds": math.ceil(_seconds(response))}


def _token_usage(response: Tensors) -> dict[str, Any]:
    """OpenAI's streams count tokens, and its whole answers seconds."""
    heard, written = map(response.integer, _OUTPUTS_OF_USAGE)
    return {"type": "tokens", "input_tokens": heard, "output_tokens": written, "total_tokens": heard + written}


def _verbose_segments(response: Tensors, temperature: float) -> list[dict[str, Any]]:
    positions = [position for listed in response.strings("logprobs") for position in msgspec.json.decode(listed)]
    remaining = iter(positions)
    described = []
    for index, segment in enumerate(_segments_of(response)):
        logprobs = [next(remaining)[str(token_id)]["logprob"] for token_id in segment["token_ids"]]
        content = segment["text"].encode()
        described.append(
            {
                "id": index,
                "seek": round(segment["start"] * _FRAMES_PER_SECOND),
                "start": segment["start"],
                "end": segment["end"],
                "text": segment["text"],
                "tokens": segment["token_ids"],
                "temperature": temperature,
                "avg_logprob": sum(logprobs) / len(logprobs),
                "compression_ratio": len(content) / len(zlib.compress(content)),
                "no_speech_prob": segment["no_speech_prob"],
            }
        )
    return described


def _cues(segments: Sequence[dict[str, Any]], response_format: str, first_number: int) -> str:
    cues = []
    for number, segment in enumerate(segments, first_number):
        separator = "," if response_format == "srt" else "."
        times = " --> ".join(_clock(segment[side], separator) for side in ("start", "end"))
        # A blank line would end the cue, and an arrow would begin another.
        text = " ".join(segment["text"].split()).replace("-->", "->")
        if response_format == "srt":
            cues.append(f"{number}\n{times}\n{text}\n\n")
        else:
            cues.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
    return "".join(cues)


def _clock(seconds: float, separator: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{separator}{milliseconds % 1000:03}"
