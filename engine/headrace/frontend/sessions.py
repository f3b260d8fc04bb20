"""A front end's part. It knows no history, so it encodes a prompt both as a beginning and as a continuation."""

from collections.abc import Mapping

from headrace.api.request import Prompt, SamplingConfig
from headrace.base.errors import RequestError
from headrace.frontend.prompts import PromptEncoder
from headrace.protocol.request import SessionParams


def check_session_options(config: SamplingConfig) -> bool:
    """Says whether the request uses a session."""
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
    """Also gives the prompt's ids as a beginning. They may be none."""
    is_empty = isinstance(prompt, str | list | tuple) and not prompt
    if is_empty and config.return_context_logits:
        raise RequestError(f"return_context_logits needs tokens, and {name} is empty")
    beginning, continuation, refusal = [] if is_empty else encoder.encode(prompt, config, name), [], None
    try:
        continuation = encoder.encode(prompt, config, name, continues=True) if beginning and config.session_id else []
    except RequestError as error:
        refusal = str(error)
    return beginning, SessionParams(
        config.session_id,
        config.close_session,
        config.continue_from,
        config.session_offset,
        config.session_replace,
        config.drop_previous_output,
        continuation,
        refusal,
        bool(beginning) and isinstance(prompt[0], Mapping),
        config.num_returned,
    )
