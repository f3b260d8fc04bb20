"""Embeddings and scores, through the gateway and as the native dialect's lists."""

import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from support.checkpoints import CROSS_ENCODER, MINILM
from support.gateway import fetch
from support.library import open_executor

QUERY = "What brings water to a mill?"
TEXTS = [
    "Bananas are yellow.",
    "A headrace brings water to a mill.",
    "",
    *(f"Passage {number}" for number in range(40)),
]


@pytest.fixture(scope="module")
def embedder():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture(scope="module")
def scores():
    return CrossEncoder(CROSS_ENCODER, device="cpu").predict([(QUERY, text) for text in TEXTS[:2]])


def vectors(response):
    assert [entry.index for entry in response.data] == list(range(len(response.data)))
    return np.array([entry.embedding for entry in response.data])


def test_more_texts_than_the_queue_holds_get_sentence_transformers_embeddings(gateway, client, embedder):
    response = client.embeddings.create(model=MINILM, input=TEXTS, encoding_format="float")
    np.testing.assert_allclose(vectors(response), embedder.encode(TEXTS), atol=1e-4)
    token_ids = embedder.tokenizer(TEXTS)["input_ids"]
    assert response.usage.prompt_tokens == sum(map(len, token_ids))
    # By default the SDK asks for base64, which it decodes only after the strict validation.
    lenient = openai.OpenAI(base_url=client.base_url, api_key=client.api_key)
    for given in (TEXTS, token_ids):
        np.testing.assert_allclose(
            vectors(lenient.embeddings.create(model=MINILM, input=given)), vectors(response), atol=1e-6
        )
    (native,) = gateway.call("all-MiniLM-L6-v2", texts=TEXTS).rest()
    np.testing.assert_allclose(native["embeddings"], vectors(response), atol=1e-6)


def test_dimensions_and_truncation(client, embedder):
    options = {"model": MINILM, "encoding_format": "float"}
    short = embedder.encode(QUERY)[:16]
    response = client.embeddings.create(input=QUERY, dimensions=16, **options)
    np.testing.assert_allclose(vectors(response)[0], short / np.linalg.norm(short), atol=1e-4)
    long = [QUERY, QUERY * 100]
    with pytest.raises(openai.BadRequestError, match=r"the limit is 256 .*at index 1") as raised:
        client.embeddings.create(input=long, **options)
    assert raised.value.code == "context_length_exceeded"
    response = client.embeddings.create(input=long, extra_body={"truncate_prompt_tokens": -1}, **options)
    np.testing.assert_allclose(vectors(response), embedder.encode(long), atol=1e-4)


def test_a_decoder_embeds_too(gateway, client):
    response = client.embeddings.create(model="talker", input=[QUERY], encoding_format="float")
    np.testing.assert_allclose(
        vectors(response)[0], gateway.generate(text_input=QUERY, embed=True)["embedding"], atol=1e-6
    )


def test_rerank_and_score_are_the_cross_encoders(gateway, scores):
    body = {"model": CROSS_ENCODER, "query": QUERY, "documents": [TEXTS[0], {"text": TEXTS[1]}]}
    results = fetch(gateway.openai, "/v1/rerank", body)[1]["results"]
    assert [(result["index"], result["document"]["text"]) for result in results] == [(1, TEXTS[1]), (0, TEXTS[0])]
    assert [result["relevance_score"] for result in results] == pytest.approx(scores[::-1], abs=1e-3)
    assert fetch(gateway.openai, "/v2/rerank", body | {"top_n": 1})[1]["results"] == results[:1]
    for first in (QUERY, [QUERY, QUERY]):
        answer = fetch(gateway.openai, "/v1/score", {"model": CROSS_ENCODER, "text_1": first, "text_2": TEXTS[:2]})[1]
        assert [entry["score"] for entry in answer["data"]] == pytest.approx(scores, abs=1e-3)


def test_the_python_api_reranks_too(scores):
    with open_executor(CROSS_ENCODER, max_batch_size=1, max_queue_size=0) as executor:
        assert executor.rerank(QUERY, TEXTS[:2]) == pytest.approx(scores, abs=1e-3)


def test_an_embedding_model_scores_by_the_cosine(gateway, embedder):
    answer = fetch(gateway.openai, "/v1/score", {"model": MINILM, "queries": QUERY, "documents": TEXTS})[1]
    wanted = embedder.encode(TEXTS) @ embedder.encode(QUERY)
    assert [entry["score"] for entry in answer["data"]] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"texts": ["a"] * 2049}, "it needs 1 to 2048"),
        ({"texts": ["a"], "text_input": "a"}, "texts cannot be combined with text_input"),
        ({"texts": ["a"], "stream": True}, "texts cannot be combined with stream"),
        ({"documents": ["a"]}, "needs the query"),
        ({"documents": ["a"], "text_input": "a"}, "needs a cross-encoder"),
        ({"documents": ["a"] * 2000, "text_input": "a" * 100_000}, "would be repeated"),
        ({"task": "tokenise", "text_input": "a"}, "did you mean 'tokenize'"),
        ({"task": "detokenize", "input_ids": [10**6]}, "token ids are from 0"),
    ],
)
def test_a_wrong_list_or_task_gets_one_error(gateway, inputs, cause):
    (response,) = gateway.call("all-MiniLM-L6-v2", **inputs).rest()
    assert cause in response["error"]
