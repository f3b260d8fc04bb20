"""The cases of an encoder-decoder, which reads either text or a spectrogram."""

import functools
from typing import Any

import torch
import transformers

from headrace.api.result import Result
from headrace.checking import samples
from headrace.checking.cases import GREEDY, SCORED, Case, Difference, Suite, greedy_difference, logits_difference
from headrace.checking.subject import Subject

_DEFAULT_LENGTH = 400


def encoder_decoder_suite(subject: Subject, asked_length: int | None) -> Suite:
    encoder = subject.spec.encoder
    assert encoder is not None
    sources: dict[str, Any]
    if encoder.mel_bins:
        auto_class: Any = transformers.AutoModelForSpeechSeq2Seq
        sources = {"audio": samples.spectrogram(encoder.mel_bins, 2 * encoder.max_positions)}
    else:
        auto_class = transformers.AutoModelForSeq2SeqLM
        length = min(asked_length or _DEFAULT_LENGTH, subject.context_length - 1)
        if subject.has_tokenizer:
            sources = {"short prompt": samples.SENTENCE, "mixed scripts": samples.MIXED_TEXT}
        else:
            sources = {"short prompt": subject.long_prompt(min(length, 9))}
        sources[f"{length} tokens"] = subject.long_prompt(length)

    cases = []
    for name, source in sources.items():
        prompt = [] if encoder.mel_bins else source
        features = {"encoder_input_features": source} if encoder.mel_bins else {}
        compare = functools.partial(_compare, subject, source)
        cases.append(Case(name, prompt, {**SCORED, **features}, compare, is_essential=True))
        if len(cases) == 1:
            compare = functools.partial(_compare_greedy, subject, source)
            cases.append(Case("generation config", prompt, {**GREEDY, **features}, compare, needs_float32=True))
    return Suite("transformers", functools.partial(subject.load, auto_class), cases)


def _encoder_inputs(subject: Subject, source: Any) -> dict[str, torch.Tensor]:
    if isinstance(source, str):
        source = subject.tokenizer(source)["input_ids"]
    if isinstance(source, list):
        return {"input_ids": torch.tensor([source]), "attention_mask": torch.ones(1, len(source), dtype=torch.long)}
    return {"input_features": torch.from_numpy(source)[None]}


def _compare(subject: Subject, source: Any, model: Any, result: Result) -> Difference:
    decoder_ids = torch.tensor([result.token_ids[:-1]])
    return logits_difference(result, model(**_encoder_inputs(subject, source), decoder_input_ids=decoder_ids).logits[0])


def _compare_greedy(subject: Subject, source: Any, model: Any, result: Result) -> Difference:
    return greedy_difference(model, subject.tokenizer, result, **_encoder_inputs(subject, source))
