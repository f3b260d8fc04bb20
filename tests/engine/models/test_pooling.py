"""Embeddings and scores against sentence-transformers and transformers."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModel, AutoModelForSequenceClassification

from headrace import RequestError, StartupError
from support.checkpoints import CROSS_ENCODER, MINILM, assert_close, random_ids, reference_of
from support.encoders import write_encoder
from support.library import FORMS_SLOW_ON_CUDA, open_executor, request, run_together

TEXTS = ["A channel brings water to the wheel.", "", "Größe, 水車 and ÉCOLE", "The mill turns. " * 40, "word " * 400]
PROMPTS = [random_ids(length, length) for length in (1, 33, 7, 98, 64)]


def write_modules(folder, pooling, *kinds):
    modules = [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(("Transformer", "Pooling", *kinds))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def test_minilm_gives_sentence_transformers_embeddings():
    reference = SentenceTransformer(MINILM, device="cpu")
    with open_executor(MINILM, dtype="float32", device="cpu") as executor:
        results = run_together(executor, [request(text, truncate=True) for text in TEXTS])
        assert_close([result.embedding for result in results], reference.encode(TEXTS), 2e-5)
        assert results[-1].num_input_tokens == 256
        assert np.array_equal(executor.generate(TEXTS[0]).embedding, results[0].embedding)
        short = reference.encode(TEXTS[0])[:40]
        assert_close(executor.generate(TEXTS[0], dimensions=40).embedding, short / np.linalg.norm(short))
        assert np.linalg.norm(executor.generate(TEXTS[0], normalize=False).embedding) > 2
        for prompt, options, message in [
            (TEXTS[-1], {}, r"402 tokens; the limit is 256 \(max_model_len; truncate cuts a text\)"),
            ("a", {"max_tokens": 3}, "max_tokens applies to generating, and this model only encodes"),
            ("a", {"dimensions": 385}, "an embedding has 384"),
            ([5, 6], {"token_type_ids": [0, 2]}, "each below 2"),
            ([5, 6], {"token_type_ids": [0]}, "must have 2 values"),
            ([5, 6], {"text_pair": "b"}, "text_pair does not apply"),
            ([], {"prompt_embeds": np.zeros((1, 384))}, "does not apply to an encoder"),
        ]:
            with pytest.raises(RequestError, match=message):
                executor.generate(prompt, **options)


def test_a_cross_encoder_gives_sentence_transformers_scores():
    pairs = [("What drives a mill?", text) for text in (*TEXTS[::2], "Water drives it. " * 200)]
    wanted = CrossEncoder(CROSS_ENCODER, device="cpu").predict(pairs)
    with open_executor(CROSS_ENCODER, dtype="float32") as executor:
        results = run_together(executor, [request(query, text_pair=text, truncate=True) for query, text in pairs])
        assert_close([result.class_scores[0] for result in results], wanted, 2e-5)
        squashed = executor.generate(pairs[0][0], text_pair=pairs[0][1], normalize=True).class_scores
        assert_close(squashed, torch.tensor(wanted[:1]).sigmoid())


@pytest.mark.parametrize("form", FORMS_SLOW_ON_CUDA)
@pytest.mark.parametrize("family", ["bert", "roberta"])
@torch.no_grad()
def test_tiny_classifiers_read_token_types(tmp_path, family, form):
    model = write_encoder(tmp_path, family, AutoModelForSequenceClassification, num_labels=3)
    types = [[place % 3 % 2 for place in range(len(prompt))] for prompt in PROMPTS]
    with open_executor(tmp_path, kernels=form, max_num_tokens=110, overlap=True) as executor:
        results = run_together(
            executor, [request(ids, token_type_ids=own) for ids, own in zip(PROMPTS, types, strict=True)]
        )
    for prompt, own, result in zip(PROMPTS, types, results, strict=True):
        assert_close(result.class_scores, model(torch.tensor([prompt]), token_type_ids=torch.tensor([own])).logits[0])


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode_max_tokens": True}, lambda x: x.amax(0)),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"pooling_mode": ["lasttoken"]}, lambda x: x[-1]),
        (None, lambda x: x.mean(0)),
    ],
)
@torch.no_grad()
def test_the_checkpoint_names_the_pooling(tmp_path, pooling, pool):
    model = write_encoder(tmp_path, "xlm-roberta")
    if pooling:
        write_modules(tmp_path, pooling)
    with open_executor(tmp_path) as executor:
        for prompt, result in zip(PROMPTS, run_together(executor, list(map(request, PROMPTS))), strict=True):
            assert_close(result.embedding, pool(model(torch.tensor([prompt])).last_hidden_state[0]))


@pytest.mark.parametrize(
    ("pooling", "kinds", "options", "message"),
    [
        ({"pooling_mode": "mean"}, ["CNN"], {}, "a CNN module"),
        ({"pooling_mode": ["mean", "median"]}, [], {}, "asks for the pooling"),
        ({"pooling_mode": "mean"}, [], {"speculation": "ngram"}, "speculation cannot be applied to an encoder"),
    ],
)
def test_other_pooling_is_refused(tmp_path, pooling, kinds, options, message):
    write_encoder(tmp_path)
    write_modules(tmp_path, pooling, *kinds)
    with pytest.raises(StartupError, match=message):
        open_executor(tmp_path, **options)


@pytest.mark.parametrize("form", FORMS_SLOW_ON_CUDA)
@torch.no_grad()
def test_a_decoder_embeds_by_its_last_token_while_it_generates(tiny, tmp_path, form):
    wanted = reference_of(tiny).model(torch.tensor([PROMPTS[4]])).last_hidden_state[0, -1]
    with open_executor(tiny, kernels=form, max_num_tokens=40, max_batch_size=2) as executor:
        _, embedded = run_together(executor, [request(PROMPTS[4], max_tokens=3), request(PROMPTS[4], embed=True)])
        with pytest.raises(RequestError, match="dimensions would have no effect without embed"):
            executor.generate([5], dimensions=4)
    assert_close(embedded.embedding, wanted / wanted.norm())
    assert embedded.num_cached_tokens == 32
    AutoModel.from_pretrained(tiny).save_pretrained(tmp_path)
    write_modules(tmp_path, {"pooling_mode_lasttoken": True})
    with open_executor(tmp_path, kernels=form) as executor:
        assert_close(executor.generate(PROMPTS[4]).embedding, wanted)
