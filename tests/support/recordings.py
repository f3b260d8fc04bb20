"""Audio and video files, as encoders write them."""

import functools
import io
import subprocess
import wave

import av
import numpy as np

RATE = 16000
SENTENCE = "Good morning, and welcome to the show."
_STORY = (
    "The river runs down from the hills, and the old mill stands where the valley opens.",
    "Every morning the miller opens the gate, and the water begins to turn the great wheel.",
    "Farmers bring their grain in the autumn, and they carry the flour home before the winter.",
    "The children like to watch the stones, but nobody may stand too close to them.",
    "When the snow melts, the water rises quickly, and the bridge is closed for a week.",
    "In the summer the pond is quiet, and people come from the town to swim.",
)


@functools.cache
def speech(text=SENTENCE, voice="en-us"):
    """Returns eSpeak NG's samples at 16 kHz."""
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    with av.open(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)) as container:
        resampler = av.AudioResampler("s16", "mono", RATE)
        frames = [piece for frame in [*container.decode(audio=0), None] for piece in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]).astype(np.float32) / 2**15


def story(seconds):
    sentences = [speech(f"Part {number + 1}. {_STORY[number % len(_STORY)]}") for number in range(seconds // 5)]
    samples = np.concatenate(sentences)[: seconds * RATE]
    assert len(samples) == seconds * RATE
    return samples


def as_16_bits(samples):
    """Returns the samples as a WAV file holds them."""
    return (np.round(np.asarray(samples) * 2**15).clip(-(2**15), 2**15 - 1) / 2**15).astype(np.float32)


def wav_file(samples, rate=RATE):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((as_16_bits(samples) * 2**15).astype("<i2").tobytes())
    return file.getvalue()


def audio_file(samples, container_format, codec, rate=RATE, layout="mono", **options):
    file = io.BytesIO()
    with av.open(file, "w", container_format, options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        channels = np.tile(np.asarray(samples, np.float32), (1 if layout == "mono" else 2, 1))
        frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
        frame.sample_rate = RATE
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def moving_frames(count, width=64, height=48):
    """Returns a smooth pattern that shifts from frame to frame, which lossy codecs keep well."""
    times, rows, columns, channels = np.ogrid[:count, :height, :width, :3]
    return (127 + 120 * np.sin(times / 3 + rows / 17 + columns / (9 + 4 * channels))).astype(np.uint8)


def video_file(frames, container_format="matroska", codec="ffv1", fps=4, rotation=0, **options):
    """By default, the file has exactly these frames."""
    file = io.BytesIO()
    with av.open(file, "w", container_format, options=options) as container:
        stream = container.add_stream(codec, fps, height=frames.shape[1], width=frames.shape[2])
        stream.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()
