"""Turns a list of texts to embed, or of documents to rerank, into one request for each."""

import dataclasses

from headrace.api.request import Prompt, Request, SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.tenants import Tenant
from headrace.protocol.model_info import ModelInfo

_MAX_WINDOW = 512


def embedding_request(text: Prompt, config: SamplingConfig, model: ModelInfo) -> Request:
    """A decoder embeds such a text without being told to. A classifier gives its scores."""
    if model.is_generative and not config.embed:
        config = dataclasses.replace(config, embed=True)
    return Request(text, config)


def reranking_request(query: str, document: str, config: SamplingConfig, model: ModelInfo) -> Request:
    if model.pooling is None or not (model.pooling.classifies and model.pooling.modes):
        raise RequestError("documents needs a cross-encoder, and this model gives no scores")
    if config.text_pair is not None:
        raise RequestError("documents cannot be combined with text_pair")
    return Request(query, dataclasses.replace(config, text_pair=document))


def list_window(tenant: Tenant, max_batch_size: int, max_queue_size: int) -> int:
    """Returns how many of a list's requests are open at a time. They fill the batch, but only part of the queue."""
    room = max_batch_size + tenant.share_of(max_queue_size)
    return max(min(room // 2, max(_MAX_WINDOW, 2 * max_batch_size)), 1)
