"""Decodes a client's image."""

import io

from PIL import Image, ImageOps

from headrace.errors import RequestError, first_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "PPM")  # some of Pillow's others start programs
_MOST_ASPECT = 200  # a processor scales the short side up, and the long one with it


def open_picture(name: str, content: bytes, most_pixels: int) -> Image.Image:
    """The picture keeps its mode, since it is for the checkpoint's processor to say what transparency becomes."""
    try:
        picture = Image.open(io.BytesIO(content), formats=_FORMATS)
        if picture.width * picture.height > most_pixels:
            raise RequestError(
                f"{name} has {picture.width} by {picture.height} pixels; the limit is {most_pixels} (max_image_pixels)"
            )
        if max(picture.size) > _MOST_ASPECT * min(picture.size):
            raise RequestError(f"{name} is over {_MOST_ASPECT} times as long as it is wide")
        picture.load()
        return ImageOps.exif_transpose(picture)
    except RequestError:
        raise
    except Image.UnidentifiedImageError:
        raise RequestError(f"{name} is in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise RequestError(f"{name} has too many pixels; the limit is {most_pixels} (max_image_pixels)") from None
    except Exception as error:  # each decoder has its own
        raise RequestError(f"{name} is corrupt: {first_line(error)}") from None
