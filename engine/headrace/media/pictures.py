"""Decodes a client's image."""

import io
import time

from PIL import Image, ImageOps

from headrace.base.errors import RequestError, first_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "PPM")  # some of Pillow's others start programs
_MOST_ASPECT = 200  # a processor scales the short side up, and the long one with it
MAX_DECODING_SECONDS = 3
# A progressive JPEG is decoded once for each scan, and real ones have about 10.
_MAX_SCANS_AT_FULL_SIZE = 64
_START_OF_SCAN = b"\xff\xda"


class _TimedFile(io.BytesIO):
    """Stops a decoder that has used too much processor time, as one can on countless tiny chunks or comments."""

    def __init__(self, name: str, content: bytes) -> None:
        super().__init__(content)
        self._name = name
        self._deadline = time.thread_time() + MAX_DECODING_SECONDS

    def read(self, size: int | None = -1, /) -> bytes:
        if time.thread_time() > self._deadline:
            raise RequestError(
                f"{self._name} takes more than {MAX_DECODING_SECONDS} s of processor time to decode, which is the limit"
            )
        return super().read(size)


def open_picture(name: str, content: bytes, most_pixels: int) -> Image.Image:
    """The picture keeps its mode, since it is for the checkpoint's processor to say what transparency becomes."""
    try:
        picture = Image.open(_TimedFile(name, content), formats=_FORMATS)
        if picture.width * picture.height > most_pixels:
            raise RequestError(
                f"{name} has {picture.width} by {picture.height} pixels; the limit is {most_pixels} (max_image_pixels)"
            )
        if max(picture.size) > _MOST_ASPECT * min(picture.size):
            raise RequestError(f"{name} is over {_MOST_ASPECT} times as long as it is wide")
        max_scans = _MAX_SCANS_AT_FULL_SIZE * most_pixels // (picture.width * picture.height)
        if picture.info.get("progressive") and content.count(_START_OF_SCAN) > max_scans:
            raise RequestError(f"{name} has more than {max_scans} progressive scans, which is the limit at its size")
        picture.load()  # Of an animation, this reads only the first frame.
        return ImageOps.exif_transpose(picture)
    except RequestError:
        raise
    except Image.UnidentifiedImageError:
        raise RequestError(f"{name} is in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise RequestError(f"{name} has too many pixels; the limit is {most_pixels} (max_image_pixels)") from None
    except Exception as error:  # each decoder has its own
        raise RequestError(f"{name} is corrupt: {first_line(error)}") from None
