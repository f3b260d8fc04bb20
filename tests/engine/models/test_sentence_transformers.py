"""Checkpoints that sentence-transformers saved, against its `encode` and `predict`."""

import json

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerFast

from headrace import RequestError, StartupError
from support.checkpoints import assert_close, edit_json, write_speaking
from support.encoders import linked_copy, write_bert
from support.library import FORMS_SLOW_ON_CUDA, open_executor, request, run_together

TEXTS = ["The Mill turns.", "", "  ΟΔΟΣ and École ", "A wheel, a gate and a pond. " * 9]
PROMPTS = {"query": "Ask: ", "document": "Tell: "}
FLAT = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}</end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
STRUCTURED = FLAT.replace("message.content", "message.content[0].text")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def saved(bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    modules = [Transformer(str(bert)), Pooling(48), Dense(48, 20), Normalize()]
    return save(SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu"), folder)


def save(model, folder):
    model.save(str(folder), create_model_card=False)
    return folder


def write_decoder(folder, template):
    write_speaking(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="!")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def embeddings(executor, texts=TEXTS, **options):
    return executor.embed(texts, truncate=True, **options)


@pytest.mark.parametrize("form", FORMS_SLOW_ON_CUDA)
def test_the_modules_after_the_pooling_run_in_their_order(bert, tmp_path, form):
    torch.manual_seed(0)
    norm = LayerNorm(30)
    torch.nn.init.normal_(norm.norm.weight)
    torch.nn.init.normal_(norm.norm.bias)
    head = [
        Dense(48, 30, activation_function=torch.nn.GELU(), use_residual=True),
        Normalize(),
        Dropout(),
        Dense(30, 30, bias=False, activation_function=torch.nn.SiLU(), use_residual=True),
        norm,
        Dense(30, 24),
        Normalize(),
    ]
    modules = [Transformer(str(bert), max_seq_length=20), Pooling(48, "weightedmean"), *head]
    save(SentenceTransformer(modules=modules, truncate_dim=10, device="cpu"), tmp_path)
    reference = SentenceTransformer(str(tmp_path), device="cpu")
    with open_executor(tmp_path, kernels=form) as executor:
        assert_close(embeddings(executor), reference.encode(TEXTS))
        assert_close(embeddings(executor, normalize=True), reference.encode(TEXTS, normalize_embeddings=True))
        wider = reference.encode(TEXTS, truncate_dim=16, normalize_embeddings=True)
        assert_close(embeddings(executor, dimensions=16), wider)


def test_prompts_precede_the_text(saved, tmp_path):
    linked_copy(saved, tmp_path)
    edit_json(tmp_path / "config_sentence_transformers.json", default_prompt_name="document")
    reference = SentenceTransformer(str(tmp_path), device="cpu")
    with open_executor(tmp_path) as executor:
        assert_close(embeddings(executor), reference.encode(TEXTS))
        assert_close(embeddings(executor, prompt_name="query"), reference.encode_query(TEXTS))
        with pytest.raises(RequestError, match="did you mean 'query'"):
            executor.generate("a", prompt_name="querry")
        with pytest.raises(RequestError, match="prompt_name does not apply"):
            executor.generate([5, 6], prompt_name="query")
    edit_json(tmp_path / "1_Pooling/config.json", include_prompt=False)
    with open_executor(tmp_path) as executor, pytest.raises(RequestError, match="include_prompt false"):
        executor.generate("a")


@pytest.mark.parametrize(
    "edits",
    [
        {"tokenizer_config.json": {"truncation_side": "left", "model_max_length": 12}},
        {"tokenizer_config.json": {"do_lower_case": False}, "sentence_bert_config.json": {"do_lower_case": True}},
        {"sentence_bert_config.json": {"max_seq_length": 30, "tokenizer_args": {"model_max_length": 11}}},
        {"sentence_bert_config.json": {"processing_kwargs": {"text": {"max_length": 9, "add_special_tokens": False}}}},
    ],
    ids=["left", "lower case", "tokenizer_args", "processing_kwargs"],
)
def test_the_tokenizer_is_called_as_the_checkpoint_says(saved, tmp_path, edits):
    linked_copy(saved, tmp_path)
    for name, changes in edits.items():
        edit_json(tmp_path / name, **changes)
    texts = list(filter(None, TEXTS))
    with open_executor(tmp_path) as executor:
        assert_close(embeddings(executor, texts), SentenceTransformer(str(tmp_path), device="cpu").encode(texts))


@pytest.mark.parametrize(
    ("template", "arguments"),
    [(FLAT, {}), (STRUCTURED, {"add_generation_prompt": True}), (FLAT, {"restore_suffix": False})],
    ids=["flat", "structured", "no suffix"],
)
def test_a_decoder_embeds_through_its_chat_template(tmp_path, template, arguments):
    base = write_decoder(tmp_path / "base", template)
    transformer = Transformer(str(base), max_seq_length=90, processing_kwargs={"chat_template": arguments})
    model = SentenceTransformer(modules=[transformer, Pooling(72, "lasttoken")], prompts=PROMPTS, device="cpu")
    folder = save(model, tmp_path / "saved")
    reference = SentenceTransformer(str(folder), device="cpu")
    chat = [{"role": "user", "content": "Hello" if template == FLAT else [{"type": "text", "text": "Hello"}]}]
    with open_executor(folder) as executor:
        assert_close(embeddings(executor), reference.encode(TEXTS))
        assert_close(embeddings(executor, prompt_name="query"), reference.encode_query(TEXTS))
        assert_close(embeddings(executor, [chat]), reference.encode([chat]))
        with pytest.raises(RequestError, match=r"limit is 90 \(the checkpoint's max_seq_length; truncate"):
            executor.generate(TEXTS[-1])


def test_a_decoder_that_cannot_embed_says_why_and_still_generates(tmp_path):
    base = write_decoder(tmp_path / "base", None)
    folder = save(SentenceTransformer(modules=[Transformer(str(base)), Pooling(72)], device="cpu"), tmp_path / "saved")
    linked_copy(folder / "1_Pooling", base / "1_Pooling")
    (base / "modules.json").write_text((folder / "modules.json").read_text())
    with open_executor(base) as executor:
        assert len(executor.generate("a", max_tokens=2, ignore_eos=True).token_ids) == 2
        with pytest.raises(RequestError, match=r"asks for the pooling \['mean'\]"):
            executor.generate("a", embed=True)


@pytest.mark.parametrize("kind", ["classifier", "without token types", "chat", "dense"])
def test_cross_encoders_give_the_librarys_scores(bert, tmp_path, kind):
    if kind == "dense":
        head = Dense(48, 1, activation_function=None, module_output_name="scores")
        model = CrossEncoder(modules=[Transformer(str(bert)), Pooling(48, "cls"), head], device="cpu")
    else:
        base = write_bert(tmp_path / "base", kind=AutoModelForSequenceClassification, num_labels=1)
        if kind == "without token types":
            PreTrainedTokenizerFast(tokenizer_file=str(base / "tokenizer.json"), pad_token="[PAD]").save_pretrained(
                base
            )
        if kind == "chat":
            (base / "chat_template.jinja").write_text(FLAT)
        model = CrossEncoder(str(base), prompts=PROMPTS, default_prompt_name="query", max_length=60, device="cpu")
    folder = save(model, tmp_path / "saved")
    pairs = [("What turns?", text) for text in TEXTS]
    with open_executor(folder) as executor:
        results = run_together(executor, [request(query, text_pair=text, truncate=True) for query, text in pairs])
    assert_close([result.class_scores[0] for result in results], CrossEncoder(str(folder), device="cpu").predict(pairs))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type 'SparseEncoder'"),
        ("config_sentence_transformers.json", {"query_prefix": "[Q]"}, "has query_prefix"),
        ("config_sentence_transformers.json", {"default_prompt_name": "other"}, "default_prompt_name 'other'"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task 'fill-mask'"),
        ("sentence_bert_config.json", {"query_expansion": {"length": 32}}, "has query_expansion"),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "other"}, "has tokenizer_name_or_path"),
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 1}}, "has num_hidden_layers"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"stride": 2}}}, "has stride"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length must be"),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method": "forward", "method_output_name": "pooler_output"}}},
            "method_output_name 'pooler_output'",
        ),
        ("1_Pooling/config.json", {"pooling_mode_median_tokens": True}, "has pooling_mode_median_tokens"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "activation_function torch.nn.Mish"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name 'token_embeddings'"),
        ("2_Dense/config.json", {"out_features": 21}, "the Dense module's config asks for"),
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "a LSTM module"),
        ("modules.json", {"type": "custom_st.Normalize"}, "custom_st.Normalize, which is the checkpoint's own code"),
        ("modules.json", {"path": "../elsewhere"}, "puts a Normalize module in '../elsewhere'"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(saved, tmp_path, name, changes, message):
    path = linked_copy(saved, tmp_path) / name
    if name == "modules.json":
        *others, last = json.loads(path.read_text())
        path.write_text(json.dumps([*others, last | changes]))
    else:
        edit_json(path, **changes)
    with pytest.raises(StartupError, match=message):
        open_executor(tmp_path)
