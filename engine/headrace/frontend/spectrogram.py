"""Validates a request's log-mel spectrogram, and pads it as Whisper's processor does."""

import numpy as np

from headrace.base.errors import RequestError
from headrace.protocol.model_info import EncoderInfo

# Whisper's features are (log10(power) + 4) / 4, with the power at least 1e-10, and at most 80 dB below its peak.
_SILENCE = -1.5
_DYNAMIC_RANGE = 2.0


def padded_frames(features: np.ndarray, encoder: EncoderInfo) -> np.ndarray:
    """Returns [frames, mel bins], filled up with silence, since the model knows only windows of the full length."""
    num_frames = 2 * encoder.max_length
    # A square spectrogram is taken as the processor makes it, with the mel bins first.
    frames = features.T if len(features) == encoder.mel_bins else features
    if frames.shape[1] != encoder.mel_bins or len(frames) > num_frames:
        raise RequestError(
            f"encoder_input_features has the shape {list(features.shape)}; it must have {encoder.mel_bins} mel bins, "
            f"and at most {num_frames} frames"
        )
    silence = max(_SILENCE, float(frames.max()) - _DYNAMIC_RANGE)
    padded = np.full((num_frames, encoder.mel_bins), silence, np.float32)
    padded[: len(frames)] = frames
    return padded
