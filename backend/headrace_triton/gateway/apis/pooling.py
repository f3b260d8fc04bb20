"""OpenAI's `/v1/embeddings`, and vLLM's `/v1/rerank` and `/v1/score`."""

import base64
import contextlib
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace_triton.gateway.apis.completions import read_prompts
from headrace_triton.gateway.apis.options import OPENAI_HINTS, SCHEDULING_OPTIONS, as_ids
from headrace_triton.gateway.bodies import Body, Strict, unsupported
from headrace_triton.gateway.calls import Call, offload
from headrace_triton.gateway.catalog import ServedModel
from headrace_triton.gateway.errors import ApiError
from headrace_triton.gateway.generation import MAX_PROMPTS, interleave
from headrace_triton.gateway.triton import Input

Texts = Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_PROMPTS)]
_VECTOR_OUTPUTS = ("embeddings", "scores", "embedding", "class_scores")


class PoolingFields(Body, kw_only=True):
    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None

    engine_options: ClassVar[tuple[str, ...]] = (*SCHEDULING_OPTIONS, "normalize", "truncate", "add_special_tokens")
    without_effect: ClassVar[tuple[str, ...]] = OPENAI_HINTS

    def options(self, call: Call, model: ServedModel) -> dict[str, Any]:
        options = dict(call.options)
        if self.use_activation is not None:
            options["normalize"] = self.use_activation
        length = self.truncate_prompt_tokens
        if length is not None:
            if length != -1 and length < model.description.max_model_len:
                raise unsupported("truncate_prompt_tokens", length)
            options["truncate"] = True
        return options


class EmbeddingBody(PoolingFields, kw_only=True):
    input: str | list[Any] | None = None
    messages: list[dict[str, Any]] | None = None
    encoding_format: Literal["float", "base64"] = "float"

    engine_options: ClassVar[tuple[str, ...]] = (
        *PoolingFields.engine_options,
        "dimensions",
        "prompt_name",
        "chat_template_kwargs",
        "mm_processor_kwargs",
    )
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {"embed_dtype": ("float32",), "endianness": ("native", "little")}


class _Document(Strict):
    text: str


class RerankBody(PoolingFields, kw_only=True):
    query: str
    documents: Annotated[list[str | _Document], msgspec.Meta(min_length=1, max_length=MAX_PROMPTS)]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    return_documents: bool = True


class ScoreBody(PoolingFields, kw_only=True):
    """`queries` and `documents` are the newer names of `text_1` and `text_2`."""

    text_1: str | Texts | None = None
    text_2: str | Texts | None = None
    queries: str | Texts | None = None
    documents: str | Texts | None = None

    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {"encoding_format": ("float",)}


@dataclass(frozen=True)
class _Vectors:
    rows: NDArray[np.float32]
    num_tokens: int

    @property
    def usage(self) -> dict[str, int]:
        return {"prompt_tokens": self.num_tokens, "total_tokens": self.num_tokens}


async def embed(call: Call, body: EmbeddingBody) -> dict[str, Any]:
    """Embeds each of a list of texts."""
    model = await call.resolve(body.model)
    if model.description.gives_scores:
        raise ApiError(f"the model {model.name!r} gives scores; use /v1/rerank or /v1/score", param="model")
    options = body.options(call, model) | {"embed": True}
    vectors = await _run(call, model, _embedding_inputs(body), options, "input")
    data = await offload(vectors.rows.nbytes, _embedding_data, vectors.rows, body.encoding_format)
    return list_head(call, model) | {"data": data, "usage": vectors.usage}


def _embedding_inputs(body: EmbeddingBody) -> list[dict[str, Input]]:
    """Returns the inputs of each request to the model. All texts go in one."""
    if (body.input is None) == (body.messages is None):
        raise ApiError("a request needs exactly one of input and messages", param="input")
    if body.input is None:
        return [{"messages": msgspec.json.encode(body.messages)}]
    prompts = read_prompts(body.input, "input")
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    return [{"texts": texts}] if texts else [{"input_ids": as_ids(ids)} for ids in prompts if isinstance(ids, list)]


def _embedding_data(rows: NDArray[np.float32], encoding_format: str) -> list[dict[str, Any]]:
    data = []
    for index, row in enumerate(rows):
        embedding: str | msgspec.Raw
        if encoding_format == "base64":
            embedding = base64.b64encode(row.tobytes()).decode()
        else:
            embedding = msgspec.Raw(msgspec.json.encode(row.tolist()))
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    return data


async def rerank(call: Call, body: RerankBody) -> dict[str, Any]:
    """Sorts documents by their relevance to a query."""
    model = await call.resolve(body.model)
    documents = [document if isinstance(document, str) else document.text for document in body.documents]
    scores = await _score_pairs(call, model, [body.query], documents, body.options(call, model))
    results = []
    for index in np.argsort(-scores.rows, kind="stable")[: body.top_n or None].tolist():
        document = {"document": {"text": documents[index]}} if body.return_documents else {}
        results.append({"index": index, "relevance_score": float(scores.rows[index])} | document)
    return {"id": call.id, "model": model.name, "usage": scores.usage, "results": results}


async def score(call: Call, body: ScoreBody) -> dict[str, Any]:
    """Scores one query with each of many documents, or each of many queries with its own document."""
    queries = _either(body.text_1, body.queries, "text_1 and queries")
    documents = _either(body.text_2, body.documents, "text_2 and documents")
    if len(queries) not in (1, len(documents)):
        message = f"text_1 has {len(queries)} texts; it needs one, or one for each of the {len(documents)} of text_2"
        raise ApiError(message, param="text_1")
    model = await call.resolve(body.model)
    scores = await _score_pairs(call, model, queries, documents, body.options(call, model))
    data = [{"object": "score", "index": index, "score": value} for index, value in enumerate(scores.rows.tolist())]
    return list_head(call, model) | {"data": data, "usage": scores.usage}


def _either(first: str | list[str] | None, second: str | list[str] | None, names: str) -> list[str]:
    given = [value for value in (first, second) if value is not None]
    if len(given) != 1:
        raise ApiError(f"a request needs exactly one of {names}", param=names.partition(" ")[0])
    return [given[0]] if isinstance(given[0], str) else given[0]


async def _score_pairs(
    call: Call, model: ServedModel, queries: list[str], documents: list[str], options: dict[str, Any]
) -> _Vectors:
    """As in vLLM, a model that embeds gives the cosine of the two embeddings."""
    requests: list[dict[str, Input]]
    if not model.description.gives_scores:
        requests = [{"texts": queries}, {"texts": documents}]
        vectors = await _run(call, model, requests, options | {"normalize": True}, "a text")
        cosines = (vectors.rows[: len(queries)] * vectors.rows[len(queries) :]).sum(axis=1)
        return _Vectors(cosines, vectors.num_tokens)
    requests = [{"text_input": queries[0], "documents": documents}]
    if len(queries) > 1:
        requests = [{"text_input": query, "documents": [text]} for query, text in zip(queries, documents, strict=True)]
    vectors = await _run(call, model, requests, options, "a pair")
    if vectors.rows.shape[1] != 1:
        message = f"the model {model.name!r} gives {vectors.rows.shape[1]} scores for a pair, and a ranking needs one"
        raise ApiError(message, param="model")
    return _Vectors(vectors.rows[:, 0], vectors.num_tokens)


async def _run(
    call: Call, model: ServedModel, requests: Sequence[Mapping[str, Input]], options: Mapping[str, Any], name: str
) -> _Vectors:
    """Returns the rows of all requests in their order. Errors call a text `name`."""
    names = dict.fromkeys(("texts", "documents", "input_ids"), name)

    async def run(index: int) -> AsyncGenerator[_Vectors, None]:
        number = index if len(requests) > 1 else None
        response = await call.services.triton.ask(call.request(model, requests[index], options, names, (), number))
        output = next((output for output in _VECTOR_OUTPUTS if output in response), None)
        if output is None:
            raise ApiError(f"the model {model.name!r} labels each token; use /classify", param="model")
        num_tokens = int(response.array("num_input_tokens", np.int32).sum())
        yield _Vectors(np.atleast_2d(response.array(output, np.float32)), num_tokens)

    async with contextlib.aclosing(interleave(len(requests), run, model)) as arrivals:
        by_index = {index: vectors async for index, vectors in arrivals}
    parts = [by_index[index] for index in range(len(requests))]
    return _Vectors(np.concatenate([part.rows for part in parts]), sum(part.num_tokens for part in parts))


def list_head(call: Call, model: ServedModel) -> dict[str, Any]:
    return {"id": call.id, "object": "list", "created": int(time.time()), "model": model.name}
