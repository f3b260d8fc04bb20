"""The process that decodes files. The kernel ends it if one file takes too much processor time."""

import signal

from headrace.ipc.rpc import serve
from headrace.media.files import pictures
from headrace.media.files.messages import Array, Job, Pixels, ProbeVideo, ReadAudio, ReadFrames, ReadImage

MAX_CONTAINER_SECONDS = 60


def time_limit(job: Job) -> int:
    """Returns the processor time, in seconds, that a file may take."""
    return pictures.MAX_DECODING_SECONDS if isinstance(job, ReadImage) else MAX_CONTAINER_SECONDS


def _read_image(job: Job) -> Pixels:
    image = pictures.decode_image(job.name, job.content, job.limits.max_image_pixels)
    palette = None
    if image.palette is not None:
        palette = image.palette.mode, bytes(image.getpalette(image.palette.mode) or [])
    return Pixels(image.mode, image.size, image.tobytes(), palette, image.info.get("transparency"))


def _decode(job: Job) -> object:
    if isinstance(job, ReadImage):
        return _read_image(job)
    from headrace.media.files import containers  # FFmpeg's libraries take long to load, and images do not need them.

    if isinstance(job, ReadAudio):
        return Array(containers.read_audio(job.name, job.content, job.sampling_rate, job.limits))
    if isinstance(job, ReadFrames):
        return Array(containers.read_frames(job.name, job.content, job.indices, job.limits))
    return containers.probe_video(job.name, job.content, job.limits)


def _answer(job: Job) -> object:
    # An image's decoder checks the time itself whenever it reads, so the second more is only for one that hangs.
    signal.setitimer(signal.ITIMER_PROF, time_limit(job) + 1)
    try:
        return _decode(job)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    serve(ReadImage | ReadAudio | ProbeVideo | ReadFrames, _answer)
