"""What a caller sends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.api.chat_formats import REASONING_FORMATS, TOOL_FORMATS
from headrace.api.config import SECONDS
from headrace.base.errors import RequestError
from headrace.base.option_types import (
    ByTokenId,
    Choice,
    Content,
    FiniteMatrix,
    Flag,
    InJson,
    Integer,
    JsonObject,
    Matrix,
    Number,
    Several,
    Text,
    TextOrIds,
    Tool,
    ToolChoice,
)
from headrace.base.options import Options, option

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or chat messages."""


_IDS = Several(Integer(0), 1024)
_RUNS = Several(_IDS, 1024)
_SHARE = Number(0, 1, above_lowest=True)


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Options):
    """The options of one request, with vLLM's names and meanings."""

    error = RequestError

    max_tokens: int | None = option(
        None, Integer(0), "Most new tokens. The context's end also ends an answer. 0 only scores the prompt"
    )
    min_tokens: int | None = option(None, Integer(0), "New tokens before anything may stop the answer")
    min_length: int | None = option(
        None, Integer(0), "New tokens before an EOS or stop id may come. Stop strings still match"
    )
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
    stop_token_ids: Sequence[int] = option((), _IDS, "Ids that end the answer, as EOS does")
    stop_token_sequences: Sequence[Sequence[int]] = option((), _RUNS, "Runs of ids that end the answer, and stay in it")
    end_id: int | None = option(None, Integer(-1), "Takes the place of the checkpoint's EOS ids. -1 is none")
    ignore_eos: bool = option(False, Flag(), "Go on past EOS")
    ignore_generation_config: bool = option(
        False, Flag(), "Do without the checkpoint's bans, biases, forced tokens, lengths and stop strings"
    )
    include_stop_str_in_output: bool = option(False, Flag(), "Keep the text of the stop string or stop id")
    skip_special_tokens: bool = option(True, Flag(), "Leave special tokens out of the text")
    add_special_tokens: bool | None = option(
        None, Flag(), "Let the tokenizer add BOS and the like. Default: for text, and not for messages"
    )
    echo: bool = option(False, Flag(), "Put the prompt before the answer, in the text and in the ids")

    chat_template_kwargs: Mapping[str, Any] | None = option(
        None,
        JsonObject(),
        "Arguments of transformers' apply_chat_template, and variables for the template such as enable_thinking",
    )
    tools: Sequence[Mapping[str, Any]] = option(
        (), InJson(Several(Tool(), 256)), "Functions that a chat may call, in OpenAI's form"
    )
    tool_choice: str = option(
        "auto", ToolChoice(256), "auto, none, required, or a tool's name. The last two force one call"
    )
    tool_format: str | None = option(
        None, Choice(*TOOL_FORMATS), "How the model writes calls. Default: as its chat template writes them"
    )
    reasoning_format: str | None = option(
        None,
        Choice(*REASONING_FORMATS, "none"),
        "How the model marks its reasoning. Default: by its chat template and its vocabulary",
    )
    thinking_token_budget: int | None = option(
        None, Integer(0), "The most tokens of reasoning. The reasoning is then closed, and the model answers"
    )

    n: int | None = option(None, Integer(1), "Sequences to return. Default: 1, or with beams, all of them")
    best_of: int | None = option(None, Integer(1), "Sequences to sample, of which the n likeliest are returned")
    beam_width: int = option(1, Integer(1), "Above 1, search with this many beams instead of sampling")
    length_penalty: float = option(1.0, Number(-10, 10), "Beams rank by their log-prob over length to this power")
    early_stopping: bool = option(False, Flag(), "End the search as soon as beam_width beams have finished")
    beam_search_diversity_rate: float = option(
        0.0, Number(0, 1e6), "Times a beam's rank, is added to its continuations' scores while choosing"
    )
    return_all_generated_tokens: bool = option(
        False, Flag(), "Each streamed result holds all the tokens so far. Beams always stream this way"
    )

    top_p_decay: float = option(1.0, _SHARE, "Multiplies top_p after each token")
    top_p_min: float = option(1e-6, _SHARE, "Where that decay stops")
    top_p_reset_ids: Sequence[int] = option((), _IDS, "Ids that restore top_p")
    no_repeat_ngram_size: int | None = option(
        None, Integer(0), "No run of this many tokens may occur twice, prompt included"
    )
    logit_bias: Mapping[int, float] | None = option(
        None, ByTokenId(Number(-math.inf, 1e30), 300_000), "Added to the logits"
    )
    allowed_token_ids: Sequence[int] = option((), Several(Integer(0), 2**20), "If given, the only ids that may come")
    logits_processors: Sequence[str] = option((), Several(Text(256), 16), "Names of the engine's processors to run")
    structured_outputs: Mapping[str, Any] | None = option(
        None, JsonObject(), "One of json (a schema), json_object, regex, choice and grammar, that the answer must fit"
    )

    logprobs: int | None = option(None, Integer(0, 100), "Score each new token, and this many of the likeliest")
    prompt_logprobs: int | None = option(None, Integer(0, 100), "The same for the prompt's tokens")
    prompt_logprobs_start: int = option(
        1, Integer(0), "The first of the prompt's tokens to score. Token 0 has no score"
    )
    logprob_token_ids: Sequence[int] = option((), Several(Integer(0), 100), "Also score these ids at each place")
    logprobs_mode: str = option(
        "raw",
        Choice("raw", "processed", "normalized"),
        "For new tokens: the model's own; after biases, bans, penalties and temperature; or after top-k and such too",
    )
    return_entropy: bool = option(False, Flag(), "Add each scored place's entropy, in nats")
    return_num_nans: bool = option(False, Flag(), "Add each scored place's count of NaN logits")
    return_context_logits: bool = option(False, Flag(), "Return the logits after each of the prompt's tokens")
    return_generation_logits: bool = option(False, Flag(), "Return the model's logits before each new token")
    return_hidden_states: bool = option(False, Flag(), "Return the last layer's normalized state before each new token")

    draft_token_ids: Sequence[int] = option((), _IDS, "A guess at the answer's start, which is checked in one step")
    draft_logits: Any = option(None, Matrix(), "The logits that each draft token was sampled from, with these options")
    draft_acceptance_threshold: float | None = option(
        None, _SHARE, "Accept a draft token whose probability is this share of the drafter's. It skews the distribution"
    )
    num_draft_tokens: int | None = option(None, Integer(0), "Lowers the engine's max_draft_tokens for this request")
    lookahead_window_size: int | None = option(None, Integer(1), "Replaces the engine's, like the next two")
    lookahead_ngram_size: int | None = option(None, Integer(2), "Length of lookahead's n-grams")
    lookahead_verification_set_size: int | None = option(None, Integer(1), "N-grams that it checks in a step")
    stop_after_draft: bool = option(False, Flag(), "End the answer one token after the accepted part of the draft")

    priority: int = option(0, Integer(-(2**63), 2**63 - 1), "A lower one starts sooner, and may preempt a higher one")
    timeout: float | None = option(None, SECONDS, "Seconds from reaching the engine after which the request is aborted")
    return_metrics: bool = option(False, Flag(), "Send the output request_metrics. In Python, results always have them")

    no_logs: bool = option(False, Flag(), "Keep the request out of the request log and the dumps")
    no_metrics: bool = option(False, Flag(), "Keep it out of its model's metrics. The engine's totals still count it")
    labels: Mapping[str, str] | None = option(None, JsonObject(), "A value for some of the engine's `metric_labels`")
    traceparent: str | None = option(None, Text(512), "The W3C header. A request with one gets spans")
    tracestate: str | None = option(None, Text(4096), "The other one")

    cache_salt: str | None = option(None, Text(1024), "Only requests with the same salt share blocks, in any tier")
    retention_ranges: Sequence[Mapping[str, Any]] = option(
        (), InJson(Several(JsonObject(), 64)), "Ranges of the prompt, with start, end, priority and duration_ms"
    )
    decode_retention_priority: int | None = option(None, Integer(0, 100), "The same for the answer's blocks")
    decode_retention_duration_ms: int | None = option(None, Integer(0), "How long that lasts. Default: for good")

    lora_name: str | None = option(None, Text(256), "An adapter of the engine's `lora`")
    lora_task_id: int | None = option(None, Integer(0, 2**64 - 1), "A client's own number for an adapter")
    lora_weights: Any = option(None, FiniteMatrix(), "That adapter, the first time: each row is A, then B, then zeros")
    lora_config: Sequence[Sequence[int]] = option(
        (), InJson(Several(Several(Integer(0), 3), 2**16)), "For each of those rows: module id, layer and rank"
    )

    prompt_embedding_table: Any = option(None, FiniteMatrix(), "Row i stands for the id vocabulary size + i")
    prompt_embeds: Any = option(None, FiniteMatrix(), "The whole prompt, as a row for each token")
    images: Sequence[str | bytes] = option((), Several(Content(), 256), "One for each image token of the prompt")
    decoder_prompt: str | Sequence[int] | None = option(None, TextOrIds(), "How an encoder-decoder's answer begins")
    encoder_input_features: Any = option(None, FiniteMatrix(), "Whisper's log-mel spectrogram, either way round")
    return_encoder_output: bool = option(False, Flag(), "Return an encoder-decoder's encoded input")
    return_routed_experts: bool = option(False, Flag(), "Return the experts that each token went through")

    embed: bool = option(False, Flag(), "Return an embedding and generate nothing, as an encoder always does")
    dimensions: int | None = option(None, Integer(1), "Keep only the first of its values, before normalising")
    normalize: bool | None = option(
        None, Flag(), "Scale it to length 1, or put a classifier's scores through a sigmoid. Default: by the checkpoint"
    )
    text_pair: str | None = option(None, Text(may_be_empty=True), "The second text, for a cross-encoder")
    prompt_name: str | None = option(
        None,
        Text(256),
        "Which of the checkpoint's prompts precedes the text, such as query. Default: by the checkpoint",
    )
    token_type_ids: Sequence[int] = option((), Several(Integer(0), 2**20), "For each id of the prompt. Default: 0")
    truncate: bool = option(False, Flag(), "Cut text that is too long to embed, rather than refuse it")

    open_session: bool = option(False, Flag(), "Open a session, with this request as its first turn or with no prompt")
    session_id: str | None = option(None, Text(256), "The session that this request continues")
    continue_from: int | None = option(None, Integer(0), "The turn to go on from, or 0 for none. Default: the latest")
    session_offset: int | None = option(None, Integer(0), "Keep only this many tokens of all up to that turn's end")
    drop_previous_output: bool = option(False, Flag(), "Leave out that turn's answer")
    session_replace: bool = option(
        False, Flag(), "Abort and forget the turns that follow continue_from. Without that, the latest turn"
    )
    close_session: bool = option(False, Flag(), "Close the session after this request, which needs no prompt")

    data_parallel_rank: int | None = option(None, Integer(0), "The replica that must take the request")
    routing_key: str | None = option(None, Text(1024), "Requests with the same key go to the same replica")
    kv_transfer_params: Mapping[str, Any] | None = option(
        None, JsonObject(), "With do_remote_decode, compute the prompt for a peer. Or what such a request returned"
    )

    @property
    def num_returned(self) -> int:
        return self.n or self.beam_width


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling_config: SamplingConfig = field(default_factory=SamplingConfig)
    streaming: bool = False
    client_id: Any = None
    """Handed back on every response."""
