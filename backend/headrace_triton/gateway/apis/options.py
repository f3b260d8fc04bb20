"""The fields that several APIs share, and the request options that they become."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace_triton.gateway.bodies import Body, Strict
from headrace_triton.gateway.errors import ApiError

TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

SCHEDULING_OPTIONS = (
    "priority",
    "timeout",
    "cache_salt",
    "lora_name",
    "routing_key",
    "data_parallel_rank",
    "no_logs",
    "no_metrics",
    "labels",
)
SAMPLING_OPTIONS = (
    *SCHEDULING_OPTIONS,
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "min_tokens",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "ignore_generation_config",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "add_special_tokens",
    "bad_words",
    "logit_bias",
    "allowed_token_ids",
    "logits_processors",
    "structured_outputs",
    "logprobs_mode",
    "num_draft_tokens",
)
CHAT_OPTIONS = ("tool_format", "reasoning_format", "thinking_token_budget")
OPENAI_HINTS = (
    "user",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
)
"""These fields concern OpenAI's billing, monitoring and caching."""


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class JsonSchema(Strict):
    """The output always fits the schema, whatever `strict` is. The model sees neither the name nor the description."""

    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class CompletionFields(Body, kw_only=True):
    """The fields that chat completions and completions have in common."""

    max_tokens: int | None = None
    n: int | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    use_beam_search: bool = False
    length_penalty: float | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    engine_options: ClassVar[tuple[str, ...]] = (
        *SAMPLING_OPTIONS,
        "best_of",
        "logprob_token_ids",
        "kv_transfer_params",
    )

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the request options. `given` has those that the body sets directly."""
        options = {**given, "max_tokens": self.max_tokens, "n": self.n, "prompt_logprobs": self.prompt_logprobs}
        options["structured_outputs"] = self._constraint(given.get("structured_outputs"))
        if self.use_beam_search:
            if self.stream:
                raise ApiError("use_beam_search cannot be combined with stream, since beams change", param="stream")
            options["beam_width"] = options.pop("best_of", None) or self.n
        if self.length_penalty != 1:
            options["length_penalty"] = self.length_penalty
        return options

    def _constraint(self, structured_outputs: Any) -> Any:
        constraints = {
            "structured_outputs": structured_outputs or None,
            "guided_json": self.guided_json and {"json": self.guided_json},
            "guided_regex": self.guided_regex and {"regex": self.guided_regex},
            "guided_choice": self.guided_choice and {"choice": self.guided_choice},
            "guided_grammar": self.guided_grammar and {"grammar": self.guided_grammar},
        }
        if self.response_format is not None:
            schema = self.response_format.json_schema and self.response_format.json_schema.schema
            constraints["response_format"] = format_constraint(self.response_format.type, schema, "response_format")
        names = [name for name, constraint in constraints.items() if constraint is not None]
        if len(names) > 1:
            raise ApiError(f"{names[0]} cannot be combined with {names[1]}", param=names[0])
        return constraints[names[0]] if names else None


def format_constraint(kind: str, schema: Any, name: str) -> dict[str, Any] | None:
    """Returns the `structured_outputs` for one of OpenAI's response formats. `name` is the format's field."""
    if kind == "json_schema":
        if schema is None:
            raise ApiError(f"{name} has the type json_schema, but no schema", param=name)
        return {"json": schema}
    return {"json_object": True} if kind == "json_object" else None


def tool_options(tools: Sequence[Mapping[str, Any]], choice: Any) -> dict[str, Any]:
    """`tools` and `choice` have the form that chat completions have."""
    for index, tool in enumerate(tools):
        if tool.get("type", "function") != "function":
            message = f"tools[{index}] is not of the type function, which is the only one that is supported"
            raise ApiError(message, param="tools")
    if not tools and choice in (None, "auto", "none"):
        return {}
    return {"tools": tools, "tool_choice": choice}


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Returns the variables by which chat templates set how much a model reasons."""
    if effort is None:
        return {}
    return {"enable_thinking": False} if effort == "none" else {"enable_thinking": True, "reasoning_effort": effort}


def as_ids(token_ids: Sequence[int]) -> NDArray[np.int32]:
    return np.array(token_ids, np.int32)
