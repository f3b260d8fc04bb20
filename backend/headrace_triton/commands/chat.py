"""`headrace chat`, a conversation in the terminal."""

import contextlib
import importlib
import logging
import sys
from collections.abc import Mapping
from typing import Any

from headrace.base.errors import HeadraceError
from headrace_triton.commands.client import HttpClient

logger = logging.getLogger(__name__)

_DIM = "\x1b[2m"
_NORMAL = "\x1b[0m"


def run_chat(client: HttpClient, name: str, system_prompt: str | None, options: Mapping[str, Any]) -> None:
    """Each line of standard input is a user's message. In a terminal, an error or Ctrl-C ends only the turn."""
    is_interactive = sys.stdin.isatty()
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    messages = list(opening)
    if is_interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # With it, `input` has line editing and a history.
        print("Type a message. /clear starts again, and /exit or Ctrl-D ends the chat.")
    while (line := _read_line(is_interactive)) not in (None, "/exit"):
        if line == "/clear":
            messages = list(opening)
        elif line:
            question = {"role": "user", "content": line}
            try:
                messages += [question, _answer(client, name, [*messages, question], options)]
            except (HeadraceError, KeyboardInterrupt) as error:
                if not is_interactive:
                    raise
                logger.error("%s", str(error) or "the turn was interrupted, and is left out of the chat")


def _read_line(is_interactive: bool) -> str | None:
    try:
        return input("> " if is_interactive else "").strip()
    except EOFError:
        return None


def _answer(client: HttpClient, name: str, messages: list[Any], options: Mapping[str, Any]) -> dict[str, str]:
    """Prints the reply as it grows, and returns it as a message. The reasoning goes to standard error."""
    text = ""
    reasoning = ""
    try:
        for response in client.stream_chat(name, messages, options):
            if piece := response.get("reasoning"):
                reasoning += piece
                print(f"{_DIM}{piece}{_NORMAL}" if sys.stderr.isatty() else piece, end="", file=sys.stderr, flush=True)
            if piece := response.get("text_output"):
                if reasoning and not text:
                    print("\n", file=sys.stderr)
                text += piece
                print(piece, end="", flush=True)
    finally:
        if text or reasoning:
            print(flush=True)
    return {"role": "assistant", "content": text} | ({"reasoning": reasoning} if reasoning else {})
