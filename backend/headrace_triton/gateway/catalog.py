"""Finds Triton's native Headrace models, and the names by which clients ask for them."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus

import msgspec
from cachetools import TTLCache

from headrace.base.messages import show
from headrace_triton.description import Description
from headrace_triton.gateway.errors import ApiError
from headrace_triton.gateway.triton import ModelRequest, TritonClient

_MAX_CACHED_KEYS = 4096
_CACHE_SECONDS = 10
_STARTED_AT = int(time.time())


@dataclass(frozen=True)
class ServedModel:
    """What one value of a request's `model` stands for."""

    name: str
    triton_model: str
    description: Description
    adapter: str | None = None

    def card(self) -> dict[str, object]:
        """Returns its entry in `/v1/models`, with the fields that vLLM adds."""
        return {
            "id": self.name,
            "object": "model",
            "created": _STARTED_AT,
            "owned_by": "headrace",
            "root": self.adapter or self.description.checkpoint,
            "parent": self.description.names[0] if self.adapter else None,
            "max_model_len": self.description.max_model_len,
        }


class Catalog:
    """The models describe themselves only to a caller with a valid key, so each key has its own cached answer."""

    def __init__(self, triton: TritonClient, triton_models: Sequence[str]) -> None:
        self._triton = triton
        self._triton_models = triton_models
        self._searches: TTLCache[str | None, asyncio.Task[list[ServedModel]]]
        self._searches = TTLCache(_MAX_CACHED_KEYS, _CACHE_SECONDS)

    async def models(self, authorization: str | None, refresh: bool = False) -> list[ServedModel]:
        """Requests that arrive together share one search."""
        search = self._searches.get(authorization)
        if search is None or (search.done() and (refresh or search.exception() or not search.result())):
            search = asyncio.create_task(self._search(authorization))
            # Its callers may all leave, and asyncio would then log the error that nobody has read.
            search.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._searches[authorization] = search
        return await asyncio.shield(search)

    async def resolve(self, authorization: str | None, name: str | None) -> ServedModel:
        """Without a name, it returns the only model. The name of a Triton model works too."""
        for refresh in (False, True):
            models = await self.models(authorization, refresh)
            if model := _find(models, name):
                return model
        if not models:
            message = "Triton has loaded no decoupled model of Headrace's native dialect"
            raise ApiError(message, HTTPStatus.SERVICE_UNAVAILABLE)
        known = ", ".join(model.name for model in models[:20])
        if not name:
            raise ApiError(f"model is required, since this server has several: {known}", param="model")
        message = f"the model {show(name)} does not exist; this server has {known}"
        raise ApiError(message, HTTPStatus.NOT_FOUND, param="model", code="model_not_found")

    async def _search(self, authorization: str | None) -> list[ServedModel]:
        names = self._triton_models or await self._triton.loaded_models()
        descriptions = await asyncio.gather(*(self._describe(name, authorization) for name in names))
        found = {name: description for name, description in zip(names, descriptions, strict=True) if description}
        models: dict[str, ServedModel] = {}
        for triton_model, description in found.items():
            # If another model has taken all its names, it goes by its name in Triton.
            for name in [name for name in description.names if name not in models] or [triton_model]:
                models.setdefault(name, ServedModel(name, triton_model, description))
        for triton_model, description in found.items():
            for adapter in description.adapters:
                name = f"{triton_model}:{adapter}" if adapter in models else adapter
                models.setdefault(name, ServedModel(name, triton_model, description, adapter))
        return list(models.values())

    async def _describe(self, model: str, authorization: str | None) -> Description | None:
        config = await self._triton.config(model)
        if config is None or not config.model_transaction_policy.decoupled:
            return None
        if "description" not in {output.name for output in config.output}:
            return None
        if not {"task", "messages"} <= {tensor.name for tensor in config.input}:
            return None
        response = await self._triton.ask(ModelRequest(model, "", authorization, {"task": "describe"}))
        return msgspec.json.decode(response.strings("description")[0], type=Description)


def _find(models: list[ServedModel], name: str | None) -> ServedModel | None:
    if not name:
        return models[0] if len({model.triton_model for model in models}) == 1 else None
    named = next((model for model in models if model.name == name), None)
    return named or next((model for model in models if model.triton_model == name), None)
