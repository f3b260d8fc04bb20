"""Runs transformers' image processor and vision tower, and caches their embeddings."""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any

import cachetools
import numpy as np
import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoProcessor
from transformers.image_utils import load_image

from headrace.api.layer_configs import LoadConfig
from headrace.base.errors import RequestError, StartupError, first_line
from headrace.media.pictures import decode_image
from headrace.media.splicing import check_length, splice_images
from headrace.media.tower import TowerStream
from headrace.models.checkpoint.weights import Checkpoint
from headrace.models.loading import Model
from headrace.models.transformers_backend.modules import build_module, move_module
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest
from headrace_kernels.interface import Kernels

_LANGUAGE_MODEL_NAMES = ("text_model.", "language_model.", "lm_head.")

_CacheKey = tuple[str | None, bytes]
"""A request's cache salt, and the digest of an image's file."""


def is_vision_weight(name: str) -> bool:
    """Whether a weight belongs to the vision tower or its projector."""
    return not any(part in name for part in _LANGUAGE_MODEL_NAMES)


@dataclass(frozen=True)
class _ProcessedImage:
    token_ids: list[int]
    """The tokens that replace the image's placeholder in a prompt."""
    pixel_inputs: dict[str, torch.Tensor]


@dataclass(frozen=True)
class _EncodedImage:
    token_ids: list[int]
    embeddings: np.ndarray


class ImageTower:
    """Only one thread may use it at a time. Each image is encoded alone, so its embeddings depend on nothing else."""

    def __init__(self, model: Model, config: LoadConfig, kernels: Kernels) -> None:
        self._stream = TowerStream(kernels)
        self._max_pixels = config.max_image_pixels
        self._cache = cachetools.LRUCache[_CacheKey, _EncodedImage](
            config.encoder_cache_bytes, getsizeof=lambda image: image.embeddings.nbytes
        )
        try:
            self._processor = AutoProcessor.from_pretrained(
                config.tokenizer or str(model.folder), trust_remote_code=False
            )
            self._placeholder = str(self._processor.image_token)
        except Exception as error:  # transformers reports a bad file with errors of many types.
            raise StartupError(
                f"cannot load the image processor; max_images 0 does without: {first_line(error)}"
            ) from None
        hf_config: Any = AutoConfig.for_model(**copy.deepcopy(dict(model.raw_config)))
        self.token_id: int = hf_config.image_token_id
        self._module = self._load_module(hf_config, model)

    def _load_module(self, hf_config: Any, model: Model) -> Any:
        # Only the tower and its projector are wanted, so the language model is shrunk to nothing.
        hf_config.text_config.num_hidden_layers = 0
        hf_config.text_config.vocab_size = 1
        hf_config.text_config.pad_token_id = None
        assert isinstance(model.weights, Checkpoint)
        tensors = {name: model.weights.stored(name).clone() for name in filter(is_vision_weight, model.weights)}
        model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(hf_config)]
        module = build_module(model_class, hf_config, tensors, self._stream.dtype, _LANGUAGE_MODEL_NAMES).model
        move_module(module, self._stream.device, self._stream.dtype)
        return module

    def __call__(self, request: EngineRequest, model: ModelInfo) -> EngineRequest:
        keys = [(request.cache_salt, hashlib.sha256(content).digest()) for content in request.images]
        images: dict[_CacheKey, _ProcessedImage | _EncodedImage] = {}
        for index, key in enumerate(keys):
            if key not in images:
                images[key] = self._cache.get(key) or self._process(f"images[{index}]", request.images[index])
        expansions = [images[key].token_ids for key in keys]
        # A prompt that is too long is refused before the tower spends any time on it.
        check_length(request, expansions, model)

        encoded: dict[_CacheKey, _EncodedImage] = {}
        for key in list(images):
            image = images.pop(key)  # This frees each image's pixels as soon as it is encoded.
            if isinstance(image, _ProcessedImage):
                image = _EncodedImage(image.token_ids, self._encode(image.pixel_inputs))
            encoded[key] = image
            if image.embeddings.nbytes <= self._cache.maxsize:
                self._cache[key] = image
        embeddings = np.concatenate([encoded[key].embeddings for key in keys])
        return splice_images(request, expansions, embeddings, model)

    def _process(self, name: str, content: bytes) -> _ProcessedImage:
        image = decode_image(name, content, self._max_pixels)
        if not self._processor.image_processor.do_convert_rgb:
            image = load_image(image)  # Such a processor relies on this function to hand it RGB.
        try:
            inputs = self._processor(
                text=self._placeholder, images=[[image]], add_special_tokens=False, return_tensors="pt"
            )
        except (ValueError, TypeError, OSError) as error:
            raise RequestError(f"{name} was refused by the checkpoint's processor: {first_line(error)}") from None
        pixel_inputs = {key: value for key, value in inputs.items() if key.startswith(("pixel_", "image_"))}
        return _ProcessedImage(inputs["input_ids"][0].tolist(), pixel_inputs)

    def _encode(self, inputs: dict[str, torch.Tensor]) -> np.ndarray:
        with self._stream.computing():
            on_device = {name: value.to(self._stream.device) for name, value in inputs.items()}
            on_device["pixel_values"] = on_device["pixel_values"].to(self._stream.dtype)
            features = self._module.get_image_features(**on_device).pooler_output
            return torch.cat([feature.flatten(0, -2) for feature in features]).float().cpu().numpy()
