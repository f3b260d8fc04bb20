"""Whisper's two convolutions, which turn a spectrogram into its encoder's embeddings."""

from dataclasses import replace

import torch
from torch.nn import functional

from headrace.media.tower import TowerStream
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.loader import WeightLoader
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest, PromptEmbeddings


class AudioTower:
    def __init__(self, encoder: DecoderSpec, load: WeightLoader) -> None:
        self._aside, self._first_id = TowerStream(load.kernels), encoder.vocab_size

        def read(name: str, *shape: int) -> torch.Tensor:
            stored = load.read(encoder, f"encoder.{name}", encoder.hidden_size, *shape)
            return stored.to(self._aside.device, self._aside.dtype, copy=True)

        sizes = {"conv1": encoder.mel_bins, "conv2": encoder.hidden_size}
        self._layers = [(read(f"{name}.weight", inputs, 3), read(f"{name}.bias")) for name, inputs in sizes.items()]

    def __call__(self, request: EngineRequest, model: ModelInfo) -> EngineRequest:
        assert request.encoder_input is not None
        with self._aside.computing():
            x = torch.tensor(request.encoder_input.features).T.to(self._aside.device, self._aside.dtype)
            for stride, (weight, bias) in enumerate(self._layers, 1):
                x = functional.gelu(functional.conv1d(x, weight, bias, stride, padding=1))
            table = PromptEmbeddings(x.T.float().cpu().contiguous().numpy(), self._first_id)
        token_ids = list(range(self._first_id, self._first_id + len(table.rows)))
        return replace(
            request,
            prompt_embeddings=table,
            encoder_input=replace(request.encoder_input, token_ids=token_ids, features=None),
        )
