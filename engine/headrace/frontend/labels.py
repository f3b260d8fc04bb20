"""Gives names to what an encoder returns, as transformers' pipelines for classification do."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.api.result import Entity
from headrace.protocol.model_info import PoolingInfo
from headrace.protocol.pooling_head import sigmoid

_NO_ENTITY = "O"


@dataclass(frozen=True)
class TokenOffsets:
    text: str
    spans: Sequence[tuple[int, int] | None]
    """The characters of each token, or None for one that the tokenizer has added."""


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: np.ndarray = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities


@dataclass(frozen=True)
class Labeler:
    info: PoolingInfo
    has_sigmoid: bool
    """Whether the engine has already turned the logits into probabilities."""
    offsets: TokenOffsets | None = None
    joins_tokens: bool = False

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Returns the further fields of a `Result` that has these arrays."""
        if "token_logits" in arrays and self.offsets is not None:
            return {"entities": self._entities(_softmax(arrays["token_logits"]), self.offsets)}
        if "class_scores" in arrays and self.info.labels:
            probabilities = self._probabilities(arrays["class_scores"]).tolist()
            return {"labels": dict(zip(self.info.labels, probabilities, strict=True))}
        if "embedding" in arrays and self.info.is_sparse:
            (token_ids,) = arrays["embedding"].nonzero()
            weights = arrays["embedding"][token_ids]
            return {"sparse_embedding": dict(zip(token_ids.tolist(), weights.tolist(), strict=True))}
        return {}

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        if self.has_sigmoid or self.info.problem_type == "regression":
            return scores
        are_independent = self.info.problem_type == "multi_label_classification" or len(scores) == 1
        return sigmoid(scores) if are_independent else _softmax(scores)

    def _entities(self, probabilities: np.ndarray, offsets: TokenOffsets) -> list[Entity]:
        tokens = [
            Entity(self.info.labels[row.argmax()], float(row.max()), *span, offsets.text[slice(*span)])
            for row, span in zip(probabilities, offsets.spans, strict=True)
            if span is not None
        ]
        found = _joined(tokens, offsets.text) if self.joins_tokens else tokens
        return [entity for entity in found if entity.label != _NO_ENTITY]


def _tag(label: str) -> str:
    return label[2:] if label.startswith(("B-", "I-")) else label


def _joined(tokens: list[Entity], text: str) -> list[Entity]:
    """A token continues the entity before it if it has the same tag, and its label does not begin one."""
    starts = [
        index
        for index, token in enumerate(tokens)
        if not index or token.label.startswith("B-") or _tag(token.label) != _tag(tokens[index - 1].label)
    ]
    entities = []
    for first, end in itertools.pairwise([*starts, len(tokens)]):
        run = tokens[first:end]
        score = sum(token.score for token in run) / len(run)
        entities.append(Entity(_tag(run[0].label), score, run[0].start, run[-1].end, text[run[0].start : run[-1].end]))
    return entities
