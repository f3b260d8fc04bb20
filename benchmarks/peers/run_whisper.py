"""transformers' Whisper, which takes all clips as one batch. Answers each line of paths."""

import json
import sys

import av
import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

_RATE = 16000


def _samples(path: str) -> np.ndarray:
    resampler = av.AudioResampler("flt", "mono", _RATE)
    with av.open(path) as container:
        frames = [piece for frame in [*container.decode(audio=0), None] for piece in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def main(name: str) -> None:
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    processor = WhisperProcessor.from_pretrained(name)
    for line in sys.stdin:
        inputs = processor(list(map(_samples, json.loads(line))), sampling_rate=_RATE, return_tensors="pt")
        texts = processor.batch_decode(model.generate(**inputs, language="en"), skip_special_tokens=True)
        print(json.dumps([int(bool(text)) for text in texts]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
