"""Decodes audio and video files with PyAV. Limits are checked on a file's headers, and again while it is decoded."""

import contextlib
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import av
import numpy as np

from headrace.api.media_options import MediaOptions
from headrace.base.errors import RequestError
from headrace.media.files.messages import VideoFacts

# These are FFmpeg's names for the containers. Playlists, and all others that could name further files, are left out.
_DEMUXERS = {"audio": "wav,aiff,flac,mp3,aac,ogg,mov,matroska", "video": "mov,matroska,avi,ogg,gif,ppm_pipe"}
_FORMAT_NAMES = {"audio": "WAV, AIFF, FLAC, MP3, AAC, Ogg, M4A, WebM", "video": "MP4, MOV, WebM, MKV, AVI, Ogg, GIF"}
_MAX_SAMPLING_RATE = 768_000
_MAX_ASPECT_RATIO = 200
_SLACK_SECONDS = 0.5
"""A file may be this much shorter than its header says, since codecs pad their first and last frames."""
_UNKNOWN_WAV_SIZE = 0x7F000000
"""A program that writes a WAV file to a pipe gives it a size of at least this, or none."""


def _refuse_to_open(*_: object) -> None:
    raise PermissionError("it refers to another file")


def _codec_options(limits: MediaOptions) -> dict[str, str]:
    """Keeps a codec from allocating a frame far over the limit. Codecs pad their frames, so this leaves room."""
    return {"max_pixels": str(min(2 * limits.max_image_pixels + 2**16, 2**31 - 1))}


@contextlib.contextmanager
def _opened(
    name: str, content: bytes, kind: Literal["audio", "video"], limits: MediaOptions
) -> Iterator[tuple[Any, Any]]:
    """Gives the container and its main stream of this kind."""
    try:
        container = av.open(
            io.BytesIO(content),
            container_options={"format_whitelist": _DEMUXERS[kind], "protocol_whitelist": "none"},
            options=_codec_options(limits),
            metadata_errors="ignore",
            io_open=_refuse_to_open,
        )
    except (av.FFmpegError, OSError):
        raise RequestError(f"{name} is corrupt, or in none of the formats {_FORMAT_NAMES[kind]}") from None
    try:
        with container:
            stream = container.streams.best(kind)
            if stream is None or stream.codec_context is None:
                raise RequestError(f"{name} has no {kind} that can be decoded")
            stream.codec_context.thread_count = 1
            _check_seconds(name, _declared_seconds(container, stream), limits)
            yield container, stream
    except (av.FFmpegError, OSError, ValueError) as error:
        raise RequestError(f"{name} is corrupt: {getattr(error, 'strerror', error)}") from None


def _declared_seconds(container: Any, stream: Any) -> float:
    """Returns 0 if the file does not say. FFmpeg would guess the length of a bare stream from its first bit rate."""
    is_guess = container.format.name in ("mp3", "aac") and not stream.start_time
    if is_guess or container.format.name == "wav":
        return 0.0
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return float((container.duration or 0) / av.time_base) if len(container.streams) == 1 else 0.0


def _check_seconds(name: str, seconds: float, limits: MediaOptions) -> None:
    if seconds > limits.max_media_seconds + _SLACK_SECONDS:
        raise RequestError(
            f"{name} lasts {seconds:.0f} s or more; the limit is {limits.max_media_seconds} (max_media_seconds)"
        )


def _check_whole(name: str, seconds: float, declared_seconds: float) -> None:
    if seconds < declared_seconds - _SLACK_SECONDS:
        raise RequestError(f"{name} is truncated: it ends after {seconds:.1f} of its {declared_seconds:.1f} s")


def _check_wav(name: str, content: bytes, bit_rate: int, limits: MediaOptions) -> None:
    """FFmpeg takes a WAV file to end where its bytes do, whatever its header says."""
    declared_bytes = int.from_bytes(content[4:8], "little")
    if content.startswith(b"RIFF") and len(content) < declared_bytes < _UNKNOWN_WAV_SIZE:
        raise RequestError(f"{name} is truncated: it has {len(content)} of its {declared_bytes + 8} bytes")
    if bit_rate:
        _check_seconds(name, 8 * len(content) / bit_rate, limits)


def read_audio(name: str, content: bytes, sampling_rate: int, limits: MediaOptions) -> np.ndarray:
    pieces = []
    num_samples = 0
    with _opened(name, content, "audio", limits) as (container, stream):
        if container.format.name == "wav":
            _check_wav(name, content, stream.bit_rate, limits)
        # Files that were joined may change their rate or their channels on the way.
        runs = itertools.groupby(container.decode(stream), lambda one: (one.rate, one.layout.name, one.format.name))
        for (rate, *_), frames in runs:
            if not 1000 <= rate <= _MAX_SAMPLING_RATE:
                raise RequestError(f"{name} has {rate} samples a second; it may have 1000 to {_MAX_SAMPLING_RATE}")
            resampler = av.AudioResampler(format="fltp", rate=sampling_rate)
            for frame in itertools.chain(frames, [None]):
                for resampled in resampler.resample(frame):
                    pieces.append(resampled.to_ndarray().mean(axis=0))
                    num_samples += len(pieces[-1])
                _check_seconds(name, num_samples / sampling_rate, limits)
        _check_whole(name, num_samples / sampling_rate, _declared_seconds(container, stream))
    if not num_samples:
        raise RequestError(f"{name} holds no sound")
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise RequestError(f"{name} has samples that are NaN or infinite")
    return samples


def probe_video(name: str, content: bytes, limits: MediaOptions) -> VideoFacts:
    """Counts the frames without decoding them."""
    with _opened(name, content, "video", limits) as (container, stream):
        _check_frame_size(name, stream.width, stream.height, limits)
        packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        num_frames = 0
        end = 0
        for packet in packets:
            if packet.is_corrupt:
                raise RequestError(f"{name} is truncated or corrupt at its frame {num_frames}")
            num_frames += 1
            end = max(end, (packet.pts or packet.dts or 0) + (packet.duration or 0))
        fps = float(stream.average_rate or stream.guessed_rate or 0)
        if not (num_frames and fps > 0):
            raise RequestError(f"{name} has no frames, or no frame rate")
        _check_seconds(name, num_frames / fps, limits)
        seconds = max(float(end * stream.time_base), num_frames / fps) + 1 / fps
        _check_whole(name, seconds, _declared_seconds(container, stream))
        return VideoFacts(num_frames, fps, stream.width, stream.height)


def _check_frame_size(name: str, width: int, height: int, limits: MediaOptions) -> None:
    limit = limits.max_image_pixels
    if not 0 < width * height <= limit:
        size = f"of {width} by {height} pixels" if width else "that are too large, or of no size"
        raise RequestError(f"{name} has frames {size}; the limit is {limit} pixels (max_image_pixels)")
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(f"{name} is over {_MAX_ASPECT_RATIO} times as long as it is wide")


def read_frames(name: str, content: bytes, indices: Sequence[int], limits: MediaOptions) -> np.ndarray:
    """The frames are upright, and all have the size that the file's header gives."""
    wanted = set(indices)
    frames: dict[int, np.ndarray] = {}
    with _opened(name, content, "video", limits) as (container, stream):
        size = {"width": stream.width, "height": stream.height}
        stream.codec_context.options = _codec_options(limits)
        for index, frame in enumerate(itertools.islice(container.decode(stream), max(wanted) + 1)):
            if frame.is_corrupt:
                raise RequestError(f"{name} is corrupt at its frame {index}")
            if index in wanted:
                frames[index] = np.rot90(frame.to_ndarray(format="rgb24", **size), round(frame.rotation / 90))
    if len(frames) < len(wanted):
        raise RequestError(f"{name} is truncated or corrupt: its frame {min(wanted - frames.keys())} is missing")
    return np.stack([frames[index] for index in indices])
