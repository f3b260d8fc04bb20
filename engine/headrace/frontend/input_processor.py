"""The work before the engine that every front end shares: checking a request, and making a job of it."""

import dataclasses
from typing import Any

from headrace.adapters.tensors import resolve_adapter
from headrace.api.chat_formats import Phase
from headrace.api.request import Request, SamplingConfig
from headrace.api.result import Completion
from headrace.base.errors import RequestError
from headrace.base.tenants import ANONYMOUS, Tenant
from headrace.frontend import features
from headrace.frontend.defaults import resolve_sampling, resolve_stopping
from headrace.frontend.inputs import resolve_inputs
from headrace.frontend.kv_transfer import resolve_transfer
from headrace.frontend.observability import resolve_observing
from headrace.frontend.output_collector import OutputCollector, OutputOptions
from headrace.frontend.output_size import fitting_max_tokens
from headrace.frontend.prompts import PromptEncoder
from headrace.frontend.retention import resolve_retention
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import DetokenizerParams, EngineRequest, RoutingParams, StopParams
from headrace.text.chat.messages import as_mappings, is_chat
from headrace.text.chat.replies import ReplyPlan, plan_reply
from headrace.text.vocabulary import ByteStream, Vocabulary

_ID_OPTIONS = (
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
        self.encoder = PromptEncoder(model)
        self._pieces = Vocabulary(self.encoder.tokenizer) if self.encoder.tokenizer else None

    def prepare(
        self,
        request_id: int,
        request: Request,
        prompt_name: str = "prompt",
        label: str | None = None,
        tenant: Tenant = ANONYMOUS,
    ) -> OutputCollector:
        """Raises `RequestError` for anything that the engine could not serve. `label` is the client's own id."""
        config, model, vocabulary = request.sampling_config, self.model, self._pieces
        features.check_combinations(config, request.streaming)
        given = as_mappings(request.prompt)
        inputs = resolve_inputs(given, config, self.encoder, prompt_name)
        prompt = inputs.prompt
        shared: dict[str, Any] = {
            "priority": config.priority,
            "timeout": config.timeout or model.request_timeout,
            "tenant": tenant,
            "cache_salt": tenant.salted(config.cache_salt),
            "lora": resolve_adapter(config, model, tenant),
            "prompt_embeddings": inputs.table,
            "images": inputs.images,
            "observability": resolve_observing(str(request_id) if label is None else label, config, model),
            "routing": RoutingParams(config.data_parallel_rank, config.routing_key),
        }
        if config.data_parallel_rank and not model.is_routed:
            raise RequestError(f"data_parallel_rank is {config.data_parallel_rank}, but the only replica is 0")
        if inputs.pooling is not None:
            return OutputCollector(
                EngineRequest(request_id, prompt, StopParams(0), pooling=inputs.pooling, **shared),
                OutputOptions(),
                None,
            )
        self._check_words(config)

        reply = self._plan_reply(given, prompt, config)
        pool_room = features.room_for_sequences(config, model, len(prompt))
        stopping = resolve_stopping(config, model, len(prompt), pool_room, inputs.script)
        max_tokens = fitting_max_tokens(config, model, len(prompt), stopping.max_tokens)
        if max_tokens < stopping.max_tokens:
            stopping = dataclasses.replace(stopping, max_tokens=max_tokens)
        if reply and reply.tools and reply.tools.is_forced:
            # Such a reply has no text for a stop string to end, and a match inside the call would break it.
            stopping = dataclasses.replace(stopping, strings=())
        exports_kv, ticket = resolve_transfer(config, model)
        engine_request = EngineRequest(
            request_id,
            prompt,
            dataclasses.replace(stopping, max_tokens=min(stopping.max_tokens, 1)) if exports_kv else stopping,
            resolve_sampling(config, model),
            self._rendering(config, prompt, stopping, reply),
            features.resolve_guidance(config, model, reply, inputs.script),
            features.resolve_scoring(config, model, len(prompt)),
            features.num_sequences(config),
            features.resolve_beams(config, request.streaming),
            features.resolve_draft(config, model),
            *features.resolve_speculation(config, model),
            retention=resolve_retention(config, model, len(prompt)),
            session=inputs.session,
            encoder_input=inputs.source,
            exports_kv=exports_kv,
            ticket=ticket,
            **shared,
        )
        echo = Completion(0, prompt, self._prompt_text(request, prompt)) if config.echo else None
        delivery = OutputOptions(
            request.streaming, config.return_all_generated_tokens, config.num_returned, echo, reply
        )
        return OutputCollector(engine_request, delivery, vocabulary)

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        if self._pieces is None:
            return ""
        stream = ByteStream(self._pieces, DetokenizerParams(skip_special_tokens, starts_text=True))
        return b"".join(map(stream.step, token_ids)).decode(errors="replace")

    def _plan_reply(self, given: Any, prompt: list[int], config: SamplingConfig) -> ReplyPlan | None:
        if is_chat(given) and self.encoder.chats and self._pieces:
            return plan_reply(given, prompt, config, self.encoder.chats, self._pieces)
        for name in ("reasoning_format", "thinking_token_budget"):
            if getattr(config, name) is not None:
                raise RequestError(f"{name} applies to messages, and this request has none")
        return None

    def _rendering(
        self, config: SamplingConfig, prompt: list[int], stopping: StopParams, reply: ReplyPlan | None
    ) -> DetokenizerParams:
        vocabulary = self._pieces
        kept_ids = reply.marker_ids if reply else frozenset()
        starts_text = False
        stop_string_ids: frozenset[int] = frozenset()
        if vocabulary is not None and config.skip_special_tokens:
            starts_text = vocabulary.special_ids.issuperset(prompt) and not config.session_id
            if stopping.strings:
                stop_string_ids = vocabulary.special_ids_in(*stopping.strings) - kept_ids
        return DetokenizerParams(
            config.skip_special_tokens,
            starts_text,
            kept_ids,
            stop_string_ids,
            reply.reasoning if reply else None,
            reply.phase if reply else Phase.ANSWER,
        )

    def _check_words(self, config: SamplingConfig) -> None:
        for name in _ID_OPTIONS:
            token_ids = getattr(config, name)
            if token_ids and max(token_ids) >= self.model.vocab_size:
                self.encoder.check_ids(list(token_ids), name)
        if (config.end_id or 0) >= self.model.vocab_size:
            raise RequestError(f"end_id is {config.end_id}; it must be from -1 to {self.model.vocab_size - 1}")
        for name in ("stop_token_sequences", "bad_token_sequences"):
            runs = getattr(config, name)
            if any(max(run, default=0) >= self.model.vocab_size for run in runs):
                self.encoder.check_ids([token_id for run in runs for token_id in run], name)
        for name in ("stop", "bad_words", "structured_outputs"):
            if getattr(config, name) and self._pieces is None:
                raise RequestError(f"{name} needs a tokenizer, and this model has none; use token ids")

    def _prompt_text(self, request: Request, prompt: list[int]) -> str:
        if isinstance(request.prompt, str) and self.model.encoder is None:
            return request.prompt
        return self.decode(prompt, request.sampling_config.skip_special_tokens)
