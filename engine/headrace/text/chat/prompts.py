"""Does what transformers' `apply_chat_template` does around a template: chooses it, and applies the arguments."""

import functools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.messages import show
from headrace.base.option_types import is_integer
from headrace.protocol.media import MEDIA_OPTIONS
from headrace.protocol.tokenizer_info import TokenizerInfo
from headrace.text.chat.control_tokens import ControlTokens
from headrace.text.chat.conventions import TemplateConventions
from headrace.text.chat.encoding import Chat, client_variables, encode_chat
from headrace.text.chat.escaping import Escaper, Spellings, reply_markers
from headrace.text.chat.limits import check_chat_size
from headrace.text.chat.messages import Message, media_kind
from headrace.text.chat.template import ChatTemplate
from headrace.text.chat.tools import ToolUse, resolve_tools, show_tools
from headrace.text.parsers.response_template import ResponseTemplate
from headrace.text.tokenization import TokenLimit

NO_CHAT_TEMPLATE = "messages needs a chat template, and this model has none; set the chat_template option"

_ARGUMENTS_APPLIED_HERE = {"chat_template", "truncation", "max_length"}
_ARGUMENTS_WITHOUT_EFFECT = {"tokenize", "return_dict", "return_tensors"}
# These arguments are accepted only with the values that leave a single prompt as it is.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "padding": (None, False, True, "longest", "do_not_pad"),
    "return_assistant_tokens_mask": (None, False),
    "tokenizer_kwargs": (None, {}),
    **dict.fromkeys(("messages", "conversation", "conversations"), ()),
}


class ChatPrompts:
    """Encodes chats for one model, with whichever of its templates a request calls for."""

    def __init__(self, info: TokenizerInfo, tokenizer: Tokenizer, placeholder_ids: Mapping[str, int]) -> None:
        """`placeholder_ids` has a token for each kind of media that the model's processor knows."""
        has_processor = bool(placeholder_ids)
        self._placeholder_ids = placeholder_ids
        self._info = info
        self._tokenizer = tokenizer
        self._has_processor = has_processor
        preferred = info.processor_templates if has_processor else info.chat_templates
        sources = preferred or info.chat_templates or info.processor_templates
        added_tokens = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        self._conventions_by_name = {
            name: TemplateConventions(ChatTemplate(source, info.special_tokens, has_processor), added_tokens)
            for name, source in sources.items()
        }
        self.response_template = ResponseTemplate(info.response_template) if info.response_template else None
        self._spellings = functools.cache(self._spellings_under)
        self._reply_markers = functools.cache(self._reply_markers_of)

    @functools.cached_property
    def controls(self) -> ControlTokens:
        return ControlTokens(self._info, self._tokenizer)

    def conventions(self, config: SamplingConfig) -> TemplateConventions:
        """Returns the conventions of the template that transformers would choose for this request."""
        if not self._conventions_by_name:
            raise RequestError(NO_CHAT_TEMPLATE)
        arguments = config.chat_template_kwargs or {}
        has_tools = bool(config.tools) or arguments.get("tools") is not None
        default_name = "tool_use" if has_tools and "tool_use" in self._conventions_by_name else "default"
        name = arguments.get("chat_template") or default_name
        if not isinstance(name, str) or name not in self._conventions_by_name:
            raise RequestError(
                f"chat_template in chat_template_kwargs must name one of the model's templates, which are "
                f"{', '.join(self._conventions_by_name)}, not {show(name)}"
            )
        return self._conventions_by_name[name]

    def tool_use(self, config: SamplingConfig) -> ToolUse | None:
        has_template_parser = self.response_template is not None and self.response_template.reads_calls
        return resolve_tools(config, self.conventions(config), has_template_parser)

    def encode(
        self, raw_messages: Sequence[Any], config: SamplingConfig, limit: TokenLimit, name: str, continues: bool
    ) -> list[int]:
        """Returns the prompt's ids. If the messages continue a session, they start where the last answer ended."""
        conventions = self.conventions(config)
        check_chat_size(raw_messages, config, limit.max_tokens)
        variables = client_variables(_variables(config), self._info.special_tokens)
        chat = Chat(conventions.template.normalize(raw_messages), raw_messages, variables)
        max_length = self._max_length(config)
        side = self._info.truncation_side
        if max_length is not None and max_length <= limit.max_tokens:
            limit = TokenLimit(limit.max_tokens, truncation_side=side)
        render = functools.partial(self._render, config=config, use=self.tool_use(config), continues=continues)
        token_ids, text = encode_chat(chat, render, self.controls, self._escaper(chat.messages, config), limit, name)
        if not continues and self._adds_special_tokens(config, text):
            token_ids = self.controls.with_special_tokens(token_ids)
        if max_length is None:
            return token_ids
        return token_ids[-max_length:] if side == "left" else token_ids[:max_length]

    def _render(self, chat: Chat, config: SamplingConfig, use: ToolUse | None, continues: bool) -> str:
        conventions = self.conventions(config)
        messages = chat.messages
        marker = secrets.token_hex()
        if continues:
            messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": marker}, *messages]
        if use:
            messages = show_tools(messages, chat.variables["tools"], config, use, conventions)
        # Messages are only ever added at the start.
        num_added = len(messages) - len(chat.raw_messages)
        raw_messages = [*messages[:num_added], *chat.raw_messages]
        text = conventions.template.render_normalized(messages, chat.variables, raw_messages)
        if not continues:
            return text
        _, found, text = text.partition(marker)
        if not found:
            raise RequestError("messages cannot continue a session, since the chat template leaves out earlier answers")
        return text

    def _escaper(self, messages: list[Message], config: SamplingConfig) -> Escaper:
        conventions = self.conventions(config)
        placeholders = placeholders_in_text(messages, config, self._placeholder_ids, self._tokenizer)
        in_replies: set[str] = set()
        if any(message["role"] == "assistant" for message in messages):
            in_replies = self._reply_markers(conventions)
        return Escaper(self._spellings(conventions), in_replies, placeholders)

    def _spellings_under(self, conventions: TemplateConventions) -> Spellings:
        return Spellings(self.controls.ids, conventions.template.source)

    def _reply_markers_of(self, conventions: TemplateConventions) -> set[str]:
        markers = reply_markers(self.controls.ids, conventions.reasoning_format)
        return markers - {self._info.special_tokens.get("eos_token")}

    def _adds_special_tokens(self, config: SamplingConfig, text: str) -> bool:
        """A processor lets the tokenizer add BOS unless the template has written it. A tokenizer alone never does."""
        if config.add_special_tokens is not None:
            return config.add_special_tokens
        bos_token = self._info.special_tokens.get("bos_token")
        return self._has_processor and not (bos_token and text.startswith(bos_token))

    def _max_length(self, config: SamplingConfig) -> int | None:
        """Returns the number of tokens to which the request truncates its prompt, if it does."""
        arguments = config.chat_template_kwargs or {}
        if arguments.get("truncation") in (None, False, "do_not_truncate"):
            return None
        length = arguments.get("max_length")
        if length is None:
            return self._info.model_max_length
        if not is_integer(length) or length < 1:
            raise RequestError(f"max_length in chat_template_kwargs must be a positive integer, not {show(length)}")
        return int(length)


def placeholders_in_text(
    messages: Sequence[Message], config: SamplingConfig, placeholder_ids: Mapping[str, int], tokenizer: Tokenizer
) -> list[str]:
    """A placeholder is a control token only in a request that has files of its kind without a part for them."""
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    kinds = [media_kind(part) for content in contents for part in content]
    return [
        str(tokenizer.id_to_token(token_id))
        for kind, token_id in placeholder_ids.items()
        if len(getattr(config, MEDIA_OPTIONS[kind])) > kinds.count(kind)
    ]


def _variables(config: SamplingConfig) -> dict[str, Any]:
    """Checks `chat_template_kwargs`, and returns the variables that go on to the renderer and the template."""
    arguments: Mapping[str, Any] = config.chat_template_kwargs or {}
    restricted = sorted(arguments.keys() & _NEUTRAL_VALUES)
    changed = [name for name in restricted if arguments[name] not in _NEUTRAL_VALUES[name]]
    if changed:
        raise RequestError(f"chat_template_kwargs cannot set {changed[0]} to {show(arguments[changed[0]])}")
    if arguments.get("continue_final_message") and arguments.get("add_generation_prompt"):
        raise RequestError("continue_final_message cannot be combined with add_generation_prompt")
    if config.tools and arguments.get("tools") is not None:
        raise RequestError("tools cannot be given both as an option and in chat_template_kwargs")
    handled = _ARGUMENTS_APPLIED_HERE | _ARGUMENTS_WITHOUT_EFFECT | _NEUTRAL_VALUES.keys()
    variables = {name: value for name, value in arguments.items() if name not in handled}
    if config.tools:
        variables["tools"] = list(config.tools)
    return variables
