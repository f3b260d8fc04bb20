"""Validates a request's session options.

A frontend does not know a session's history, so it tokenizes a prompt both as a beginning and as a continuation.
"""

from collections.abc import Mapping

from headrace.api.request import Prompt, SamplingConfig
from headrace.base.errors import RequestError
from headrace.frontend.prompts import PromptEncoder
from headrace.protocol.request import SessionParams


def check_session_options(config: SamplingConfig) -> bool:
    """Validates the session options, and returns whether the request uses a session."""
    if config.open_session and config.session_id:
        raise RequestError("open_session cannot be combined with session_id; the engine chooses the id")
    if config.session_offset is not None and config.drop_previous_output:
        raise RequestError("session_offset cannot be combined with drop_previous_output")
    is_used = config.open_session or config.session_id is not None
    if config.close_session and not is_used:
        raise RequestError("close_session would have no effect without session_id")
    if config.echo and is_used:
        raise RequestError("echo cannot be combined with a session")
    return is_used


def resolve_session(
    prompt: Prompt, config: SamplingConfig, encoder: PromptEncoder, name: str
) -> tuple[list[int], SessionParams]:
    """Returns the prompt's token ids as a session's beginning, which may be empty, and the session's parameters."""
    is_empty = isinstance(prompt, str | list | tuple) and not prompt
    if is_empty and config.return_context_logits:
        raise RequestError(f"return_context_logits needs tokens, and {name} is empty")
    beginning = [] if is_empty else encoder.encode(prompt, config, name)
    continuation = []
    refusal = None
    if beginning and config.session_id:
        try:
            continuation = encoder.encode(prompt, config, name, continues=True)
        except RequestError as error:
            # This is an error only if the session has a history, which only the engine knows.
            refusal = str(error)
    return beginning, SessionParams(
        id=config.session_id,
        closes=config.close_session,
        continue_from=config.continue_from,
        offset=config.session_offset,
        replaces=config.session_replace,
        drops_output=config.drop_previous_output,
        continuation=continuation,
        refusal=refusal,
        is_chat=bool(beginning) and isinstance(prompt[0], Mapping),
        num_returned=config.num_returned,
    )
