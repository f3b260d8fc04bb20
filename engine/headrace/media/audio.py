"""Whisper's two convolutions, which turn a spectrogram into its encoder's embeddings."""

from dataclasses import replace

import torch
from torch.nn import functional

from headrace.media.tower import TowerStream
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.loader import WeightLoader
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest, PromptEmbeddings

_KERNEL_SIZE = 3


class AudioTower:
    def __init__(self, encoder: DecoderSpec, loader: WeightLoader) -> None:
        self._stream = TowerStream(loader.kernels)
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
        with self._stream.computing():
            x = torch.tensor(request.encoder_input.features).T.to(self._stream.device, self._stream.dtype)
            x = functional.gelu(functional.conv1d(x, self._conv1_weight, self._conv1_bias, stride=1, padding=1))
            x = functional.gelu(functional.conv1d(x, self._conv2_weight, self._conv2_bias, stride=2, padding=1))
            embeddings = PromptEmbeddings(x.T.float().cpu().contiguous().numpy(), self._first_id)
        token_ids = list(range(self._first_id, self._first_id + len(embeddings.rows)))
        return replace(
            request,
            prompt_embeddings=embeddings,
            encoder_input=replace(request.encoder_input, token_ids=token_ids, features=None),
        )
