"""Each family of encoders, with each of its heads, gives the reference library's results."""

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from sentence_transformers.sparse_encoder.modules import SpladePooling
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification
from transformers import AutoModelForTokenClassification as ForTokens

from headrace import ExecutorConfig, RequestError, StartupError
from headrace.models.loading import open_model
from support.checkpoints import MODERNBERT, MPNET, NER, SENTIMENT, assert_close, random_ids, write_chatting
from support.encoders import write_bert, write_encoder
from support.library import open_executor, request, run_together

_FAMILIES = ["mpnet", "distilbert", "modernbert", "nomic_bert"]
_INPUTS = [random_ids(length, seed=length) for length in (90, 5, 41)]
_TEXTS = [
    "Ada Lovelace wrote to Charles Babbage from London, and later from Zürich.",
    "😀 The mill at New York's Hudson River was a dreadful bore.",
    "The wheel turns when the gate opens, and it stops when the gate shuts. " * 12,
]


@torch.no_grad()
def _assert_gives_transformers_results(folder, model, **options):
    with open_executor(folder, **options) as executor:
        results = run_together(executor, [request(token_ids) for token_ids in _INPUTS])
    for token_ids, result in zip(_INPUTS, results, strict=True):
        output = model(input_ids=torch.tensor([token_ids]))
        if result.embedding is not None:
            assert_close(result.embedding, output.last_hidden_state[0].mean(0))
        else:
            assert_close(result.token_logits if result.class_scores is None else result.class_scores, output.logits[0])


def _is_native(folder):
    return open_model(str(folder), ExecutorConfig().load_config).module is None


@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification, ForTokens], ids=lambda k: k.__name__)
@pytest.mark.parametrize("family", [*_FAMILIES, "electra"])
def test_a_family_with_each_head(tmp_path, family, kind):
    model = write_encoder(tmp_path, family, kind, num_labels=3)
    _assert_gives_transformers_results(tmp_path, model)
    assert _is_native(tmp_path) == (family != "electra")


@pytest.mark.parametrize("kernels", ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("gemma3_text", AutoModel, {}),
        ("modernbert", AutoModelForSequenceClassification, {"classifier_pooling": "mean", "norm_bias": True}),
        ("mpnet", ForTokens, {}),
        ("qwen3", AutoModelForSequenceClassification, {}),
    ],
)
def test_windows_biases_and_score_heads_on_each_backend(tmp_path, family, kind, changes, kernels):
    model = write_encoder(tmp_path, family, kind, **changes)
    _assert_gives_transformers_results(tmp_path, model, kernels=kernels)
    assert _is_native(tmp_path)


@torch.no_grad()
def test_a_score_head_reads_the_last_token_that_is_no_padding(tmp_path):
    model = write_encoder(tmp_path, "qwen3", AutoModelForSequenceClassification)
    token_ids = [*_INPUTS[1], 0, 0]
    with open_executor(tmp_path) as executor:
        assert_close(executor.generate(token_ids).class_scores, model(torch.tensor([token_ids])).logits[0])


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "nomic_bert", "mpnet", "electra"])
def test_sparse_embeddings(tmp_path, family):
    base = write_bert(tmp_path / "base", family=family, kind=AutoModelForMaskedLM)
    activation = "log1p_relu" if family == "distilbert" else "relu"
    modules = [Transformer(str(base), transformer_task="fill-mask"), SpladePooling("max", activation)]
    model = SparseEncoder(modules=modules, device="cpu")
    model.save(str(tmp_path / "sparse"))
    with open_executor(tmp_path / "sparse") as executor:
        results = list(executor.generate_many(_TEXTS[:2]))
    for result, wanted in zip(results, model.encode(_TEXTS[:2], convert_to_sparse_tensor=False), strict=True):
        assert_close(result.embedding, wanted)
        assert list(result.sparse_embedding) == np.flatnonzero(result.embedding).tolist()


@pytest.mark.parametrize("family", ["gemma3_text", "electra"])
def test_several_poolings_before_a_dense_module(tmp_path, family):
    transformer = Transformer(str(write_bert(tmp_path / "base", family=family)))
    modules = [transformer, Pooling(48, ("max", "cls", "mean")), Dense(144, 20)]
    model = SentenceTransformer(modules=modules, device="cpu", prompts={"query": "search: "})
    model.save(str(tmp_path / "saved"))
    with open_executor(tmp_path / "saved") as executor:
        got = executor.embed(_TEXTS, prompt_name="query", truncate=True)
    assert_close(got, model.encode(_TEXTS, prompt_name="query"))


def test_a_reranker_that_scores_with_two_logits_also_generates(tmp_path):
    """Qwen3-Reranker is published in this form."""
    transformer = Transformer(str(write_chatting(tmp_path / "base")), transformer_task="text-generation")
    transformer.tokenizer.pad_token = "<|im_end|>"
    score = sentence_transformers.cross_encoder.modules.LogitScore(true_token_id=88, false_token_id=77)
    model = CrossEncoder(modules=[transformer, score], device="cpu")
    model.save(str(tmp_path / "saved"))
    with open_executor(tmp_path / "saved") as executor:
        assert_close(executor.rerank("Who wrote?", _TEXTS), model.predict([("Who wrote?", text) for text in _TEXTS]))
        assert len(executor.generate("Hello", max_tokens=3, ignore_eos=True).token_ids) == 3


def test_labels_have_the_pipelines_probabilities_and_options_are_refused_by_name(tmp_path):
    names = {0: "calm", 1: "glad", 2: "sad"}
    for problem_type in (None, "multi_label_classification"):
        write_bert(tmp_path, kind=AutoModelForSequenceClassification, id2label=names, problem_type=problem_type)
        wanted = transformers.pipeline("text-classification", str(tmp_path), top_k=None)(_TEXTS[:1])[0]
        with open_executor(tmp_path) as executor:
            (result,) = executor.classify(_TEXTS[:1])
            with pytest.raises(RequestError, match="aggregation_strategy applies only to a token classifier"):
                executor.classify(_TEXTS[:1], aggregation_strategy="simple")
        assert result.labels == pytest.approx({one["label"]: one["score"] for one in wanted}, abs=1e-5)


def test_a_sum_of_sparse_weights_is_refused_by_name(tmp_path):
    base = write_bert(tmp_path / "base", kind=AutoModelForMaskedLM)
    modules = [Transformer(str(base), transformer_task="fill-mask"), SpladePooling("sum")]
    SparseEncoder(modules=modules, device="cpu").save(str(tmp_path / "sparse"))
    with pytest.raises(StartupError, match="pooling_strategy 'sum'"):
        open_executor(tmp_path / "sparse")


@pytest.mark.large
@pytest.mark.parametrize("name", [MPNET, MODERNBERT])
def test_real_embedders(name):
    with open_executor(name, dtype="float32") as executor:
        got = executor.embed(_TEXTS)
    assert _is_native(name)
    assert_close(got, SentenceTransformer(name, device="cpu").encode(_TEXTS), 1e-4)


@pytest.mark.large
def test_a_real_classifier():
    wanted = transformers.pipeline("text-classification", SENTIMENT, top_k=None)(_TEXTS)
    with open_executor(SENTIMENT) as executor:
        for result, scores in zip(executor.classify(_TEXTS), wanted, strict=True):
            assert result.labels == pytest.approx({one["label"]: one["score"] for one in scores}, abs=1e-5)


@pytest.mark.parametrize("strategy", ["none", "simple"])
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.large)])
def test_entities_are_the_pipelines(tmp_path, is_real, strategy):
    labels = dict(enumerate(["O", "I-LOC", "I-PER", "B-PER"]))
    name = NER if is_real else str(write_bert(tmp_path, kind=ForTokens, id2label=labels, num_hidden_layers=1))
    pipeline = transformers.pipeline("token-classification", name, aggregation_strategy=strategy)
    with open_executor(name) as executor:
        results = executor.classify(_TEXTS[:2], aggregation_strategy=strategy)
    for text, result in zip(_TEXTS, results, strict=False):
        wanted = pipeline(text)
        assert len(wanted) > 1
        spans = [(one.get("entity") or one["entity_group"], one["start"], one["end"]) for one in wanted]
        assert [(one.label, one.start, one.end) for one in result.entities] == spans
        assert [one.text for one in result.entities] == [text[start:end] for _, start, end in spans]
        assert_close([one.score for one in result.entities], [one["score"] for one in wanted])
