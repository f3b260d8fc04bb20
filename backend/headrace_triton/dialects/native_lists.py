"""The native dialect's lists: many `texts` to embed, or many `documents` to score against one query."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from headrace.api.request import SamplingConfig
from headrace.api.result import Result
from headrace.base.errors import RequestError
from headrace.integration import embedding_request, reranking_request
from headrace_triton.dialects.dialect import Incoming, Outputs, ParsedRow, RowTimes
from headrace_triton.dialects.native_outputs import named_outputs

LIST_INPUTS = ("texts", "documents")


def parse_element(incoming: Incoming, options: Mapping[str, Any]) -> ParsedRow:
    """Each element of the list has become a row, in which the list's input holds only that element."""
    inputs = incoming.inputs
    name = "texts" if "texts" in inputs else "documents"
    others = inputs.keys() & {"text_input", "input_ids", "messages", *LIST_INPUTS} - {name}
    if name == "documents":
        if "text_input" not in inputs:
            raise RequestError("documents needs the query as text_input")
        others.remove("text_input")
    if others:
        raise RequestError(f"{name} cannot be combined with {min(others)}")
    if options.get("stream"):
        raise RequestError(f"{name} cannot be combined with stream, since all results come in one response")
    config = SamplingConfig(**{key: value for key, value in options.items() if key != "stream"})
    model = incoming.input_processor.model
    (element,) = inputs[name]
    if name == "texts":
        request = embedding_request(element, config, model)
    else:
        request = reranking_request(inputs["text_input"], element, config, model)
    render = _render if name == "texts" else _render_document
    return ParsedRow(request, render, {"prompt": name, "text_pair": name}, cancel_is_error=True)


def _render_document(result: Result, times: RowTimes) -> list[Outputs]:
    """A reranker has one score, whose label would say nothing."""
    is_reranker = result.labels is not None and len(result.labels) == 1
    return _render(dataclasses.replace(result, labels=None) if is_reranker else result, times)


def _render(result: Result, times: RowTimes) -> list[Outputs]:
    """The rows' outputs are joined along their first axis."""
    outputs: Outputs = {"num_input_tokens": [result.num_input_tokens]} | named_outputs(result)
    if result.embedding is not None:
        outputs["embeddings"] = result.embedding[None]
    if result.class_scores is not None:
        outputs["scores"] = result.class_scores[None]
    return [outputs]
