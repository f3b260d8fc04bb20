"""Validates and tokenizes a `Request` into an `EngineRequest`. Every frontend does this before it calls the engine."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from headrace.adapters.tensors import resolve_adapter
from headrace.api.chat_formats import Phase
from headrace.api.request import Prompt, Request, SamplingConfig
from headrace.api.result import Completion
from headrace.base.errors import RequestError
from headrace.base.tenants import ANONYMOUS, Tenant
from headrace.frontend import features
from headrace.frontend.defaults import resolve_sampling, resolve_stopping
from headrace.frontend.inputs import Inputs, resolve_inputs
from headrace.frontend.kv_transfer import resolve_kv_transfer
from headrace.frontend.media import processor_options
from headrace.frontend.output_collector import OutputCollector, OutputOptions
from headrace.frontend.output_size import fitting_max_tokens
from headrace.frontend.prompts import MIN_COUNTED_TOKENS, PromptEncoder
from headrace.frontend.recordings import without_applied_keys
from headrace.frontend.retention import resolve_retention
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import DetokenizerParams, EngineRequest, RoutingParams, StopParams
from headrace.text.chat.messages import as_mappings, is_chat
from headrace.text.chat.replies import ReplyPlan, plan_reply, reasoning_format_of
from headrace.text.vocabulary import ByteStream, Vocabulary

_TOKEN_ID_OPTIONS = (
    "stop_token_ids",
    "top_p_reset_ids",
    "logit_bias",
    "allowed_token_ids",
    "logprob_token_ids",
    "draft_token_ids",
)


class InputProcessor:
    def __init__(self, model: ModelInfo) -> None:
        self.model = model
        self.prompt_encoder = PromptEncoder(model)
        self._vocabulary = Vocabulary(self.prompt_encoder.tokenizer) if self.prompt_encoder.tokenizer else None
        self._by_adapter: dict[str, InputProcessor] = {}
        """The processors of the adapters that have a vocabulary of their own."""
        if model.adapters:
            without_vocabularies = dataclasses.replace(model.adapters, vocabularies={})
            for name in model.adapters.vocabularies:
                own_model = dataclasses.replace(model.for_adapter(name), adapters=without_vocabularies)
                self._by_adapter[name] = InputProcessor(own_model)

    def prepare(
        self,
        request_id: int,
        request: Request,
        prompt_name: str = "prompt",
        label: str | None = None,
        tenant: Tenant = ANONYMOUS,
    ) -> OutputCollector:
        """Returns the collector for a request's outputs, whose `request` is the one to send to the engine.

        `prompt_name` is what the client calls the prompt, and `label` is the client's own id for the request.
        Raises `RequestError` for anything that the engine could not serve.
        """
        config = request.sampling_config
        if own := self._by_adapter.get(config.lora_name or str(config.lora_task_id)):
            return own.prepare(request_id, request, prompt_name, label, tenant)
        features.check_combinations(config, request.streaming)
        prompt = as_mappings(request.prompt)
        inputs = resolve_inputs(prompt, config, self.prompt_encoder, prompt_name)
        engine_request = self._base_request(request_id, inputs, config, label, tenant)
        if inputs.pooling is not None:
            return OutputCollector(engine_request, OutputOptions(labeler=inputs.labeler), None)

        self._check_token_options(config)
        reply = self._plan_reply(prompt, inputs.token_ids, config)
        engine_request = self._with_generation(engine_request, request, inputs, reply)
        echo = None
        if config.echo:
            echo = Completion(0, inputs.token_ids, self._prompt_text(request, inputs.token_ids))
        options = OutputOptions(
            streaming=request.streaming,
            cumulative=config.return_all_generated_tokens,
            num_returned=config.num_returned,
            echo=echo,
            reply=reply,
        )
        return OutputCollector(engine_request, options, self._vocabulary)

    @functools.cached_property
    def has_reasoning(self) -> bool:
        """Whether the model's default chat template marks reasoning in a known way."""
        chats = self.prompt_encoder.chats
        try:
            return chats is not None and reasoning_format_of(SamplingConfig(), chats, None) is not None
        except RequestError:
            return False

    def tokenize(self, prompt: Prompt, config: SamplingConfig, name: str) -> list[int]:
        return self.prompt_encoder.count(prompt, config, name)

    def spellings(self, token_ids: list[int]) -> list[str | None]:
        """Returns the tokens as the vocabulary spells them."""
        assert self.prompt_encoder.tokenizer is not None
        return list(map(self.prompt_encoder.tokenizer.id_to_token, token_ids))

    def detokenize(self, token_ids: Sequence[Any], skip_special_tokens: bool, name: str) -> str:
        """Unlike `decode`, it takes a client's ids."""
        if self._vocabulary is None:
            raise RequestError(f"{name} needs a tokenizer to become text, and this model has none")
        limit = max(MIN_COUNTED_TOKENS, 2 * self.model.max_prompt_len)
        if len(token_ids) > limit:
            raise RequestError(f"{name} has {len(token_ids)} tokens; the limit is {limit} (for detokenizing)")
        return self.decode(self.prompt_encoder.check_ids(token_ids, name), skip_special_tokens)

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        if self._vocabulary is None:
            return ""
        stream = ByteStream(self._vocabulary, DetokenizerParams(skip_special_tokens, starts_text=True))
        return b"".join(map(stream.step, token_ids)).decode(errors="replace")

    def _base_request(
        self, request_id: int, inputs: Inputs, config: SamplingConfig, label: str | None, tenant: Tenant
    ) -> EngineRequest:
        """Returns a request that generates nothing. For an embedding or a classification, it is complete."""
        model = self.model
        lora = resolve_adapter(config, model, tenant)
        observability = features.resolve_observability(str(request_id) if label is None else label, config, model)
        if config.data_parallel_rank and not model.is_routed:
            raise RequestError(f"data_parallel_rank is {config.data_parallel_rank}, but the only replica is 0")
        return EngineRequest(
            id=request_id,
            prompt_token_ids=inputs.token_ids,
            stopping=StopParams(max_tokens=0),
            priority=config.priority,
            timeout=config.timeout or model.request_timeout,
            cache_salt=tenant.salted(config.cache_salt),
            session=inputs.session,
            lora=lora,
            prompt_embeddings=inputs.prompt_embeddings,
            media=inputs.media,
            processor_options=processor_options(config),
            mrope_positions=inputs.mrope_positions,
            encoder_input=inputs.encoder_input,
            pooling=inputs.pooling,
            observability=observability,
            routing=RoutingParams(config.data_parallel_rank, config.routing_key),
            tenant=tenant,
        )

    def _with_generation(
        self, base: EngineRequest, request: Request, inputs: Inputs, reply: ReplyPlan | None
    ) -> EngineRequest:
        config = request.sampling_config
        model = without_applied_keys(self.model) if base.recording else self.model
        prompt_length = len(inputs.token_ids)
        stopping = self._stop_params(config, inputs, reply)
        exports_kv, ticket = resolve_kv_transfer(config, model)
        if exports_kv:
            # This engine only runs the prefill, and a peer generates the output.
            stopping = dataclasses.replace(stopping, max_tokens=min(stopping.max_tokens, 1))
        max_draft_tokens, lookahead = features.resolve_speculation(config, model)
        return dataclasses.replace(
            base,
            stopping=stopping,
            sampling=resolve_sampling(config, model),
            detokenizer=self._detokenizer_params(config, inputs.token_ids, stopping, reply),
            logits_params=features.resolve_logits_params(config, model, reply, inputs.constraints),
            logprobs=features.resolve_logprobs(config, model, prompt_length),
            num_sequences=features.num_sequences(config),
            beam_search=features.resolve_beam_search(config, request.streaming),
            draft=features.resolve_draft(config, model),
            max_draft_tokens=max_draft_tokens,
            lookahead=lookahead,
            retention=resolve_retention(config, model, prompt_length),
            exports_kv=exports_kv,
            kv_ticket=ticket,
        )

    def _stop_params(self, config: SamplingConfig, inputs: Inputs, reply: ReplyPlan | None) -> StopParams:
        prompt_length = len(inputs.token_ids)
        kv_cache_room = features.room_for_sequences(config, self.model, prompt_length)
        if inputs.mrope_positions is not None:
            kv_cache_room = min(kv_cache_room, self.model.max_model_len - prompt_length - inputs.mrope_positions.delta)
        stopping = resolve_stopping(config, self.model, prompt_length, kv_cache_room, inputs.constraints)
        max_tokens = fitting_max_tokens(config, self.model, prompt_length, stopping.max_tokens)
        if max_tokens < stopping.max_tokens:
            stopping = dataclasses.replace(stopping, max_tokens=max_tokens)
        if reply and reply.tools and reply.tools.is_forced:
            # A forced tool call has no text for a stop string to end, and a match inside the call would break it.
            stopping = dataclasses.replace(stopping, strings=())
        return stopping

    def _plan_reply(self, messages: Any, prompt: list[int], config: SamplingConfig) -> ReplyPlan | None:
        if is_chat(messages) and self.prompt_encoder.chats and self._vocabulary:
            return plan_reply(messages, prompt, config, self.prompt_encoder.chats, self._vocabulary)
        for name in ("reasoning_format", "thinking_token_budget"):
            if getattr(config, name) is not None:
                raise RequestError(f"{name} applies to messages, and this request has none")
        return None

    def _detokenizer_params(
        self, config: SamplingConfig, prompt: list[int], stopping: StopParams, reply: ReplyPlan | None
    ) -> DetokenizerParams:
        vocabulary = self._vocabulary
        kept_ids = reply.marker_ids if reply else frozenset()
        starts_text = False
        stop_string_ids: frozenset[int] = frozenset()
        if vocabulary is not None and config.skip_special_tokens:
            starts_text = vocabulary.special_ids.issuperset(prompt) and not config.session_id
            if stopping.strings:
                stop_string_ids = vocabulary.special_ids_in(*stopping.strings) - kept_ids
        return DetokenizerParams(
            skip_special_tokens=config.skip_special_tokens,
            starts_text=starts_text,
            kept_ids=kept_ids,
            stop_string_ids=stop_string_ids,
            reasoning=reply.reasoning if reply else None,
            phase=reply.phase if reply else Phase.ANSWER,
        )

    def _check_token_options(self, config: SamplingConfig) -> None:
        for name in _TOKEN_ID_OPTIONS:
            token_ids = getattr(config, name)
            if token_ids and max(token_ids) >= self.model.vocab_size:
                self.prompt_encoder.check_ids(list(token_ids), name)
        if (config.end_id or 0) >= self.model.vocab_size:
            raise RequestError(f"end_id is {config.end_id}; it must be from -1 to {self.model.vocab_size - 1}")
        for name in ("stop_token_sequences", "bad_token_sequences"):
            sequences = getattr(config, name)
            if any(max(sequence, default=0) >= self.model.vocab_size for sequence in sequences):
                self.prompt_encoder.check_ids([token_id for sequence in sequences for token_id in sequence], name)
        for name in ("stop", "bad_words", "structured_outputs"):
            if getattr(config, name) and self._vocabulary is None:
                raise RequestError(f"{name} needs a tokenizer, and this model has none; use token ids")

    def _prompt_text(self, request: Request, prompt: list[int]) -> str:
        if isinstance(request.prompt, str) and self.model.encoder is None:
            return request.prompt
        return self.decode(prompt, request.sampling_config.skip_special_tokens)
