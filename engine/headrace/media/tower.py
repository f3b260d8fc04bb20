"""Runs a checkpoint's own towers, and reads off what its model would hand to the decoder.

The model is built without its decoder. A stand-in takes that place and catches the call, so that nothing here has to
know how a model encodes and merges its media.
"""

import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from headrace.base.errors import RequestError, StartupError, first_line
from headrace.media.items import EncodedMedia, TowerSetup
from headrace.media.processor import ProcessedMedia
from headrace.media.stream import TowerStream
from headrace.models.families.configs import build_config
from headrace.models.transformers_backend.modules import build_module, move_module, multimodal_class

_NUM_AXES = 3
_ALWAYS_APPLIED = {"inputs_embeds", "attention_mask", "position_ids", "cache_position"}
_TOKEN_ID_ARGUMENTS = {"per_layer_inputs", "ple_input_ids"}
_DEEPSTACK_ARGUMENTS = {"deepstack_visual_embeds", "visual_pos_masks"}


class _DecoderCall(Exception):
    """Ends the model's forward pass. Its argument has what the decoder was given, by name."""


class _TextEmbedding(torch.nn.Module):
    """Gives every token the same row, which starts with NaN. So any change that the model makes to a row shows."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width
        self.dtype = torch.float32

    def row(self, device: torch.device) -> torch.Tensor:
        row = torch.arange(self._width, device=device).remainder(7).to(self.dtype)
        return row.masked_fill(torch.arange(self._width, device=device) == 0, torch.nan)

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self.row(token_ids.device).repeat(*token_ids.shape, 1)


class _DecoderStandIn(torch.nn.Module):
    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.config = decoder.config
        self.embed_tokens = _TextEmbedding(decoder.get_input_embeddings().weight.shape[1])
        self._signature = inspect.signature(decoder.forward)

    def get_input_embeddings(self) -> _TextEmbedding:
        return self.embed_tokens

    def get_per_layer_inputs(self, token_ids: torch.Tensor, *_: Any) -> torch.Tensor:
        return token_ids

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        named = dict(zip(self._signature.parameters, args, strict=False)) | kwargs
        raise _DecoderCall({name: value for name, value in named.items() if name in self._signature.parameters})


def _without_decoder(model_class: Any) -> Any:
    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        model_class.__init__(self, *args, **kwargs)
        decoder = self.get_decoder()
        path = next(name for name, module in self.named_modules() if module is decoder)
        if not path or path == self.base_model_prefix:
            raise StartupError("its decoder is no module of its own")
        self.set_submodule(path, _DecoderStandIn(decoder))
        self.lm_head = None
        self.all_tied_weights_keys = {}

    # transformers finds the renamings of a checkpoint's weights by the name of the class.
    namespace = {"__init__": build, "__module__": model_class.__module__, "tie_weights": lambda *_, **__: None}
    return type(model_class.__name__, (model_class,), namespace)


class Tower:
    """Only one thread may use it at a time."""

    def __init__(self, setup: TowerSetup, tensors: Mapping[str, torch.Tensor]) -> None:
        self._setup = setup
        self.stream = TowerStream(torch.device(setup.device), getattr(torch, setup.gpu_dtype))
        config = build_config(json.loads(setup.model_config))
        self._module = build_module(_without_decoder(multimodal_class(config)), config, tensors, self.stream.dtype)
        move_module(self._module, self.stream.device, self.stream.dtype)
        self._embedding = next(part for part in self._module.modules() if isinstance(part, _TextEmbedding))
        self._embedding.dtype = self.stream.dtype
        self._applied = set(_ALWAYS_APPLIED)
        if setup.takes_token_ids:
            self._applied |= _TOKEN_ID_ARGUMENTS
        if setup.num_deepstack_layers:
            self._applied |= _DEEPSTACK_ARGUMENTS

    def encode(self, batch: Sequence[ProcessedMedia]) -> list[EncodedMedia]:
        """The files' inputs must be tensors of the same shapes, unless there is only one file."""
        with self.stream.computing():
            arguments = self._decoder_arguments(batch)
            embeddings = arguments["inputs_embeds"]
            is_embedded = ~embeddings.isnan().any(-1)
            if problem := self._problem_with(arguments, is_embedded):
                raise RequestError(f"{batch[0].file.name} cannot be served, since this model {problem}")
            rows = torch.cat([embeddings[is_embedded], *(arguments.get("deepstack_visual_embeds") or ())], dim=1)
            positions = self._positions(arguments.get("position_ids"), is_embedded)
            embedded = [own.nonzero()[0] for own in is_embedded.cpu().numpy()]
            return [
                EncodedMedia(
                    item.token_ids,
                    embedded[index],
                    own_rows.float().cpu().numpy().copy(),
                    None if positions is None else positions[:, index].T.cpu().numpy().copy(),
                    own_rows if self._setup.keeps_device_rows else None,
                )
                for index, (item, own_rows) in enumerate(zip(batch, rows.split(list(map(len, embedded))), strict=True))
            ]

    def _decoder_arguments(self, batch: Sequence[ProcessedMedia]) -> dict[str, Any]:
        inputs = dict(batch[0].inputs)
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor):
                joined = torch.cat([item.inputs[name] for item in batch]) if len(batch) > 1 else value
                is_signal = joined.is_floating_point() and joined.ndim > 1
                inputs[name] = joined.to(self.stream.device, self.stream.dtype if is_signal else joined.dtype)
        name = batch[0].file.name
        try:
            self._module(**inputs, use_cache=False)
        except _DecoderCall as call:
            arguments: dict[str, Any] = call.args[0]
            if arguments.get("inputs_embeds") is not None:
                return arguments
        except (ValueError, AttributeError, IndexError, TypeError) as error:
            raise RequestError(f"{name} was refused by the checkpoint's tower: {first_line(error)}") from None
        raise RequestError(f"{name} cannot be served, since this model hands its decoder no embeddings")

    def _problem_with(self, arguments: Mapping[str, Any], is_embedded: torch.Tensor) -> str | None:
        """Names what the model asks of its decoder that the engine would not do."""
        for name, value in arguments.items():
            if name not in self._applied and isinstance(value, torch.Tensor | list | tuple | Mapping):
                return f"also hands its decoder {name}"
        text_rows = arguments["inputs_embeds"][~is_embedded][:, 1:]
        if not is_embedded.any(-1).all() or is_embedded[:, -1].any():
            return "does not put its tower's output in the place of tokens, or that output is NaN"
        if not (text_rows == self._embedding.row(text_rows.device)[1:]).all():
            return "changes the embeddings of text, or its tower's output is NaN"
        masks = arguments.get("attention_mask")
        for mask in masks.values() if isinstance(masks, Mapping) else [masks]:
            if isinstance(mask, torch.Tensor) and mask.ndim == 4 and not self._setup.sees_whole_images:
                is_visible = mask if mask.dtype == torch.bool else mask == 0
                if is_visible.triu(1).any():
                    return "lets tokens see later ones"
        given = arguments.get("position_ids")
        if given is None or (given == torch.arange(given.shape[-1], device=given.device)).all():
            return None
        is_mrope = self._setup.has_mrope and given.ndim == 3 and len(given) == _NUM_AXES
        return None if is_mrope else "numbers the positions of media in a way of its own"

    def _positions(self, given: torch.Tensor | None, is_embedded: torch.Tensor) -> torch.Tensor | None:
        """Returns them with the shape [axes, batch, tokens]."""
        if not self._setup.has_mrope:
            return None
        if given is None or given.ndim != 3 or len(given) != _NUM_AXES:
            given = torch.arange(is_embedded.shape[1])
        return given.expand(_NUM_AXES, *is_embedded.shape)
