"""The checkpoint under check, and how its own libraries open it."""

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from tokenizers import Tokenizer

from headrace.api.config import ExecutorConfig
from headrace.base.option_types import is_integer
from headrace.checking import samples
from headrace.models.checkpoint.files import find_small_files, is_gguf, read_json
from headrace.models.checkpoint.quantization_config import quantization_of
from headrace.models.families.spec import DecoderSpec
from headrace.models.gguf.weights import GgufWeights
from headrace.models.loading import open_model
from headrace.models.transformers_backend.modules import build_module
from headrace.protocol.model_info import PoolingInfo


@dataclass(frozen=True)
class Subject:
    folder: Path
    config: ExecutorConfig
    spec: DecoderSpec
    dtype: torch.dtype
    """The dtype in which the checkpoint stores its weights."""
    pooling: PoolingInfo | None
    serialized_tokenizer: str | None

    @classmethod
    def open(cls, model: str, config: ExecutorConfig) -> Self:
        opened = open_model(model, config.load_config)
        assert opened.folder is not None
        tokenizer = opened.tokenizer.serialized if opened.tokenizer else None
        return cls(opened.folder, config, opened.spec, opened.dtype, opened.pooling, tokenizer)

    @property
    def has_tokenizer(self) -> bool:
        return self.serialized_tokenizer is not None

    @property
    def has_modules(self) -> bool:
        """Whether sentence-transformers saved the checkpoint."""
        return (self.folder / "modules.json").exists()

    @property
    def quantization(self) -> Mapping[str, Any]:
        """The `quantization_config` of a checkpoint that is stored quantized. For any other, it is empty."""
        if is_gguf(self.folder):
            return {"quant_method": "gguf"}
        return quantization_of(read_json(self.folder / "config.json")) or {}

    @property
    def library_rounds_activations(self) -> bool:
        """Whether the checkpoint asks compressed-tensors to quantize activations, which Headrace never does."""
        groups = (self.quantization.get("config_groups") or {}).values()
        schemes = [group.get(key) for group in groups for key in ("input_activations", "output_activations")]
        return any([*schemes, self.quantization.get("kv_cache_scheme")])

    @property
    def context_length(self) -> int:
        length = self.config.max_model_len or self.spec.default_length or self.spec.max_positions
        if self.config.disable_sliding_window:
            return min([length, *filter(None, self.spec.sliding_windows)])
        return length

    @functools.cached_property
    def windows(self) -> set[int]:
        """The model's attention windows.

        transformers' config is searched too, since a window that Headrace has overlooked is a fault that a check must
        find.
        """
        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=self.config.trust_remote_code)
        return {*filter(None, self.spec.sliding_windows), *_window_settings(config.to_dict())}

    def long_prompt(self, length: int) -> list[int]:
        if self.serialized_tokenizer is None:
            return samples.random_ids(length, self.spec.vocab_size)
        token_ids: list[int] = Tokenizer.from_str(self.serialized_tokenizer).encode(samples.long_text(length)).ids
        return token_ids[:length]

    def load(self, auto_class: Any) -> Any:
        """Loads transformers' model in float32 on the CPU.

        It uses eager attention, since only that applies every feature, such as soft caps.
        """
        if is_gguf(self.folder):
            return self._load_gguf()
        options = {}
        if self.quantization.get("quant_method") == "fp8":
            # On a machine with a GPU, transformers would otherwise choose kernels that cannot run on the CPU.
            options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
        model, loading_info = auto_class.from_pretrained(
            self.folder,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=self.config.trust_remote_code,
            output_loading_info=True,
            **options,
        )
        # transformers passes over the scales of a layout that it does not know, and then gives wrong answers itself.
        unread = [name for name in loading_info["unexpected_keys"] if "weight_scale" in name]
        if unread:
            raise ValueError(f"it does not read the quantized tensor {min(unread)}")
        return model

    def _load_gguf(self) -> Any:
        """transformers gets the config that Headrace has made, and the weights as the gguf package dequantizes them."""
        config = transformers.AutoConfig.from_pretrained(self.folder, attn_implementation="eager")
        weights = GgufWeights(self.folder)
        tensors = {name: weights.stored(name) for name in weights}
        return build_module(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, tensors, torch.float32)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer as transformers reads it from the files. It is None for a checkpoint without one."""
        if not self.has_tokenizer:
            return None
        folder = find_small_files(self.config.tokenizer) if self.config.tokenizer else self.folder
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=self.config.trust_remote_code)

    @functools.cached_property
    def processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=self.config.trust_remote_code)

    @functools.cached_property
    def has_processor(self) -> bool:
        """Whether the model has towers, and transformers can load their processor with what is installed."""
        if self.spec.towers is None or not self.config.max_images:
            return False
        try:
            return hasattr(self.processor, "tokenizer")
        except (ImportError, OSError, ValueError):
            return False

    def chat_template(self, tools: Any = None) -> str | None:
        """Returns the template that transformers would use, or the one of the option `chat_template`."""
        if given := self.config.chat_template:
            path = os.path.expanduser(given)
            return Path(path).read_text("utf-8-sig") if os.path.isfile(path) else given
        if self.has_processor and isinstance(self.processor.chat_template, str):
            template = self.processor.chat_template
        elif self.has_tokenizer and self.tokenizer.chat_template:
            template = self.tokenizer.get_chat_template(tools=tools)
        else:
            return None
        # transformers would put a file's byte-order mark into every prompt, which no author intends.
        return str(template).removeprefix("\ufeff")


def _window_settings(settings: Mapping[str, Any]) -> Iterator[int]:
    for key, value in settings.items():
        if key == "text_config" and isinstance(value, dict):
            yield from _window_settings(value)
        elif key.endswith(("window", "window_size", "attention_chunk_size")) and is_integer(value) and value > 1:
            yield value
