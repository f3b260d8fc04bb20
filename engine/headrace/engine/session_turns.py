"""The turns of a session. They form a tree, in which each turn stores only the tokens that it has added."""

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
    """How many tokens of its parent's history come before its own tokens."""
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    """The turn's input tokens, followed by its output tokens."""
    num_output_tokens: int = 0
    request_id: int | None = None
    """It is set while the turn's request is open."""

    @property
    def length(self) -> int:
        return self.num_inherited + len(self.token_ids)

    def history(self, length: int) -> list[int]:
        """Returns the first `length` tokens of the conversation that ends with this turn."""
        token_ids = [0] * length
        turn = self
        while length:
            if length > turn.num_inherited:
                token_ids[turn.num_inherited : length] = turn.token_ids[: length - turn.num_inherited]
                length = turn.num_inherited
            turn = turn.parent or turn
        return token_ids


def with_history(request: EngineRequest, params: SessionParams, parent: Turn, model: ModelInfo) -> EngineRequest:
    """Returns the request with the session's history before its prompt. Its positions in the prompt are shifted."""
    history = parent.history(_history_length(params, parent))
    if history and params.refusal:
        raise RequestError(params.refusal)
    new_token_ids = params.continuation if history else request.prompt_token_ids
    if params.is_chat and history[-1:] == new_token_ids[:1]:
        history.pop()  # The model has ended its message with the token that the chat template adds for that.
    prompt = history + new_token_ids
    shift = len(history)
    if not prompt:
        raise RequestError("the prompt is empty, and the session has no tokens to go on from")
    room = model.max_new_tokens(len(prompt), request.num_sequences)
    if len(prompt) > model.max_prompt_len or room < max(request.stopping.words_after, 1):
        raise RequestError(
            f"with its session, the prompt has {len(prompt)} tokens, which leaves room for {max(room, 0)} new ones; "
            f"the limit is {model.max_prompt_len}, and session_offset keeps fewer"
        )

    def shifted(position: int) -> int:
        return len(prompt) if position >= len(request.prompt_token_ids) else min(shift + position, len(prompt))

    logprobs = replace(request.logprobs, prompt_start=shift + request.logprobs.prompt_start)
    if logprobs.prompt_start >= len(prompt):
        logprobs = replace(logprobs, num_prompt_logprobs=None)
    retention = tuple(
        Retention(shifted(span.start), None if span.end is None else shifted(span.end), span.priority, span.seconds)
        for span in request.retention
    )
    return replace(
        request,
        prompt_token_ids=prompt,
        history_length=shift,
        stopping=replace(request.stopping, max_tokens=min(request.stopping.max_tokens, room)),
        logprobs=logprobs,
        retention=retention,
    )


def _history_length(params: SessionParams, parent: Turn) -> int:
    if params.offset is None:
        return parent.length - parent.num_output_tokens if params.drops_output else parent.length
    if params.offset > parent.length:
        raise RequestError(f"session_offset is {params.offset}, but turn {parent.number} ends at token {parent.length}")
    return params.offset
