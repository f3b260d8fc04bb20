"""vLLM's `/classify`, which also serves token classifiers, and `/embed_sparse` of Text Embeddings Inference."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
import numpy as np

from headrace_triton.gateway.apis.pooling import PoolingFields, Texts, list_head
from headrace_triton.gateway.calls import Call, offload
from headrace_triton.gateway.catalog import ServedModel
from headrace_triton.gateway.errors import ApiError
from headrace_triton.gateway.triton import Tensors


class ClassifyBody(PoolingFields, kw_only=True):
    input: str | Texts

    engine_options: ClassVar[tuple[str, ...]] = (
        *(name for name in PoolingFields.engine_options if name != "normalize"),
        "aggregation_strategy",
    )


class SparseBody(PoolingFields, kw_only=True):
    inputs: str | Texts

    engine_options: ClassVar[tuple[str, ...]] = (*PoolingFields.engine_options, "prompt_name")


async def _ask(
    call: Call, model: ServedModel, name: str, texts: str | list[str], options: Mapping[str, Any], *outputs: str
) -> Tensors:
    inputs = {"texts": [texts] if isinstance(texts, str) else texts}
    request = call.request(model, inputs, options, {"texts": name}, (*outputs, "num_input_tokens"))
    return await call.services.triton.ask(request)


async def classify(call: Call, body: ClassifyBody) -> dict[str, Any]:
    """Gives the labels of each of a list of texts, or the entities in it."""
    model = await call.resolve(body.model)
    if model.description.kind != "classification":
        raise ApiError(f"the model {model.name!r} is no classifier", param="model")
    wants_logits = body.use_activation is False
    options = body.options(call, model) | {"normalize": False if wants_logits else None}
    response = await _ask(call, model, "input", body.input, options, "labels", "entities", "scores")
    if "entities" not in response and "labels" not in response:
        raise ApiError(f"the model {model.name!r} has no labels; use /v1/rerank or /v1/score", param="model")
    num_tokens = int(response.array("num_input_tokens", np.int32).sum())
    data = await offload(call.body_size, _classified, response, wants_logits)
    return list_head(call, model) | {"data": data, "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens}}


def _classified(response: Tensors, wants_logits: bool) -> list[dict[str, Any]]:
    if "entities" in response:
        lists = map(msgspec.Raw, response.strings("entities"))
        return [{"index": index, "entities": entities} for index, entities in enumerate(lists)]
    data = []
    for index, labels in enumerate(map(msgspec.json.decode, response.strings("labels"))):
        values = response.array("scores", np.float32)[index].tolist() if wants_logits else list(labels.values())
        best = max(labels, key=labels.__getitem__)
        data.append({"index": index, "label": best, "probs": values, "num_classes": len(values), "labels": labels})
    return data


async def embed_sparse(call: Call, body: SparseBody) -> list[list[dict[str, float]]]:
    """Gives the token ids and the weights of each text's sparse embedding."""
    model = await call.resolve(body.model)
    response = await _ask(call, model, "inputs", body.inputs, body.options(call, model), "sparse_embeddings")
    if "sparse_embeddings" not in response:
        raise ApiError(f"the model {model.name!r} is no sparse encoder", param="model")
    return await offload(call.body_size, _sparse_values, response)


def _sparse_values(response: Tensors) -> list[list[dict[str, float]]]:
    embeddings = map(msgspec.json.decode, response.strings("sparse_embeddings"))
    return [[{"index": int(index), "value": value} for index, value in one.items()] for one in embeddings]
