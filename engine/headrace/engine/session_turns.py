"""A session is a tree of turns. Each keeps only its own tokens."""

from array import array
from dataclasses import dataclass, field, replace

from headrace.base.errors import RequestError
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest, Retention, SessionParams


@dataclass(eq=False, slots=True)
class Turn:
    number: int
    parent: "Turn | None" = None
    num_inherited: int = 0
    """Of the tokens up to its parent's end."""
    own: "array[int]" = field(default_factory=lambda: array("i"))
    """Its input, and then its answer."""
    num_answered: int = 0
    job_id: int | None = None
    """While it is open."""

    @property
    def length(self) -> int:
        return self.num_inherited + len(self.own)

    def history(self, length: int) -> list[int]:
        """The first tokens of all up to its end."""
        token_ids, turn = [0] * length, self
        while length:
            if length > turn.num_inherited:
                token_ids[turn.num_inherited : length] = turn.own[: length - turn.num_inherited]
                length = turn.num_inherited
            turn = turn.parent or turn
        return token_ids


def continued(request: EngineRequest, use: SessionParams, parent: Turn, model: ModelInfo) -> EngineRequest:
    """The job with the history before its prompt. What it says of places in the prompt moves along."""
    if (use.offset or 0) > parent.length:
        raise RequestError(f"session_offset is {use.offset}, but turn {parent.number} ends at token {parent.length}")
    history = parent.history(
        parent.length - use.drops_output * parent.num_answered if use.offset is None else use.offset
    )
    if history and use.refusal:
        raise RequestError(use.refusal)
    own = use.continuation if history else request.prompt_token_ids
    if use.is_chat and history[-1:] == own[:1]:
        history.pop()  # the answer has closed its message itself
    prompt, shift = history + own, len(history)
    if not prompt:
        raise RequestError("the prompt is empty, and the session has no tokens to go on from")
    room = model.room(len(prompt), request.num_sequences)
    if len(prompt) > model.max_prompt_len or room < max(request.stopping.words_after, 1):
        raise RequestError(
            f"with its session, the prompt has {len(prompt)} tokens, which leaves room for {max(room, 0)} new ones; "
            f"the limit is {model.max_prompt_len}, and session_offset keeps fewer"
        )

    def moved(place: int) -> int:
        return len(prompt) if place >= len(request.prompt_token_ids) else min(shift + place, len(prompt))

    scoring = replace(request.logprobs, prompt_start=shift + request.logprobs.prompt_start)
    return replace(
        request,
        prompt_token_ids=prompt,
        history_length=shift,
        stopping=replace(request.stopping, max_tokens=min(request.stopping.max_tokens, room)),
        logprobs=scoring if scoring.prompt_start < len(prompt) else replace(scoring, prompt_top=None),
        retention=tuple(
            Retention(moved(one.start), None if one.end is None else moved(one.end), one.priority, one.seconds)
            for one in request.retention
        ),
    )
