"""Chat templates, with the conventions of transformers but without importing it, since that imports torch."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from headrace.errors import RequestError, first_line
from headrace.kinds import show


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], takes_parts: bool = False) -> None:
        """The template of a model with a vision tower `takes_parts`: each message's content as a list."""
        self._takes_parts = takes_parts
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        self._template = environment.from_string(source)
        self._variables = {"add_generation_prompt": True, "tools": None, "documents": None, **special_tokens}

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
        checked = [
            _check_message(f"messages[{index}]", message, self._takes_parts) for index, message in enumerate(messages)
        ]
        try:
            return self._template.render({**self._variables, **variables, "messages": checked})
        except Exception as error:  # a template is a program, and the client chose its input
            raise RequestError(f"the chat template refused the messages: {first_line(error)}") from None


def _check_message(name: str, message: Any, takes_parts: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{name} must be an object with a role and content, not {show(message)}")
    content = message.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if takes_parts and isinstance(parts, list) and all(_is_text_part(part) or is_image_part(part) for part in parts):
        return {**message, "content": [{"type": "image"} if is_image_part(part) else part for part in parts]}
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise RequestError(f"{name}.content must be text or a list of text parts, not {show(content)}")
    return {**message, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")
