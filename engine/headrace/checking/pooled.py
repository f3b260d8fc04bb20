"""The cases of embedders, cross-encoders and classifiers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from headrace.api.result import Result
from headrace.base.errors import StartupError
from headrace.checking import samples
from headrace.checking.cases import Case, Difference, Suite
from headrace.checking.libraries import import_library
from headrace.checking.subject import Subject
from headrace.models.families.spec import TOKEN_CLASSIFICATION

_DEFAULT_LENGTH = 1024


def pooled_suite(subject: Subject, asked_length: int | None) -> Suite:
    assert subject.pooling is not None
    length = min(asked_length or _DEFAULT_LENGTH, subject.context_length - 1)
    if subject.spec.task == TOKEN_CLASSIFICATION:
        return _token_classifier_suite(subject, length)
    if not subject.has_tokenizer or (subject.spec.causal and not subject.has_modules):
        return _bare_suite(subject, length)
    # Texts have more tokens than words, so this one is cut by both sides if the model's limit is near.
    long_text = samples.long_text(length)
    texts = {"short text": samples.SENTENCE, "mixed scripts": samples.MIXED_TEXT, "long text": long_text}
    if subject.pooling.classifies:
        return _cross_encoder_suite(subject, texts)
    options = {"embed": True, "truncate": True}
    is_sparse = subject.pooling.is_sparse
    dense = {"convert_to_sparse_tensor": False} if is_sparse else {}
    is_essential = not subject.spec.generates
    cases = [
        Case(f"embedding, {name}", text, options, _embedding_comparison(text, **dense), is_essential=is_essential)
        for name, text in texts.items()
    ]
    for name, prefix in subject.pooling.text.prompts.items():
        if prefix:
            compare = _embedding_comparison(samples.QUESTION, prompt_name=name, **dense)
            cases.append(Case(f"embedding, prompt {name}", samples.QUESTION, options | {"prompt_name": name}, compare))
    return Suite(
        "sentence-transformers", _loader(subject, "SparseEncoder" if is_sparse else "SentenceTransformer"), cases
    )


def _embedding_comparison(text: str, **arguments: Any) -> Any:
    return lambda model, result: Difference.between(result.embedding, model.encode(text, **arguments))


def _cross_encoder_suite(subject: Subject, texts: dict[str, str]) -> Suite:
    """A sigmoid hides differences between large logits, so most cases compare the logits."""

    def case(name: str, text: str, is_raw: bool) -> Case:
        def compare(model: Any, result: Result) -> Difference:
            scores = model.predict([(samples.QUESTION, text)], activation_fn=torch.nn.Identity() if is_raw else None)
            return Difference.between(result.class_scores, scores.reshape(-1), min_scale=1.0)

        options = {"text_pair": text, "truncate": True, "normalize": False if is_raw else None}
        return Case(name, samples.QUESTION, options, compare, is_essential=True)

    cases = [case("score", samples.SENTENCE, is_raw=False)]
    cases += [case(f"logits, {name}", text, is_raw=True) for name, text in texts.items()]
    return Suite("sentence-transformers", _loader(subject, "CrossEncoder"), cases)


def _loader(subject: Subject, class_name: str) -> Callable[[], Any]:
    """Imports the library at once, so that the user learns of its absence before Headrace runs."""
    return functools.partial(_load, subject, getattr(import_library("sentence-transformers"), class_name))


def _load(subject: Subject, model_class: Any) -> Any:
    model = model_class(
        str(subject.folder),
        device="cpu",
        trust_remote_code=subject.config.trust_remote_code,
        model_kwargs={"dtype": torch.float32, "attn_implementation": "eager"},
    )
    if limit := subject.config.max_model_len:
        # The option replaces the checkpoint's length for a model that only embeds, and otherwise can only lower it.
        model.max_seq_length = min(limit, model.max_seq_length) if subject.spec.generates else limit
    return model


def _token_classifier_suite(subject: Subject, length: int) -> Suite:
    def compare(token_ids: list[int], model: Any, result: Result) -> Difference:
        logits = model(input_ids=torch.tensor([token_ids])).logits[0]
        return Difference.between(result.token_logits, logits, min_scale=1.0)

    cases = [
        Case(
            f"logits, {len(token_ids)} tokens", token_ids, {}, functools.partial(compare, token_ids), is_essential=True
        )
        for token_ids in (subject.long_prompt(min(length, 9)), subject.long_prompt(length))
    ]
    return Suite("transformers", functools.partial(subject.load, transformers.AutoModelForTokenClassification), cases)


def _bare_suite(subject: Subject, length: int) -> Suite:
    """For a checkpoint that does not tell sentence-transformers how to embed, transformers' states are pooled here."""
    assert subject.pooling is not None
    classifies = subject.pooling.classifies
    if subject.has_modules:
        raise StartupError("sentence-transformers cannot open a checkpoint without a tokenizer")

    def compare(token_ids: list[int], model: Any, result: Result) -> Difference:
        output = model(input_ids=torch.tensor([token_ids]))
        if classifies:
            return Difference.between(result.class_scores, output.logits[0], min_scale=1.0)
        states = output.last_hidden_state[0]
        return Difference.between(result.embedding, states[-1] if subject.spec.causal else states.mean(0))

    options = {"normalize": False} if classifies else {"normalize": False, "embed": True}
    cases = []
    for token_ids in (subject.long_prompt(min(length, 9)), subject.long_prompt(length)):
        name = f"{'logits' if classifies else 'embedding'}, {len(token_ids)} tokens"
        cases.append(Case(name, token_ids, options, functools.partial(compare, token_ids), is_essential=True))
    auto_class = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
    return Suite("transformers", functools.partial(subject.load, auto_class), cases)
