"""The cases of an encoder-decoder, which reads either text or a spectrogram."""

import functools
from typing import Any

import torch
import transformers

from headrace.api.result import Result
from headrace.checking import samples
from headrace.checking.cases import (
    GREEDY_OPTIONS,
    LOGITS_OPTIONS,
    Case,
    Difference,
    Suite,
    greedy_difference,
    logits_difference,
)
from headrace.checking.subject import Subject

_DEFAULT_LENGTH = 400


def encoder_decoder_suite(subject: Subject, asked_length: int | None) -> Suite:
    encoder = subject.spec.encoder
    assert encoder is not None
    encoder_inputs: dict[str, Any]
    if encoder.mel_bins:
        auto_class: Any = transformers.AutoModelForSpeechSeq2Seq
        encoder_inputs = {"audio": samples.spectrogram(encoder.mel_bins, 2 * encoder.max_positions)}
    else:
        auto_class = transformers.AutoModelForSeq2SeqLM
        length = min(asked_length or _DEFAULT_LENGTH, subject.context_length - 1)
        if subject.has_tokenizer:
            encoder_inputs = {"short prompt": samples.SENTENCE, "mixed scripts": samples.MIXED_TEXT}
        else:
            encoder_inputs = {"short prompt": subject.long_prompt(min(length, 9))}
        encoder_inputs[f"{length} tokens"] = subject.long_prompt(length)

    cases = []
    for name, encoder_input in encoder_inputs.items():
        prompt = [] if encoder.mel_bins else encoder_input
        features = {"encoder_input_features": encoder_input} if encoder.mel_bins else {}
        compare = functools.partial(_compare, subject, encoder_input)
        cases.append(Case(name, prompt, {**LOGITS_OPTIONS, **features}, compare, is_essential=True))
        if len(cases) == 1:
            compare = functools.partial(_compare_greedy, subject, encoder_input)
            cases.append(Case("generation config", prompt, {**GREEDY_OPTIONS, **features}, compare, needs_float32=True))
    return Suite("transformers", functools.partial(subject.load, auto_class), cases)


def _library_inputs(subject: Subject, encoder_input: Any) -> dict[str, torch.Tensor]:
    if isinstance(encoder_input, str):
        encoder_input = subject.tokenizer(encoder_input)["input_ids"]
    if isinstance(encoder_input, list):
        return {
            "input_ids": torch.tensor([encoder_input]),
            "attention_mask": torch.ones(1, len(encoder_input), dtype=torch.long),
        }
    return {"input_features": torch.from_numpy(encoder_input)[None]}


def _compare(subject: Subject, encoder_input: Any, model: Any, result: Result) -> Difference:
    decoder_ids = torch.tensor([result.token_ids[:-1]])
    return logits_difference(
        result, model(**_library_inputs(subject, encoder_input), decoder_input_ids=decoder_ids).logits[0]
    )


def _compare_greedy(subject: Subject, encoder_input: Any, model: Any, result: Result) -> Difference:
    return greedy_difference(model, subject.tokenizer, result, **_library_inputs(subject, encoder_input))
