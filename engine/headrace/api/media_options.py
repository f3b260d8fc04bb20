"""The engine's options for images, video and audio. `ExecutorConfig` has them all."""

from dataclasses import dataclass

from headrace.base.errors import StartupError
from headrace.base.option_types import Bytes, Choice, Integer
from headrace.base.options import Options, option


@dataclass(frozen=True, kw_only=True)
class MediaOptions(Options):
    error = StartupError

    max_images: int = option(8, Integer(0, 256), "The maximum number of images in one request.")
    max_videos: int = option(2, Integer(0, 256), "The maximum number of videos in one request.")
    max_audios: int = option(4, Integer(0, 256), "The maximum number of audio files in one request to a decoder.")
    max_image_pixels: int = option(
        2**25, Integer(1), "The maximum number of pixels in one image, or in one frame of a video."
    )
    max_video_frames: int = option(768, Integer(1), "The maximum number of frames that are sampled from one video.")
    max_video_pixels: int = option(
        2**29, Integer(1), "The maximum number of pixels in all frames that are sampled from one video."
    )
    max_media_seconds: int = option(7200, Integer(1), "The maximum length of one audio or video file, in seconds.")
    encoder_cache_bytes: int = option(
        2**28,
        Bytes(),
        "The host memory that caches the embeddings of media. Open requests keep as much of theirs on a GPU.",
    )
    tower_device: str | None = option(
        None,
        Choice("cpu", "cuda:N"),
        "Run the towers for media in a process of their own, on this device. By default, they run in the engine's.",
    )
