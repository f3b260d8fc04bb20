"""Helps to write error messages about values that a client has sent."""

import difflib
from collections.abc import Iterable
from typing import Any

_SHOWN_CHARACTERS = 60
_EQUIVALENTS = {
    "max_completion_tokens": ("max_tokens",),
    "max_output_tokens": ("max_tokens",),
    "max_new_tokens": ("max_tokens",),
    "max_length": ("max_tokens",),
    "max_tokens": ("max_output_tokens",),
    "min_new_tokens": ("min_tokens",),
    "response_format": ("structured_outputs", "text"),
    "guided_json": ("structured_outputs",),
    "guided_regex": ("structured_outputs",),
    "guided_choice": ("structured_outputs",),
    "guided_grammar": ("structured_outputs",),
    "json_schema": ("structured_outputs",),
    "prompt": ("text_input", "messages"),
    "input": ("text_input", "messages"),
    "inputs": ("text_input", "input"),
    "text": ("text_input",),
    "messages": ("input", "prompt"),
    "prompt_token_ids": ("input_ids", "prompt"),
    "top_logprobs": ("logprobs",),
    "stop_sequences": ("stop",),
    "stop_words": ("stop",),
    "stop": ("stop_sequences",),
    "num_beams": ("beam_width", "use_beam_search"),
    "use_beam_search": ("beam_width",),
    "num_return_sequences": ("n",),
    "do_sample": ("temperature",),
    "functions": ("tools",),
    "enable_thinking": ("chat_template_kwargs",),
    "reasoning_effort": ("chat_template_kwargs", "reasoning"),
    "max_num_seqs": ("max_batch_size",),
    "max_running_requests": ("max_batch_size",),
    "max_num_batched_tokens": ("max_num_tokens",),
    "chunked_prefill_size": ("max_num_tokens",),
    "context_length": ("max_model_len",),
    "max_seq_len": ("max_model_len",),
    "mem_fraction_static": ("gpu_memory_utilization",),
    "tp": ("tensor_parallel",),
    "tp_size": ("tensor_parallel",),
    "dp_size": ("data_parallel",),
    "model_path": ("model",),
}
"""For the names that other servers use, the names that mean the same here. The first that is known is suggested."""
_UNSAFE = ("allow_pickle", "trust_remote_code", "allow_anonymous", "enable_control", "log_prompts", "force")
_OPPOSITES = (("min", "max"), ("input", "output"), ("load", "unload"), ("attach", "detach"), ("open", "close"))
_NEGATIONS = {"no", "disable", "without"}
_MIN_SIMILARITY = 0.6
_MIN_SIMILARITY_OF_LONG_NAMES = 0.7
_LONG_NAME = 6


def show(value: object) -> str:
    """Returns the repr of a client's value, made short and printable enough for a message."""
    text = repr(_beginning(value, _SHOWN_CHARACTERS)).encode(errors="backslashreplace").decode()
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."


def _beginning(value: Any, length: int) -> Any:
    """Returns a small value whose repr begins with the same `length` characters."""
    if isinstance(value, str | bytes):
        return value[: _SHOWN_CHARACTERS + 1]
    if type(value) not in (list, tuple, dict):
        return value
    members = []
    for member in value.items() if isinstance(value, dict) else value:
        if length <= 0:
            break
        if isinstance(value, dict):
            members.append((_beginning(member[0], length), _beginning(member[1], length - 1)))
        else:
            members.append(_beginning(member, length - 1))
        length -= len(repr(members[-1])) // 2  # Half of it stays below what a member really adds.
        length -= 1
    return type(value)(members)


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """Returns the message for a name that is not known, with the known name that it most likely stands for."""
    names = sorted(known)
    nearest = _nearest(name[:100], names)
    hint = f"did you mean {nearest!r}?" if nearest else f"the known ones are {', '.join(names)}"
    return f"unknown {what} {show(name)}; {hint}"


def _nearest(name: str, names: list[str]) -> str | None:
    """A name is suggested for its meaning or as a misspelling, but never if it is unsafe or means the opposite."""
    given = _plain(name)
    by_plain_name = {_plain(known): known for known in names}
    for equivalent in _EQUIVALENTS.get(given, ()):
        if equivalent in by_plain_name:
            return by_plain_name[equivalent]
    cutoff = _MIN_SIMILARITY_OF_LONG_NAMES if len(given) >= _LONG_NAME else _MIN_SIMILARITY
    for match in difflib.get_close_matches(given, by_plain_name, n=3, cutoff=cutoff):
        if match not in _UNSAFE and not _are_opposed(given, match):
            return by_plain_name[match]
    return None


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def _are_opposed(first: str, second: str) -> bool:
    words = set(first.split("_"))
    others = set(second.split("_"))
    if bool(words & _NEGATIONS) != bool(others & _NEGATIONS):
        return True
    differing = words ^ others
    return any(differing.issuperset(pair) for pair in _OPPOSITES)
