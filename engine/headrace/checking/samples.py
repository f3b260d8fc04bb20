"""The inputs that a check sends. They are the same in every run."""

import io
import random
from typing import Any

import numpy as np
from PIL import Image

SENTENCE = "The river turns the wheel, and the wheel"
MIXED_TEXT = " Größe: 12,5 m³/s.\n\n\t水車が回る。 Naïve CAFÉ 🌊 "
QUESTION = "What drives a water mill?"

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "water_level",
            "description": "Gives the water level at a gauge.",
            "parameters": {
                "type": "object",
                "properties": {"gauge": {"type": "string", "description": "The gauge's name."}},
                "required": ["gauge"],
            },
        },
    }
]
CHAT = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": "Falling water."},
    {"role": "user", "content": "And in a dry summer?"},
]
SYSTEM_CHAT = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": QUESTION}]
TOOL_QUESTION = [{"role": "user", "content": "How high is the water at Cork?"}]
_CALL_ID = "call00001"  # Mistral's templates demand nine letters or digits.
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "water_level", "arguments": {"gauge": "Cork"}}}
TOOL_CHAT: list[dict[str, Any]] = [
    *TOOL_QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL_ID, "name": "water_level", "content": "2.4 metres"},
]

_PLACES = ("the weir", "the upper gate", "the mill pond", "the tailrace", "the old bridge", "the ford")
_WEATHER = ("after heavy rain", "under a clear sky", "in thick fog", "during the thaw", "with a west wind")


def long_text(num_words: int) -> str:
    """Returns at least `num_words` words. The sentences differ, so that attention to a wrong one shows."""
    rng = random.Random(0)
    sentences = [
        f"On day {day}, {rng.choice(_PLACES)} stood at {rng.randint(10, 400)} centimetres {rng.choice(_WEATHER)}."
        for day in range(1, num_words // 12 + 2)
    ]
    return " ".join(sentences)


def random_ids(length: int, vocab_size: int) -> list[int]:
    """Returns a prompt for a checkpoint without a tokenizer. It avoids the lowest ids, which are often padding."""
    return random.Random(length).choices(range(min(8, vocab_size - 1), vocab_size), k=length)


def spectrogram(mel_bins: int, frames: int) -> np.ndarray:
    """Returns gliding tones over noise, in the range of Whisper's log-mel features."""
    tones = np.sin(np.arange(mel_bins)[:, None] / 3 + np.arange(frames) / 40)
    noise = np.random.default_rng(0).standard_normal((mel_bins, frames))
    features: np.ndarray = 0.6 * tones + 0.2 * noise
    return features.astype(np.float32)


def image_chat(**image: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", **image}, {"type": "text", "text": "What is this?"}]}]


def picture() -> Image.Image:
    """Returns an image with a different gradient in each color channel."""
    gradient = Image.linear_gradient("L")
    return Image.merge("RGB", [gradient, gradient.rotate(90), Image.radial_gradient("L")]).resize((96, 64))


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
