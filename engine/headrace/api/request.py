"""The request that a caller sends, and its options."""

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
    ListOf,
    Matrix,
    Number,
    Text,
    TextOrIds,
    Tool,
    ToolChoice,
)
from headrace.base.options import Options, option

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""A prompt is text, token ids, or chat messages."""


_TOKEN_IDS = ListOf(Integer(0), 1024)
_TOKEN_SEQUENCES = ListOf(_TOKEN_IDS, 1024)
_FRACTION = Number(0, 1, above_lowest=True)


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Options):
    """The options of one request, with vLLM's names and meanings.

    A sampling option that is None takes its value from the checkpoint's generation config, if that has one.
    """

    error = RequestError

    max_tokens: int | None = option(
        None,
        Integer(0),
        "The maximum number of tokens to generate. The output also ends at max_model_len. 0 only scores the prompt.",
    )
    min_tokens: int | None = option(
        None,
        Integer(0),
        "The number of tokens to generate before EOS, a stop token or a stop string may end the output.",
    )
    min_length: int | None = option(
        None,
        Integer(0),
        "The number of tokens to generate before EOS or a stop token may come. Unlike with min_tokens, stop strings "
        "still match.",
    )
    temperature: float | None = option(
        None, Number(0, 1e6), "The logits are divided by this value before sampling. 0 means greedy decoding."
    )
    top_k: int | None = option(
        None,
        Integer(-1),
        "Sample only from the k likeliest tokens, and those that tie with them. 0 or -1 keeps all tokens.",
    )
    top_p: float | None = option(
        None,
        Number(0, 1, above_lowest=True),
        "Sample only from the likeliest tokens whose probabilities add up to this value.",
    )
    min_p: float | None = option(
        None, Number(0, 1), "Drop the tokens whose probability is below this fraction of the likeliest token's."
    )
    seed: int | None = option(None, Integer(-(2**63), 2**64 - 1), "The random seed, which makes sampling repeatable.")
    repetition_penalty: float | None = option(
        None,
        Number(0.001, 1000),
        "Tokens that occur in the prompt or the output are penalized by this factor. 1 means no penalty.",
    )
    presence_penalty: float = option(
        0.0, Number(-100, 100), "This value is subtracted from the logit of each token that occurs in the output."
    )
    frequency_penalty: float = option(
        0.0,
        Number(-100, 100),
        "This value is subtracted from a token's logit for each time that it occurs in the output.",
    )
    penalize_prompt: bool = option(
        False, Flag(), "Let presence_penalty and frequency_penalty count the prompt's tokens too."
    )
    bad_words: Sequence[str] = option((), ListOf(Text(1024), 1024), "Strings that the output must not contain.")
    bad_token_sequences: Sequence[Sequence[int]] = option(
        (), _TOKEN_SEQUENCES, "Sequences of token ids that the output must not complete."
    )
    stop: Sequence[str] = option(
        (), ListOf(Text(1024), 256), "Strings that end the output. The matched string is cut from the text."
    )
    stop_token_ids: Sequence[int] = option((), _TOKEN_IDS, "Token ids that end the output, as EOS does.")
    stop_token_sequences: Sequence[Sequence[int]] = option(
        (), _TOKEN_SEQUENCES, "Sequences of token ids that end the output. The matched tokens stay in it."
    )
    end_id: int | None = option(
        None, Integer(-1), "A token id that replaces the checkpoint's EOS ids. -1 means that there is no EOS."
    )
    ignore_eos: bool = option(False, Flag(), "Keep generating after an EOS token.")
    ignore_generation_config: bool = option(
        False,
        Flag(),
        "Ignore the bans, biases, forced tokens, lengths and stop strings of the checkpoint's generation config.",
    )
    include_stop_str_in_output: bool = option(
        False, Flag(), "Keep the stop string, or the text of the stop token, in the output."
    )
    skip_special_tokens: bool = option(True, Flag(), "Leave special tokens out of the output text.")
    add_special_tokens: bool | None = option(
        None,
        Flag(),
        "Let the tokenizer add special tokens such as BOS to the prompt. By default, it does for text, and not for "
        "chat messages.",
    )
    echo: bool = option(False, Flag(), "Put the prompt before the output, both in the text and in the token ids.")

    chat_template_kwargs: Mapping[str, Any] | None = option(
        None,
        JsonObject(),
        "Arguments for transformers' apply_chat_template, and variables for the chat template such as enable_thinking.",
    )
    tools: Sequence[Mapping[str, Any]] = option(
        (), InJson(ListOf(Tool(), 256)), "The functions that the model may call in a chat, in OpenAI's format."
    )
    tool_choice: str = option(
        "auto",
        ToolChoice(256),
        "Either auto, none, required, or the name of a tool. The last two force the model to make one call.",
    )
    tool_format: str | None = option(
        None,
        Choice(*TOOL_FORMATS),
        "The format in which the model writes tool calls. By default, it is detected from the chat template.",
    )
    reasoning_format: str | None = option(
        None,
        Choice(*REASONING_FORMATS, "none"),
        "The format in which the model marks its reasoning. By default, it is detected from the chat template and "
        "the vocabulary.",
    )
    thinking_token_budget: int | None = option(
        None,
        Integer(0),
        "The maximum number of reasoning tokens. The reasoning is then closed, and the model answers. By default, "
        "there is no limit.",
    )

    n: int | None = option(
        None, Integer(1), "The number of sequences to return. The default is 1, or beam_width in beam search."
    )
    best_of: int | None = option(
        None, Integer(1), "The number of sequences to sample, of which the n likeliest are returned."
    )
    beam_width: int = option(
        1, Integer(1), "The number of beams. A value above 1 runs beam search instead of sampling."
    )
    length_penalty: float = option(
        1.0, Number(-10, 10), "Beams are ranked by their log-prob divided by their length to this power."
    )
    early_stopping: bool = option(False, Flag(), "End a beam search as soon as beam_width beams have finished.")
    beam_search_diversity_rate: float = option(
        0.0,
        Number(0, 1e6),
        "While the next beams are chosen, this value times a beam's rank is added to the scores of its continuations.",
    )
    return_all_generated_tokens: bool = option(
        False,
        Flag(),
        "Make each streamed result hold all tokens so far, and not only the new ones. Beam search always streams "
        "this way.",
    )

    top_p_decay: float = option(1.0, _FRACTION, "top_p is multiplied by this factor after each token.")
    top_p_min: float = option(1e-6, _FRACTION, "The lowest value to which top_p_decay reduces top_p.")
    top_p_reset_ids: Sequence[int] = option(
        (), _TOKEN_IDS, "Token ids that undo top_p_decay, and restore the initial top_p."
    )
    no_repeat_ngram_size: int | None = option(
        None, Integer(0), "No n-gram of this many tokens may occur twice, the prompt included. 0 turns the rule off."
    )
    logit_bias: Mapping[int, float] | None = option(
        None, ByTokenId(Number(-math.inf, 1e30), 300_000), "Values that are added to the logits of the given token ids."
    )
    allowed_token_ids: Sequence[int] = option(
        (), ListOf(Integer(0), 2**20), "The only token ids that may be generated. By default, all are allowed."
    )
    logits_processors: Sequence[str] = option(
        (),
        ListOf(Text(256), 16),
        "The names of the custom logits processors to run, out of the engine's `logits_processors`.",
    )
    structured_outputs: Mapping[str, Any] | None = option(
        None,
        JsonObject(),
        "A constraint that the output must fit. It has one of the keys json (a schema), json_object, regex, choice "
        "and grammar.",
    )

    logprobs: int | None = option(
        None,
        Integer(0, 100),
        "Return the log-prob of each generated token, and those of this many of the likeliest tokens.",
    )
    prompt_logprobs: int | None = option(
        None,
        Integer(0, 100),
        "Return the log-prob of each prompt token, and those of this many of the likeliest tokens.",
    )
    prompt_logprobs_start: int = option(
        1, Integer(0), "The position of the first prompt token that prompt_logprobs covers. Token 0 has no log-prob."
    )
    logprob_token_ids: Sequence[int] = option(
        (), ListOf(Integer(0), 100), "Token ids whose log-probs are also returned at each position."
    )
    logprobs_mode: str = option(
        "raw",
        Choice("raw", "processed", "normalized"),
        "Which log-probs are returned for generated tokens. raw gives the model's own, processed gives them after "
        "biases, bans, penalties and temperature, and normalized also after top-k, top-p and min-p.",
    )
    return_entropy: bool = option(False, Flag(), "Return the entropy, in nats, at each position that has log-probs.")
    return_num_nans: bool = option(
        False, Flag(), "Return the number of NaN logits at each position that has log-probs."
    )
    return_context_logits: bool = option(False, Flag(), "Return the logits after each prompt token.")
    return_generation_logits: bool = option(False, Flag(), "Return the model's logits for each generated token.")
    return_hidden_states: bool = option(
        False, Flag(), "Return the last layer's normalized hidden state from which each token was generated."
    )

    draft_token_ids: Sequence[int] = option(
        (), _TOKEN_IDS, "The caller's own draft of the output's first tokens, which is verified in one step."
    )
    draft_logits: Any = option(
        None,
        Matrix(),
        "The logits from which each of draft_token_ids was sampled, with this request's sampling options.",
    )
    draft_acceptance_threshold: float | None = option(
        None,
        _FRACTION,
        "Accept a draft token if its probability is at least this fraction of the one that its proposer gave it. "
        "This skews the output distribution.",
    )
    num_draft_tokens: int | None = option(
        None, Integer(0), "Lower the engine's max_draft_tokens to this value for this request."
    )
    lookahead_window_size: int | None = option(
        None, Integer(1), "The number of future positions that lookahead decoding guesses. The default is the engine's."
    )
    lookahead_ngram_size: int | None = option(
        None, Integer(2), "The length of the n-grams that lookahead decoding collects. The default is the engine's."
    )
    lookahead_verification_set_size: int | None = option(
        None,
        Integer(1),
        "The number of n-grams that lookahead decoding verifies in a step. The default is the engine's.",
    )
    stop_after_draft: bool = option(
        False, Flag(), "End the output one token after the accepted part of draft_token_ids."
    )

    priority: int = option(
        0,
        Integer(-(2**63), 2**63 - 1),
        "A request with a lower value starts sooner, and may preempt one with a higher value.",
    )
    timeout: float | None = option(
        None,
        SECONDS,
        "The number of seconds after reaching the engine at which the request is aborted. The default is the "
        "engine's request_timeout.",
    )
    return_metrics: bool = option(
        False, Flag(), "Send the request_metrics output tensor. In Python, results always have their metrics."
    )

    no_logs: bool = option(False, Flag(), "Keep the request out of the request log and the dumps.")
    no_metrics: bool = option(
        False, Flag(), "Keep the request out of its model's metrics. The engine's totals still count it."
    )
    labels: Mapping[str, str] | None = option(
        None, JsonObject(), "Values for some of the custom metric labels that the engine's `metric_labels` declares."
    )
    traceparent: str | None = option(
        None, Text(512), "The W3C `traceparent` header. A request that has one is traced with OpenTelemetry."
    )
    tracestate: str | None = option(
        None, Text(4096), "The W3C `tracestate` header, which is passed on with `traceparent`."
    )

    cache_salt: str | None = option(
        None,
        Text(1024),
        "Only requests with the same salt share cached KV blocks, on the device, in host memory or in storage.",
    )
    retention_ranges: Sequence[Mapping[str, Any]] = option(
        (),
        InJson(ListOf(JsonObject(), 64)),
        "Eviction priorities for the KV blocks of ranges of the prompt. Each range has start, end, priority and "
        "duration_ms.",
    )
    decode_retention_priority: int | None = option(
        None,
        Integer(0, 100),
        "The eviction priority of the output's KV blocks. Blocks with a higher priority stay cached longer.",
    )
    decode_retention_duration_ms: int | None = option(
        None,
        Integer(0),
        "The number of milliseconds for which decode_retention_priority holds. By default, it never expires.",
    )

    lora_name: str | None = option(
        None,
        Text(256),
        "The name of the LoRA adapter to apply, out of the engine's `lora`, or its path in `lora_folders`.",
    )
    lora_task_id: int | None = option(
        None,
        Integer(0, 2**64 - 1),
        "The client's own number for a LoRA adapter that it sends as lora_weights and lora_config.",
    )
    lora_weights: Any = option(
        None,
        FiniteMatrix(),
        "The weights of the adapter lora_task_id, which its first request must send. Each row holds A, then B, then "
        "zeros.",
    )
    lora_config: Sequence[Sequence[int]] = option(
        (),
        InJson(ListOf(ListOf(Integer(0), 3), 2**16)),
        "The module id, the layer and the rank of each row of lora_weights.",
    )

    prompt_embedding_table: Any = option(
        None,
        FiniteMatrix(),
        "Embeddings for prompt tuning. In the prompt, the token id vocabulary size + i stands for row i.",
    )
    prompt_embeds: Any = option(None, FiniteMatrix(), "The whole prompt as embeddings, with a row for each token.")
    images: Sequence[str | bytes] = option(
        (), ListOf(Content(), 256), "The images of the prompt, one for each of its image tokens."
    )
    videos: Sequence[str | bytes] = option(
        (), ListOf(Content(), 256), "The video files of the prompt, one for each of its video tokens."
    )
    audio: Sequence[str | bytes] = option(
        (),
        ListOf(Content(), 256),
        "The audio files of the prompt, one for each of its audio tokens, or the one file that Whisper transcribes.",
    )
    mm_processor_kwargs: Mapping[str, Any] | None = option(
        None, JsonObject(), "Arguments for the checkpoint's processor, such as max_pixels, do_image_splitting or fps."
    )
    mrope_cos_sin: Any = option(
        None,
        FiniteMatrix(),
        "For a client that encodes images itself: for each prompt token, multimodal RoPE's cosines and then its sines.",
    )
    mrope_position_delta: int = option(
        0, Integer(-(2**31), 2**31), "With mrope_cos_sin, each generated token lies at its index plus this value."
    )
    language: str | None = option(
        None, Text(64), "The language that is spoken in audio, as a code or a name. By default, Whisper detects it."
    )
    translate: bool | None = option(None, Flag(), "Have Whisper translate the audio into English.")
    return_timestamps: bool | None = option(
        None, Flag(), "Return Whisper's transcript in segments with times. Audio of over 30 seconds always has them."
    )
    transcript_prompt: str | None = option(
        None, Text(may_be_empty=True), "Text that Whisper takes to precede the audio, such as names to spell."
    )
    decoder_prompt: str | Sequence[int] | None = option(
        None, TextOrIds(), "The start of an encoder-decoder model's output."
    )
    encoder_input_features: Any = option(
        None, FiniteMatrix(), "Whisper's input, as a log-mel spectrogram with either the frames or the mel bins first."
    )
    return_encoder_output: bool = option(False, Flag(), "Return the output of an encoder-decoder model's encoder.")
    return_routed_experts: bool = option(False, Flag(), "Return the experts to which a MoE model routed each token.")

    embed: bool = option(
        False, Flag(), "Return an embedding of the prompt and generate nothing. An encoder-only model always does."
    )
    dimensions: int | None = option(
        None, Integer(1), "Keep only this many of the embedding's first values, before it is normalized."
    )
    normalize: bool | None = option(
        None,
        Flag(),
        "Scale the embedding to length 1, or put a classifier's scores through a sigmoid. By default, the checkpoint "
        "decides.",
    )
    text_pair: str | None = option(
        None, Text(may_be_empty=True), "The second text for a cross-encoder, which scores it together with the prompt."
    )
    prompt_name: str | None = option(
        None,
        Text(256),
        "The name of the checkpoint's prompt that precedes the text to embed, such as query. By default, the "
        "checkpoint decides.",
    )
    token_type_ids: Sequence[int] = option(
        (), ListOf(Integer(0), 2**20), "The token type of each token id of the prompt. By default, all are 0."
    )
    truncate: bool = option(False, Flag(), "Truncate a text that is too long to embed, instead of refusing it.")
    aggregation_strategy: str = option(
        "none",
        Choice("none", "simple"),
        "With simple, a token classifier joins the neighboring tokens of an entity, as transformers' pipeline does.",
    )

    open_session: bool = option(
        False, Flag(), "Open a session. This request is its first turn, unless it has no prompt."
    )
    session_id: str | None = option(None, Text(256), "The id of the session that this request continues.")
    continue_from: int | None = option(
        None,
        Integer(0),
        "The turn of the session to continue from, or 0 for its start. The default is the latest turn.",
    )
    session_offset: int | None = option(
        None,
        Integer(0),
        "Keep only this many tokens of the session's history up to the end of the turn that is continued.",
    )
    drop_previous_output: bool = option(
        False, Flag(), "Leave the output of the turn that is continued out of the session's history."
    )
    session_replace: bool = option(
        False,
        Flag(),
        "Abort and forget the turns that follow continue_from. Without continue_from, replace the latest turn.",
    )
    close_session: bool = option(False, Flag(), "Close the session after this request, which then needs no prompt.")

    data_parallel_rank: int | None = option(
        None, Integer(0), "The index of the replica that must run the request. By default, the router chooses."
    )
    routing_key: str | None = option(None, Text(1024), "Requests with the same key go to the same replica.")
    kv_transfer_params: Mapping[str, Any] | None = option(
        None,
        JsonObject(),
        "For disaggregated serving. With do_remote_decode, the engine runs the prefill for a peer. The request to "
        "that peer passes the kv_transfer_params that the first one returned.",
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
    """Any value of the caller's. Every response to the request carries it."""
