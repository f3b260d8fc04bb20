"""Does what transformers' `apply_chat_template` does around a template: chooses it, and applies the arguments."""

import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from headrace.errors import RequestError, first_line
from headrace.kinds import is_integer, show
from headrace.request import SamplingConfig
from headrace.text.chat import ChatTemplate
from headrace.text.conventions import Conventions
from headrace.text.response_template import ResponseTemplate
from headrace.text.tokenizer_info import TokenizerInfo
from headrace.text.tools import ToolUse, resolve_tools, show_tools

NO_CHAT_TEMPLATE = "messages needs a chat template, and this model has none; set the chat_template option"

_ARGUMENTS_APPLIED_HERE = {"chat_template", "sanitize_control_tokens", "truncation", "max_length"}
_ARGUMENTS_WITHOUT_EFFECT = {"tokenize", "return_dict", "return_tensors"}
# These arguments are accepted only with the values that leave a single prompt as it is.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "padding": (None, False, True, "longest", "do_not_pad"),
    "return_assistant_tokens_mask": (None, False),
    "tokenizer_kwargs": (None, {}),
    **dict.fromkeys(("messages", "conversation", "conversations"), ()),
}


class ChatPrompts:
    def __init__(self, info: TokenizerInfo, tokenizer: Tokenizer, has_vision: bool) -> None:
        self._info = info
        self._tokenizer = tokenizer
        self._has_vision = has_vision
        preferred = info.processor_templates if has_vision else info.chat_templates
        sources = preferred or info.chat_templates or info.processor_templates
        added_tokens = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        self._by_name = {
            name: Conventions(ChatTemplate(source, info.special_tokens, has_vision), added_tokens)
            for name, source in sources.items()
        }
        self.response_template = ResponseTemplate(info.response_template) if info.response_template else None

    def conventions(self, config: SamplingConfig) -> Conventions:
        """Returns the conventions of the template that transformers would choose for this request."""
        if not self._by_name:
            raise RequestError(NO_CHAT_TEMPLATE)
        arguments = config.chat_template_kwargs or {}
        has_tools = bool(config.tools) or arguments.get("tools") is not None
        name = arguments.get("chat_template") or (
            "tool_use" if has_tools and "tool_use" in self._by_name else "default"
        )
        if not isinstance(name, str) or name not in self._by_name:
            raise RequestError(
                f"chat_template in chat_template_kwargs must name one of the model's templates, which are "
                f"{', '.join(self._by_name)}, not {show(name)}"
            )
        return self._by_name[name]

    def tool_use(self, config: SamplingConfig) -> ToolUse | None:
        has_own_parser = self.response_template is not None and self.response_template.reads_calls
        return resolve_tools(config, self.conventions(config), has_own_parser)

    def render(self, given: Sequence[Any], config: SamplingConfig, continues: bool = False) -> str:
        """If the messages continue a session, the text begins where the assistant's last words ended."""
        conventions = self.conventions(config)
        template = conventions.template
        variables = _variables(config)
        messages = template.normalize(given)
        marker = secrets.token_hex()
        if continues:
            messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": marker}, *messages]
        if use := self.tool_use(config):
            messages = show_tools(messages, config, use, conventions)
        # Messages are only ever added at the start.
        given = [*messages[: len(messages) - len(given)], *given]
        if self.sanitizes(config):
            messages, variables, given = self._mark_control_tokens([messages, variables, given], template.source)
        text = template.render_normalized(messages, variables, given)
        if not continues:
            return text
        _, found, text = text.partition(marker)
        if not found:
            raise RequestError("messages cannot continue a session, since the chat template leaves out earlier answers")
        return text

    def adds_special_tokens(self, text: str) -> bool:
        """A processor lets the tokenizer add BOS unless the template has written it. A tokenizer alone never does."""
        bos_token = self._info.special_tokens.get("bos_token")
        return self._has_vision and not (bos_token and text.startswith(bos_token))

    def truncate(self, token_ids: Sequence[int], config: SamplingConfig) -> Sequence[int]:
        arguments = config.chat_template_kwargs or {}
        if arguments.get("truncation") in (None, False, "do_not_truncate"):
            return token_ids
        length = arguments.get("max_length")
        length = self._info.model_max_length or len(token_ids) if length is None else length
        if not is_integer(length) or length < 1:
            raise RequestError(f"max_length in chat_template_kwargs must be a positive integer, not {show(length)}")
        return token_ids[-length:] if self._info.truncation_side == "left" else token_ids[:length]

    def sanitizes(self, config: SamplingConfig) -> bool:
        """Whether control tokens in the client's texts stay text. `encode_sanitized` must then encode the prompt."""
        asked = (config.chat_template_kwargs or {}).get("sanitize_control_tokens")
        return self._info.sanitize_control_tokens if asked is None else bool(asked)

    def encode_sanitized(self, text: str, add_special_tokens: bool) -> list[int]:
        from transformers.utils.chat_template_utils import encode_marked_chat

        try:
            token_ids = encode_marked_chat(self._wrapped_tokenizer, text)
        except ValueError as error:
            raise RequestError(f"sanitize_control_tokens failed: {first_line(error)}") from None
        if not add_special_tokens:
            return token_ids
        # What the tokenizer puts around one word, it puts around any text.
        sample = self._tokenizer.encode("a")
        places = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return [*sample.ids[: places[0]], *token_ids, *sample.ids[places[-1] + 1 :]]

    def _mark_control_tokens(self, values: list[Any], source: str) -> Any:
        try:
            from transformers.utils.chat_template_utils import mark_control_tokens
        except ImportError:
            raise RequestError("sanitize_control_tokens needs a newer version of transformers") from None
        longest_first = sorted(self._wrapped_tokenizer._get_control_tokens(source), key=len, reverse=True)
        return mark_control_tokens(values, re.compile("|".join(map(re.escape, longest_first)) or "(?!)"))

    @functools.cached_property
    def _wrapped_tokenizer(self) -> Any:
        from transformers.tokenization_utils_tokenizers import TokenizersBackend

        return TokenizersBackend(tokenizer_object=self._tokenizer, chat_control_tokens=self._info.chat_control_tokens)


def _variables(config: SamplingConfig) -> dict[str, Any]:
    """What goes on to the renderer and the template."""
    arguments: Mapping[str, Any] = config.chat_template_kwargs or {}
    for name in sorted(arguments.keys() & _IDLE_VALUES.keys()):
        if arguments[name] not in _IDLE_VALUES[name]:
            raise RequestError(f"chat_template_kwargs cannot set {name} to {show(arguments[name])}")
    if arguments.get("continue_final_message") and arguments.get("add_generation_prompt"):
        raise RequestError("continue_final_message cannot be combined with add_generation_prompt")
    if config.tools and arguments.get("tools") is not None:
        raise RequestError("tools cannot be given both as an option and in chat_template_kwargs")
    handled = _ARGUMENTS_APPLIED_HERE | _ARGUMENTS_WITHOUT_EFFECT | _IDLE_VALUES.keys()
    variables = {name: value for name, value in arguments.items() if name not in handled}
    return variables | {"tools": list(config.tools)} if config.tools else variables
