"""Makes the input of Whisper's encoder: the spectrogram of a file, and the two convolutions of a window of that."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn import functional

from headrace.api.media_options import MediaOptions
from headrace.base.budget import Budget
from headrace.base.errors import RequestError, UnavailableError
from headrace.base.tenants import Tenant
from headrace.media.stream import TowerStream
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.loader import WeightLoader
from headrace.protocol.media import PromptEmbeddings
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest

if TYPE_CHECKING:
    from headrace.media.files.pool import FileDecoders

_KERNEL_SIZE = 3
_KEPT_SILENT_FRAMES = 8
_PIECE_FRAMES = 6000
_DYNAMIC_RANGE = 2.0
"""No value of a spectrogram lies further than this below its largest."""
_MAX_LONGEST_RECORDINGS = 8
"""The recordings that are open at one time may together be as long as so many of the longest that is accepted."""


@dataclass(frozen=True)
class Spectrogram:
    frames: np.ndarray
    """The shape is [frames, mel bins]. Audio that is shorter than a window is filled up with silence."""
    num_frames: int
    """The number of frames without that silence."""
    frame_seconds: float
    seconds: float


def _without_silence(features: np.ndarray) -> tuple[np.ndarray, int]:
    """Shortens the equal frames that end a window, and says how many of the convolutions' outputs that leaves out.

    Each of those would equal the last output but one, since only the last one reaches past the window.
    """
    (sounding,) = (features != features[-1]).any(axis=1).nonzero()
    num_silent = len(features) - 1 - sounding.max(initial=-1)
    num_left_out = max(int(num_silent) - _KEPT_SILENT_FRAMES, 0) // 2
    return features[: len(features) - 2 * num_left_out], num_left_out


class WhisperTower:
    """Any thread may call it."""

    def __init__(self, encoder: DecoderSpec, loader: WeightLoader, folder: Path | None, limits: MediaOptions) -> None:
        self._stream = TowerStream(loader.kernels.device, loader.kernels.activation_dtype)
        self._folder = folder
        self._limits = limits
        self._mel_bins = encoder.mel_bins
        self._window_frames = 2 * encoder.max_positions
        self._long_recordings = Budget()
        self._first_id = encoder.vocab_size

        def read(name: str, *shape: int) -> torch.Tensor:
            stored = loader.read(encoder, f"encoder.{name}", encoder.hidden_size, *shape)
            return stored.to(self._stream.device, self._stream.dtype, copy=True)

        self._conv1_weight = read("conv1.weight", encoder.mel_bins, _KERNEL_SIZE)
        self._conv1_bias = read("conv1.bias")
        self._conv2_weight = read("conv2.weight", encoder.hidden_size, _KERNEL_SIZE)
        self._conv2_bias = read("conv2.bias")

    def __call__(self, request: EngineRequest, model: ModelInfo) -> EngineRequest:
        """Replaces the encoder input's spectrogram by ids past the vocabulary, which index prompt embeddings."""
        assert request.encoder_input is not None
        features, num_left_out = _without_silence(np.asarray(request.encoder_input.features))
        with self._stream.computing():
            x = torch.tensor(features).T.to(self._stream.device, self._stream.dtype)
            x = functional.gelu(functional.conv1d(x, self._conv1_weight, self._conv1_bias, stride=1, padding=1))
            x = functional.gelu(functional.conv1d(x, self._conv2_weight, self._conv2_bias, stride=2, padding=1))
            rows = x.T.float().cpu().numpy()
        repeats = np.ones(len(rows), np.int64)
        repeats[-2] += num_left_out
        embeddings = PromptEmbeddings(np.ascontiguousarray(rows.repeat(repeats, axis=0)), self._first_id)
        token_ids = list(range(self._first_id, self._first_id + len(embeddings.rows)))
        return replace(
            request,
            prompt_embeddings=embeddings,
            encoder_input=replace(request.encoder_input, token_ids=token_ids, features=None),
        )

    def read(self, content: bytes, tenant: Tenant) -> Spectrogram:
        extractor = self._extractor
        samples = self._decoders.audio("audio", content, extractor.sampling_rate)
        seconds = len(samples) / extractor.sampling_rate
        num_frames = max(len(samples) // extractor.hop_length, 1)
        padding = max(self._window_frames * extractor.hop_length - len(samples), 0)
        frames = self._log_mel(np.pad(samples, (0, padding)))
        # A small file can hold hours of silence, so the limit on a request's bytes does not bound this memory.
        limit = max(tenant.share_of(_MAX_LONGEST_RECORDINGS), 1) * (self._limits.max_media_seconds + 1)
        if not padding and not self._long_recordings.take(frames, int(seconds), limit, tenant.name):
            raise UnavailableError(f"the open recordings would last over {limit} s together; try again later")
        return Spectrogram(frames, num_frames, extractor.hop_length / extractor.sampling_rate, seconds)

    def _log_mel(self, samples: np.ndarray) -> np.ndarray:
        """Gives what the extractor would for the whole, from pieces that overlap. The whole could take gigabytes."""
        extractor = self._extractor
        hop = extractor.hop_length
        margin = -(-extractor.n_fft // hop)
        frames = np.empty((len(samples) // hop, self._mel_bins), np.float32)
        for start in range(0, len(frames), _PIECE_FRAMES):
            first = max(start - margin, 0)
            piece = samples[first * hop : (start + _PIECE_FRAMES + margin) * hop]
            features = extractor(piece, sampling_rate=extractor.sampling_rate, truncation=False, padding="longest")
            frames[start : start + _PIECE_FRAMES] = features["input_features"][0].T[start - first :][:_PIECE_FRAMES]
        return np.maximum(frames, frames.max() - _DYNAMIC_RANGE, out=frames)

    @functools.cached_property
    def _decoders(self) -> "FileDecoders":
        from headrace.media.files.pool import FileDecoders

        return FileDecoders(self._limits)

    @functools.cached_property
    def _extractor(self) -> Any:
        from transformers import WhisperFeatureExtractor  # This is slow, and a client may send only spectrograms.

        names = ("preprocessor_config.json", "processor_config.json")
        if self._folder is None or not any((self._folder / name).exists() for name in names):
            return WhisperFeatureExtractor(feature_size=self._mel_bins)
        extractor = WhisperFeatureExtractor.from_pretrained(self._folder)
        if extractor.feature_size != self._mel_bins:
            raise RequestError(
                f"audio cannot be read, since the checkpoint's processor gives {extractor.feature_size} mel bins, "
                f"and its model takes {self._mel_bins}"
            )
        return extractor
