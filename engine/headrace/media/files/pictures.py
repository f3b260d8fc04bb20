"""Decodes a client's image, within limits on its size and on the time that decoding takes."""

import io
import time

from PIL import Image, ImageOps

from headrace.base.errors import RequestError, first_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "PPM")  # Some of Pillow's other formats start programs.
_MAX_ASPECT_RATIO = 200  # A processor scales the short side up, and the long one with it.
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


def decode_image(name: str, content: bytes, max_pixels: int) -> Image.Image:
    """The image keeps its mode, since it is for the checkpoint's processor to say what transparency becomes."""
    try:
        image = Image.open(_TimedFile(name, content), formats=_FORMATS)
        if image.width * image.height > max_pixels:
            raise RequestError(
                f"{name} has {image.width} by {image.height} pixels; the limit is {max_pixels} (max_image_pixels)"
            )
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise RequestError(f"{name} is over {_MAX_ASPECT_RATIO} times as long as it is wide")
        max_scans = _MAX_SCANS_AT_FULL_SIZE * max_pixels // (image.width * image.height)
        if image.info.get("progressive") and content.count(_START_OF_SCAN) > max_scans:
            raise RequestError(f"{name} has more than {max_scans} progressive scans, which is the limit at its size")
        image.load()  # Of an animation, this reads only the first frame.
        return ImageOps.exif_transpose(image)
    except RequestError:
        raise
    except Image.UnidentifiedImageError:
        raise RequestError(f"{name} is in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise RequestError(f"{name} has too many pixels; the limit is {max_pixels} (max_image_pixels)") from None
    except Exception as error:  # Each decoder has its own types of error.
        raise RequestError(f"{name} is corrupt: {first_line(error)}") from None
