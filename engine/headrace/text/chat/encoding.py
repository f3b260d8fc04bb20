"""Turns a chat into token ids in which the client's texts stay text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.base.errors import RequestError
from headrace.text.chat.control_tokens import ControlTokens
from headrace.text.chat.escaping import Escaper
from headrace.text.chat.messages import Message, as_plain
from headrace.text.chat.metering import RenderLimitError
from headrace.text.tokenization import TokenLimit, encode


@dataclass(frozen=True)
class Chat:
    """Holds all that a client gives to a template."""

    messages: list[Message]
    raw_messages: Sequence[Any]
    """Each message as the client sent it, for the spelling of its calls' arguments."""
    variables: Mapping[str, Any]

    def escaped(self, escaper: Escaper) -> "Chat":
        variables = {
            name: value if name == "continue_final_message" else escaper.value(value)
            for name, value in self.variables.items()
        }
        given = [{"tool_calls": escaper.value(as_plain(message).get("tool_calls"))} for message in self.raw_messages]
        return Chat(list(map(escaper.message, self.messages)), given, variables)


def client_variables(arguments: Mapping[str, Any], special_tokens: Mapping[str, str]) -> dict[str, Any]:
    """Returns the variables that are the client's own text. Repeating the tokenizer's `bos_token` changes nothing."""
    if arguments.get("sanitize_control_tokens") not in (None, True):
        raise RequestError(
            "chat_template_kwargs cannot turn sanitize_control_tokens off, since text in a chat always stays text; "
            "send a raw prompt to write control tokens"
        )
    defaults = {**special_tokens, "sanitize_control_tokens": True}
    return {name: value for name, value in arguments.items() if name not in defaults or defaults[name] != value}


def encode_chat(
    chat: Chat, render: Callable[[Chat], str], controls: ControlTokens, escaper: Escaper, limit: TokenLimit, name: str
) -> tuple[list[int], str]:
    """Returns the ids, without those that the tokenizer adds around a text, and the text with its marks.

    The chat is first tokenized as transformers would. That refuses a long one early, and is final for most others.
    """
    try:
        text = render(chat)
    except RenderLimitError:
        raise
    except RequestError:
        # Some templates refuse a text that spells one of their tokens, which is harmless once it is marked.
        escaped = chat.escaped(escaper)
        if not escaper.num_marks:
            raise
        marked = _render_marked(escaped, render, escaper.mark)
        limit.bounded(controls.tokenizer, marked.replace(escaper.mark, ""), name)
        return controls.encode(marked, escaper.mark, limit, name), marked
    bounded = limit.bounded(controls.tokenizer, text, name)
    token_ids = encode(controls.tokenizer, bounded)
    escaped = chat.escaped(escaper)
    if not escaper.num_marks:
        marked = text
        is_final = controls.are_spelled(token_ids, bounded)
    else:
        marked = _render_marked(escaped, render, escaper.mark)
        is_final = controls.has_only_harmless_marks(marked, escaper.mark, text) and controls.are_spelled(
            token_ids, bounded
        )
    if not is_final:
        token_ids = controls.encode(marked, escaper.mark, limit, name)
    return token_ids, marked


def _render_marked(chat: Chat, render: Callable[[Chat], str], mark: str) -> str:
    try:
        return render(chat)
    except RequestError as error:
        raise RequestError(str(error).replace(mark, "")) from None
