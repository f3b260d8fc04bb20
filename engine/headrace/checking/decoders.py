"""The cases of a causal language model: text, a long prompt, chats, tools, an image and its generation config."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from headrace.api.result import Result
from headrace.checking import samples
from headrace.checking.cases import (
    GREEDY_OPTIONS,
    LOGITS_OPTIONS,
    NEW_TOKENS,
    Case,
    Difference,
    MismatchError,
    Suite,
    echoed_prompt,
    greedy_difference,
    logits_difference,
    new_tokens,
    require_same_ids,
)
from headrace.checking.subject import Subject

_DEFAULT_LENGTH = 1024
_PAST_WINDOW = 96
# Eager attention takes memory by the square of the length, so a wider window is exceeded only if the user asks.
_WIDEST_WINDOW = 8192


def long_prompt_length(subject: Subject, asked: int | None) -> int:
    """Returns a prompt length that exceeds the model's attention windows, as far as its context allows."""
    limit = subject.context_length
    max_window = subject.config.max_attention_window
    if max_window:
        limit = min(limit, max_window if isinstance(max_window, int) else min(max_window))
    lengths = [window + _PAST_WINDOW for window in subject.windows if window <= _WIDEST_WINDOW and window < limit]
    return max(min(asked or max([_DEFAULT_LENGTH, *lengths]), limit - NEW_TOKENS), 1)


def decoder_suite(subject: Subject, asked_length: int | None) -> Suite:
    length = long_prompt_length(subject, asked_length)
    long_prompt = subject.long_prompt(length)
    short_prompt = samples.SENTENCE if subject.has_tokenizer else subject.long_prompt(min(length, 9))
    compare = functools.partial(_compare, subject)
    cases = [Case("short prompt", short_prompt, LOGITS_OPTIONS, functools.partial(compare, short_prompt))]
    if subject.has_tokenizer:
        cases.append(
            Case("mixed scripts", samples.MIXED_TEXT, LOGITS_OPTIONS, functools.partial(compare, samples.MIXED_TEXT))
        )
    compare_long = functools.partial(compare, long_prompt)
    cases.append(Case(f"{length} tokens", long_prompt, LOGITS_OPTIONS, compare_long, is_essential=True))
    if subject.config.prefix_caching:
        cases.append(Case(f"{length} tokens, cached", long_prompt, LOGITS_OPTIONS, compare_long, runs_last=True))
    cases += _chat_cases(subject)
    compare_greedy = functools.partial(_compare_greedy, subject)
    cases.append(Case("generation config", short_prompt, GREEDY_OPTIONS, compare_greedy, needs_float32=True))
    if not subject.has_modules:
        compare_state = functools.partial(_compare_last_state, subject, short_prompt)
        cases.append(Case("embedding", short_prompt, {"embed": True}, compare_state, needs_float32=True))

    has_towers = subject.spec.towers is not None
    auto_class = transformers.AutoModelForMultimodalLM if has_towers else transformers.AutoModelForCausalLM
    return Suite("transformers", functools.partial(subject.load, auto_class), cases, list(_notes(subject, length)))


def _notes(subject: Subject, length: int) -> Iterator[str]:
    if subject.config.max_attention_window:
        yield "max_attention_window changes answers on purpose, so the long prompt stays within it."
        return
    for window in sorted(subject.windows):
        if length <= window < subject.context_length - NEW_TOKENS:
            yield f"The long prompt does not pass the model's window of {window} tokens; see --prompt-tokens."


def _chat_cases(subject: Subject) -> Iterator[Case]:
    if subject.chat_template() is None:
        return
    chats: dict[str, tuple[list[Any], Any]] = {"chat": (samples.CHAT, None), "system": (samples.SYSTEM_CHAT, None)}
    if "tools" in str(subject.chat_template(samples.TOOLS)):
        chats["tools"] = (samples.TOOL_QUESTION, samples.TOOLS)
        chats["tool result"] = (samples.TOOL_CHAT, samples.TOOLS)
    for name, (messages, tools) in chats.items():
        options = {**LOGITS_OPTIONS, "tools": tools or ()}
        yield Case(name, messages, options, functools.partial(_compare_chat, subject, messages, tools))
    if subject.has_processor and hasattr(subject.processor, "image_processor"):
        options = {**LOGITS_OPTIONS, "images": [samples.as_png(samples.picture())]}
        yield Case("image", samples.image_chat(), options, functools.partial(_compare_image, subject))


def _compare(subject: Subject, prompt: str | list[int], model: Any, result: Result) -> Difference:
    token_ids = subject.tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt
    require_same_ids(echoed_prompt(result), token_ids)
    return logits_difference(result, _logits(model, token_ids, result))


def _compare_chat(subject: Subject, messages: list[Any], tools: Any, model: Any, result: Result) -> Difference:
    if subject.has_processor:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    token_ids = _chat_inputs(subject, messages, tools)["input_ids"][0].tolist()
    return _compare(subject, token_ids, model, result)


def _compare_image(subject: Subject, model: Any, result: Result) -> Difference:
    inputs = _chat_inputs(subject, samples.image_chat(image=samples.picture()), None)
    token_ids = inputs["input_ids"][0].tolist()
    if result.num_input_tokens != len(token_ids):
        raise MismatchError(f"the prompt has {result.num_input_tokens} tokens, and the library's has {len(token_ids)}")
    others = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
    for name in others.keys() & {"token_type_ids", "mm_token_type_ids"}:
        others[name] = torch.nn.functional.pad(others[name], (0, len(new_tokens(result)) - 1))
    return logits_difference(result, _logits(model, token_ids, result, **others))


def _compare_greedy(subject: Subject, model: Any, result: Result) -> Difference:
    token_ids = torch.tensor([echoed_prompt(result)])
    mask = torch.ones_like(token_ids)
    return greedy_difference(model, subject.tokenizer, result, input_ids=token_ids, attention_mask=mask)


def _compare_last_state(subject: Subject, prompt: str | list[int], model: Any, result: Result) -> Difference:
    token_ids = subject.tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt
    state = model(input_ids=torch.tensor([token_ids]), use_cache=False, output_hidden_states=True).hidden_states[-1]
    return Difference.between(result.embedding, torch.nn.functional.normalize(state[0, -1], dim=0))


def _chat_inputs(subject: Subject, messages: list[Any], tools: Any) -> Any:
    templater = subject.processor if subject.has_processor else subject.tokenizer
    return templater.apply_chat_template(
        messages,
        tools=tools,
        chat_template=subject.chat_template(tools),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


def _logits(model: Any, prompt: list[int], result: Result, **inputs: Any) -> Any:
    """The library reads the prompt and Headrace's output in one pass, with no cache."""
    generated = new_tokens(result)
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = len(generated)
    return model(input_ids=torch.tensor([prompt + generated[:-1]]), use_cache=False, **inputs).logits[0]
