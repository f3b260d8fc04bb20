"""Images in each of Pillow's modes reach the model as the checkpoint's processor prepares them."""

import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps
from transformers import AutoProcessor
from transformers.image_utils import load_image

from support.checkpoints import assert_close, logits_of
from support.encoders import picture, vision_logits, write_vision_model
from support.library import open_executor, request, run_together

TEXT = "w1 <image> w0"


def files():
    """Covers each mode that a file of the accepted formats opens in."""
    colours = picture(0)
    rgba = colours.copy()
    rgba.putalpha(picture(1).convert("L"))
    turned = Image.Exif()
    turned[0x0112] = 6  # This is the orientation tag.
    deep = np.asarray(colours.convert("L"), np.uint16) * 2
    cases = [
        *((colours.convert(mode), "PNG", {}) for mode in ("1", "L", "P")),
        (rgba, "PNG", {}),
        (rgba, "WEBP", {}),
        (rgba.convert("LA"), "PNG", {}),
        (rgba.quantize(16), "PNG", {}),
        (colours.quantize(4), "GIF", {"transparency": 1}),
        (
            colours.quantize(4).convert("RGB"),
            "PNG",
            {"transparency": colours.quantize(4).convert("RGB").getpixel((0, 0))},
        ),
        (colours.convert("CMYK"), "JPEG", {}),
        (colours, "JPEG", {"exif": turned}),
        (Image.fromarray(deep), "PNG", {}),
        (Image.fromarray(deep), "PPM", {}),
        (colours.convert("F"), "PPM", {}),
    ]
    for image, format, options in cases:
        file = io.BytesIO()
        image.save(file, format, **options)
        yield file.getvalue()


@pytest.mark.parametrize(("family", "converts"), [("idefics3", True), ("llava", True), ("llava", False)])
def test_each_mode_gives_transformers_logits(tmp_path, family, converts):
    model, _ = write_vision_model(tmp_path, family)
    path = tmp_path / "processor_config.json"
    settings = json.loads(path.read_text())
    settings["image_processor"]["do_convert_rgb"] = converts
    path.write_text(json.dumps(settings))
    processor = AutoProcessor.from_pretrained(tmp_path)

    contents = list(files())
    images = [ImageOps.exif_transpose(Image.open(io.BytesIO(content))) for content in contents]
    assert {image.mode for image in images} == {"1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I", "F"}
    requests = [request(TEXT, images=[content], max_tokens=1, return_generation_logits=True) for content in contents]
    with open_executor(tmp_path) as executor:
        results = run_together(executor, requests)
    for image, result in zip(images, results, strict=True):
        _, wanted = vision_logits(model, processor, TEXT, [image if converts else load_image(image)], result.token_ids)
        assert_close(logits_of(result), wanted)
