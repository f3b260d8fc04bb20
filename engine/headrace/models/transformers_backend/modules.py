"""Builds transformers' own modules from weights that Headrace has opened."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING
from transformers.utils import logging

from headrace.base.errors import StartupError, first_line
from headrace.models.checkpoint.weights import check_dtype
from headrace.models.layers.loader import WeightLoader
from headrace.models.transformers_backend.packing import pack_module
from headrace.models.transformers_backend.stored_codes import has_codes
from headrace_kernels import ops


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    shows_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()


def multimodal_class(config: Any) -> Any:
    """Returns the class that has this config's towers and its decoder, or None if transformers has none."""
    mappings = (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING)
    return next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)


def build_module(
    model_class: Any, config: Any, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype, unused: tuple[str, ...] = ()
) -> Any:
    """Only a weight with one of `unused` in its name may be missing. transformers would make up the others."""
    for name, tensor in tensors.items():
        if name.endswith("weight") or tensor.is_floating_point():
            check_dtype(name, tensor)
    try:
        with _quietly():
            module, report = model_class.from_pretrained(
                None, config=config, state_dict=dict(tensors), dtype=dtype, output_loading_info=True
            )
    except Exception as error:  # transformers reports a bad checkpoint with errors of many types.
        raise StartupError(f"transformers cannot load the checkpoint: {first_line(error)}") from None
    missing = [name for name in report["missing_keys"] if not any(part in name for part in unused)]
    if missing:
        raise StartupError(f"the checkpoint has no tensor {min(missing)}, which its config.json calls for")
    return module.eval().requires_grad_(False)


def place_language_model(module: Any, loader: WeightLoader) -> list[ops.Weight]:
    """Puts the module on the loader's device, and returns the matrices that the kernels have packed.

    On a GPU, torch's own products are the same as the kernels' unless the weights are quantized.
    """
    kernels = loader.kernels
    is_quantized = loader.packer.is_quantizing or any(map(has_codes, module.modules()))
    packed = pack_module(module, loader) if kernels.has_own_threads or is_quantized else []
    move_module(module, kernels.device, kernels.activation_dtype)
    return packed


def move_module(module: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Buffers keep their precision, since RoPE's frequencies are among them."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(device, dtype)
    module.to(device)
