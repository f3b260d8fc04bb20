"""What a caller sends and gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from headrace.errors import HeadraceError, RequestError
from headrace.options import Flag, Integer, JsonObject, Number, Options, Several, Text, option

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or chat messages."""

FinishReason = Literal["stop", "length", "abort", "error"]

_RUNS = Several(Several(Integer(0), 1024), 1024)


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Options):
    """The options of one request, with vLLM's names and meanings."""

    error = RequestError

    max_tokens: int | None = option(None, Integer(1), "Most new tokens. The context's end also ends an answer")
    min_tokens: int = option(0, Integer(0), "New tokens before anything may stop the answer")
    min_length: int = option(0, Integer(0), "New tokens before an EOS or stop id may come. Stop strings still match")
    temperature: float | None = option(None, Number(0, 1e6), "Divides the logits. 0 is greedy")
    top_k: int | None = option(None, Integer(-1), "Keep the k likeliest tokens, and their ties. 0 or -1 keeps all")
    top_p: float | None = option(
        None, Number(0, 1, above_lowest=True), "Keep the likeliest tokens that hold this much probability"
    )
    min_p: float | None = option(None, Number(0, 1), "Drop tokens less likely than this share of the likeliest")
    seed: int | None = option(None, Integer(-(2**63), 2**64 - 1), "Makes sampling repeatable")
    repetition_penalty: float | None = option(
        None, Number(0.001, 1000), "Weakens tokens of the prompt and the answer by this factor"
    )
    presence_penalty: float = option(0.0, Number(-100, 100), "Subtracted from each token that the answer holds")
    frequency_penalty: float = option(0.0, Number(-100, 100), "Subtracted for each time that the answer holds a token")
    penalize_prompt: bool = option(False, Flag(), "Let the presence and frequency penalties count the prompt too")
    bad_words: Sequence[str] = option((), Several(Text(1024), 1024), "Text that the answer must not hold")
    bad_token_sequences: Sequence[Sequence[int]] = option((), _RUNS, "Runs of ids that the answer must not complete")
    stop: Sequence[str] = option((), Several(Text(1024), 256), "Text that ends the answer, and is cut from it")
    stop_token_ids: Sequence[int] = option((), Several(Integer(0), 1024), "Ids that end the answer, as EOS does")
    stop_token_sequences: Sequence[Sequence[int]] = option((), _RUNS, "Runs of ids that end the answer, and stay in it")
    end_id: int | None = option(None, Integer(-1), "Takes the place of the checkpoint's EOS ids. -1 is none")
    ignore_eos: bool = option(False, Flag(), "Go on past EOS")
    include_stop_str_in_output: bool = option(False, Flag(), "Keep the text of the stop string or stop id")
    skip_special_tokens: bool = option(True, Flag(), "Leave special tokens out of the text")
    add_special_tokens: bool | None = option(
        None, Flag(), "Let the tokenizer add BOS and the like. Default: for text, and not for messages"
    )
    chat_template_kwargs: Mapping[str, Any] | None = option(
        None, JsonObject(), "Variables for the chat template, such as enable_thinking or add_generation_prompt"
    )
    echo: bool = option(False, Flag(), "Put the prompt before the answer, in the text and in the ids")


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling_config: SamplingConfig = field(default_factory=SamplingConfig)
    streaming: bool = False
    client_id: Any = None
    """Handed back on every response."""


@dataclass(frozen=True)
class Completion:
    """One sequence of an answer. When streaming, only what is new."""

    index: int
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or id that ended it."""


@dataclass(frozen=True)
class Result:
    completions: list[Completion]
    is_final: bool
    num_input_tokens: int
    num_output_tokens: int
    """So far, over all of the request's results."""
    num_cached_tokens: int
    """Prompt tokens that came from the cache."""

    @property
    def text(self) -> str:
        return self.completions[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.completions[0].token_ids

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completions[0].finish_reason


@dataclass(frozen=True)
class Response:
    """Holds a result or an error. An error is a request's last response."""

    request_id: int
    client_id: Any = None
    result: Result | None = None
    error: HeadraceError | None = None

    @property
    def is_final(self) -> bool:
        return self.result is None or self.result.is_final

    @property
    def error_msg(self) -> str | None:
        return None if self.error is None else str(self.error)

    def has_error(self) -> bool:
        return self.error is not None
