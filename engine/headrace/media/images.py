"""transformers' processor and vision tower, with a cache of what they give."""

import copy
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoProcessor
from transformers.image_utils import load_image

from headrace.api.layer_configs import (
    LoadConfig,
)
from headrace.base.errors import RequestError, StartupError, first_line
from headrace.media.pictures import open_picture
from headrace.media.splicing import check_length, spliced
from headrace.media.tower import TowerStream
from headrace.models.checkpoint.weights import Checkpoint
from headrace.models.loading import Model
from headrace.models.transformers_backend.modules import build_module, move_module
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest
from headrace_kernels.interface import Kernels

_OF_THE_TEXT = ("text_model.", "language_model.", "lm_head.")


def is_of_the_tower(name: str) -> bool:
    return not any(part in name for part in _OF_THE_TEXT)


@dataclass
class _Seen:
    token_ids: list[int]
    inputs: dict[str, torch.Tensor]
    rows: np.ndarray | None = None


class ImageTower:
    """One thread at a time. Each image passes alone, so its embeddings depend on nothing else."""

    def __init__(self, model: Model, config: LoadConfig, kernels: Kernels) -> None:
        self._aside, self._most_pixels, self._capacity = (
            TowerStream(kernels),
            config.max_image_pixels,
            config.encoder_cache_bytes,
        )
        self._cache: dict[tuple[str | None, bytes], _Seen] = {}
        try:
            self._processor = AutoProcessor.from_pretrained(
                config.tokenizer or str(model.folder), trust_remote_code=False
            )
            self._placeholder = str(self._processor.image_token)
        except Exception as error:  # of many types
            raise StartupError(
                f"cannot load the image processor; max_images 0 does without: {first_line(error)}"
            ) from None
        described: Any = AutoConfig.for_model(**copy.deepcopy(dict(model.described)))
        self.token_id: int = described.image_token_id
        # Only the tower and its projector are wanted of the module.
        described.text_config.num_hidden_layers, described.text_config.vocab_size = 0, 1
        described.text_config.pad_token_id = None
        assert isinstance(model.weights, Checkpoint)
        tensors = {name: model.weights.stored(name).clone() for name in filter(is_of_the_tower, model.weights)}
        kind = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(described)]
        self._module = build_module(kind, described, tensors, self._aside.dtype, _OF_THE_TEXT).model
        move_module(self._module, self._aside.device, self._aside.dtype)

    def __call__(self, request: EngineRequest, model: ModelInfo) -> EngineRequest:
        keys = [(request.cache_salt, hashlib.sha256(content).digest()) for content in request.images]
        seen = dict(self._look(request, keys))
        check_length(request, [seen[key].token_ids for key in keys], model)
        for key, one in seen.items():
            if one.rows is None:
                one.rows, one.inputs = self._encode(one.inputs), {}
            self._cache.pop(key, None)
            self._cache[key] = one
        while sum(one.rows.nbytes for one in self._cache.values() if one.rows is not None) > self._capacity:
            del self._cache[next(iter(self._cache))]
        rows = np.concatenate([own for key in keys if (own := seen[key].rows) is not None])
        return spliced(request, [seen[key].token_ids for key in keys], rows, model)

    def _look(
        self, request: EngineRequest, keys: list[tuple[str | None, bytes]]
    ) -> Iterator[tuple[tuple[str | None, bytes], _Seen]]:
        for key in dict.fromkeys(keys):
            if key in self._cache:
                yield key, self._cache[key]
                continue
            index = keys.index(key)
            inputs = self._process(f"images[{index}]", request.images[index])
            pixels = {name: value for name, value in inputs.items() if name.startswith(("pixel_", "image_"))}
            yield key, _Seen(inputs["input_ids"][0].tolist(), pixels)

    def _process(self, name: str, content: bytes) -> Any:
        picture = open_picture(name, content, self._most_pixels)
        if not self._processor.image_processor.do_convert_rgb:
            picture = load_image(picture)  # Such a processor relies on this function to hand it RGB.
        try:
            return self._processor(
                text=self._placeholder, images=[[picture]], add_special_tokens=False, return_tensors="pt"
            )
        except (ValueError, TypeError, OSError) as error:
            raise RequestError(f"{name} was refused by the checkpoint's processor: {first_line(error)}") from None

    def _encode(self, inputs: dict[str, torch.Tensor]) -> np.ndarray:
        with self._aside.computing():
            placed = {name: value.to(self._aside.device) for name, value in inputs.items()}
            placed["pixel_values"] = placed["pixel_values"].to(self._aside.dtype)
            features = self._module.get_image_features(**placed).pooler_output
            return torch.cat([one.flatten(0, -2) for one in features]).float().cpu().numpy()
