"""The engine's side of the processes that decode files."""

import signal
from collections import deque
from typing import Any

import numpy as np
from PIL import Image

from headrace.api.media_options import MediaOptions
from headrace.base.errors import RequestError
from headrace.ipc.rpc import ChildDiedError, RpcProcess
from headrace.media.files import worker
from headrace.media.files.messages import Array, Job, Pixels, ProbeVideo, ReadAudio, ReadFrames, ReadImage, VideoFacts


class FileDecoders:
    """Any thread may call it. A process is started when all others are busy, and is kept for later files."""

    def __init__(self, limits: MediaOptions) -> None:
        self._limits = limits
        self._idle: deque[RpcProcess] = deque()

    def image(self, name: str, content: bytes) -> Image.Image:
        pixels: Pixels = self._run(ReadImage(name, content, self._limits), Pixels)
        image = Image.frombytes(pixels.mode, pixels.size, pixels.content)
        if pixels.palette is not None:
            mode, colors = pixels.palette
            image.putpalette(colors, mode)
        if pixels.transparency is not None:
            image.info["transparency"] = pixels.transparency
        return image

    def audio(self, name: str, content: bytes, sampling_rate: int) -> np.ndarray:
        samples: Array = self._run(ReadAudio(name, content, self._limits, sampling_rate), Array)
        return samples.values

    def video_facts(self, name: str, content: bytes) -> VideoFacts:
        facts: VideoFacts = self._run(ProbeVideo(name, content, self._limits), VideoFacts)
        return facts

    def frames(self, name: str, content: bytes, indices: list[int]) -> np.ndarray:
        frames: Array = self._run(ReadFrames(name, content, self._limits, indices), Array)
        return frames.values

    def _run(self, job: Job, answer_type: type) -> Any:
        process = self._take_process()
        try:
            return process.call(job, answer_type)
        except ChildDiedError as error:
            if error.status != -signal.SIGPROF:
                raise RequestError(f"{job.name} could not be decoded, since {error}") from None
            limit = worker.time_limit(job)
            raise RequestError(
                f"{job.name} takes more than {limit} s of processor time to decode, which is the limit"
            ) from None
        finally:
            self._idle.append(process)

    def _take_process(self) -> RpcProcess:
        while True:
            try:
                process = self._idle.pop()
            except IndexError:
                return RpcProcess("its decoder", worker.__name__, {"OPENBLAS_NUM_THREADS": "1"})
            if process.is_alive:
                return process
