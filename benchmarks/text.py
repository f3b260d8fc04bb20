"""Real text, and how well a model predicts it."""

import math
import pydoc_data.topics
import statistics
from typing import Any

from transformers import AutoTokenizer

from headrace import Executor
from workloads import MODEL


def python_reference() -> str:
    """The language reference that ships with Python."""
    return "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))


def real_text() -> list[int]:
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    return list(tokenizer.backend_tokenizer.encode(python_reference()).ids)


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def logprobs_of(executor: Executor, token_ids: list[int], **options: Any) -> list[float]:
    result = executor.generate(token_ids, max_tokens=0, prompt_logprobs=0, **options)
    return [place.chosen.logprob for place in result.prompt_scores]
