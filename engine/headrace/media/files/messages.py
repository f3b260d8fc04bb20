"""What the engine asks of a process that decodes files, and what it gets back."""

from dataclasses import dataclass

import numpy as np

from headrace.api.media_options import MediaOptions
from headrace.ipc.codec import Message


class Job(Message):
    name: str
    """What an error calls the file."""
    content: bytes
    limits: MediaOptions


class ReadImage(Job):
    """The answer is `Pixels`."""


class ReadAudio(Job):
    """The answer is an array of float32 samples, with the channels averaged."""

    sampling_rate: int


class ProbeVideo(Job):
    """The answer is `VideoFacts`."""


class ReadFrames(Job):
    """The answer is an array of the shape [frames, height, width, 3]."""

    indices: list[int]


@dataclass(frozen=True)
class Pixels:
    """An image in Pillow's terms."""

    mode: str
    size: tuple[int, int]
    content: bytes
    palette: tuple[str, bytes] | None
    transparency: int | bytes | tuple[int, ...] | None


@dataclass(frozen=True)
class VideoFacts:
    num_frames: int
    fps: float
    width: int
    height: int


@dataclass(frozen=True)
class Array:
    values: np.ndarray
