"""The native dialect's tasks `tokenize` and `detokenize`, which need no engine."""

import json
from collections.abc import Mapping
from typing import Any

from headrace.api.request import Prompt, SamplingConfig
from headrace.base.errors import RequestError
from headrace.integration import InputProcessor
from headrace_triton.dialects.dialect import Outputs

_OPTIONS = {
    "tokenize": {"add_special_tokens", "chat_template_kwargs", "tools", "tool_choice", "tool_format"},
    "detokenize": {"skip_special_tokens"},
}
_WITHOUT_EFFECT = {"lora_name", "cache_salt"}

TOKEN_TASKS = tuple(_OPTIONS)


def run_token_task(
    task: str, prompt_name: str, prompt: Prompt, options: Mapping[str, Any], processor: InputProcessor
) -> Outputs:
    if others := options.keys() - _OPTIONS[task] - _WITHOUT_EFFECT:
        raise RequestError(f"{min(others)} does not apply to the task {task}")
    if (prompt_name == "input_ids") != (task == "detokenize"):
        raise RequestError(f"{prompt_name} does not apply to the task {task}")
    config = SamplingConfig(**options)
    if task == "detokenize":
        return {"text_output": [processor.detokenize(prompt, config.skip_special_tokens, prompt_name)]}
    token_ids = processor.tokenize(prompt, config, prompt_name)
    return {"output_ids": token_ids, "tokens": [json.dumps(processor.spellings(token_ids))]}
