"""What a check consists of: requests for Headrace, each with a way to compare its result with a library's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from headrace.api.request import Prompt
from headrace.api.result import Result

NEW_TOKENS = 12
"""How many tokens a generating case decodes."""

LOGITS_OPTIONS: Mapping[str, Any] = {
    "max_tokens": NEW_TOKENS,
    "temperature": 0,
    "ignore_eos": True,
    "ignore_generation_config": True,
    "return_generation_logits": True,
    "echo": True,
}
"""The options of a case whose logits are compared."""

GREEDY_OPTIONS: Mapping[str, Any] = {"max_tokens": NEW_TOKENS, "temperature": 0, "echo": True}
"""The options of a case whose tokens are compared, under the checkpoint's generation config."""


class MismatchError(Exception):
    """The outputs differ in a way that no rounding explains, such as in the prompt's token ids."""


@dataclass(frozen=True)
class Difference:
    """How far two outputs are apart. Both figures are relative to the size of the library's values."""

    largest: float
    median: float
    """The median over the positions of each one's largest difference, which a single outlier does not move."""

    @classmethod
    def between(cls, ours: Any, theirs: Any, min_scale: float = 0.0) -> "Difference":
        """Takes one vector from each side, or a row for each position."""
        got = np.atleast_2d(np.asarray(ours, np.float64))
        wanted = np.atleast_2d(np.asarray(theirs, np.float64))
        if got.shape != wanted.shape:
            raise MismatchError(f"the shape is {list(got.shape)}, and the library's is {list(wanted.shape)}")
        if not np.isfinite(wanted).all():
            raise ValueError("its values are not finite")
        if not np.isfinite(got).all():
            raise MismatchError("the values are not finite")
        scales = np.abs(wanted).max(axis=1).clip(min=max(min_scale, 1e-30))
        errors = np.abs(got - wanted).max(axis=1) / scales
        return cls(float(errors.max()), float(np.median(errors)))


@dataclass(frozen=True)
class Case:
    name: str
    prompt: Prompt
    options: Mapping[str, Any]
    compare: Callable[[Any, Result], Difference]
    """The comparison takes the library's model and Headrace's result, and may raise `MismatchError`."""
    runs_last: bool = False
    """Whether it waits for the other cases, so that it finds their blocks in the prefix cache."""
    needs_float32: bool = False
    """Whether rounding may upset its one output, as it does when it changes the choice of a token or an expert."""
    is_essential: bool = False
    """Whether a check proves too little without it, so that Headrace's refusal of it prevents a pass."""


@dataclass(frozen=True)
class Suite:
    """The cases that one model of one library is compared on."""

    library: str
    load: Callable[[], torch.nn.Module]
    cases: Sequence[Case]
    notes: Sequence[str] = field(default_factory=list)
    """These tell the user what the cases leave out."""


def echoed_prompt(result: Result) -> list[int]:
    return result.token_ids[: result.num_echoed_tokens]


def new_tokens(result: Result) -> list[int]:
    return result.token_ids[result.num_echoed_tokens :]


def require_same_ids(ours: Sequence[int], theirs: Sequence[int]) -> None:
    if list(ours) != list(theirs):
        position = _first_difference(ours, theirs)
        raise MismatchError(
            f"from token {position}, the prompt is {list(ours[position : position + 4])}, "
            f"and the library's is {list(theirs[position : position + 4])}"
        )


def logits_difference(result: Result, logits: torch.Tensor) -> Difference:
    """Compares the logits. `logits` ends with the library's rows for the generated tokens.

    Each row is centered first, since a shift changes no probability.
    """
    # Headrace's rows may go on with the tokens that some adapter adds.
    ours = np.stack([np.asarray(scores.logits)[: logits.shape[1]] for scores in result.completions[0].scores])
    theirs = logits[-len(ours) :].numpy()
    return Difference.between(ours - ours.mean(axis=1, keepdims=True), theirs - theirs.mean(axis=1, keepdims=True))


def greedy_difference(model: Any, tokenizer: Any, result: Result, **inputs: Any) -> Difference:
    """Compares the tokens with those of `generate`. Where they part, the difference is how far they are from a tie."""
    if model.generation_config.stop_strings:
        inputs["tokenizer"] = tokenizer
    # Headrace's last token may be an EOS that its length limit forced, so the library gets a later limit.
    output = model.generate(
        **inputs,
        max_new_tokens=2 * NEW_TOKENS,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        output_scores=True,
        return_dict_in_generate=True,
    )
    theirs = output.sequences[0].tolist()
    ours = result.token_ids[:-1] if result.finish_reason == "length" else result.token_ids
    position = _first_difference(ours, theirs)
    if position == len(ours):
        has_stopped_early = result.finish_reason != "length" and position < len(theirs)
        if has_stopped_early and ours[-1] not in _other_eos_token_ids(model, tokenizer):
            raise MismatchError(f"Headrace ends the sequence after {position} tokens, and the library goes on")
        return Difference(0.0, 0.0)
    if position == len(theirs):
        raise MismatchError(f"the library ends the sequence after {position} tokens, and Headrace goes on")
    step = position - (len(theirs) - len(output.scores))
    scores = output.scores[step][0] if step >= 0 else None
    if scores is None or not scores[ours[position]].isfinite():
        raise MismatchError(
            f"token {position} is {ours[position]}, where the generation config demands {theirs[position]}"
        )
    finite = scores[scores.isfinite()]
    gap = float(
        (scores[theirs[position]] - scores[ours[position]]) / (finite - finite.mean()).abs().max().clamp(min=1e-30)
    )
    return Difference(gap, gap)


def _other_eos_token_ids(model: Any, tokenizer: Any) -> list[int]:
    """Headrace stops at these on purpose, even if the generation config leaves them out."""
    named = [getattr(source, "eos_token_id", None) for source in (model.config, tokenizer)]
    return [token_id for value in named if value is not None for token_id in np.ravel(value).tolist()]


def _first_difference(ours: Sequence[int], theirs: Sequence[int]) -> int:
    for position, (our_id, their_id) in enumerate(zip(ours, theirs, strict=False)):
        if our_id != their_id:
            return position
    return min(len(ours), len(theirs))
