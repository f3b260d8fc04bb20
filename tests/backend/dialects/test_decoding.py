"""Beams, scores, grammars and drafts, in every dialect that has them."""

import json
import re

import numpy as np
import pytest

from support.checkpoints import COUNTING, COUNTING_IDS, GPT2, random_ids, reference_logits, tokenizer_of
from support.serving import joined, rows

WEATHER, CAPITAL = "The weather today is", "The capital of France is"
TEXT_MODELS = ["ensemble", "tensorrt_llm_bls"]


def reference_logprobs(prompt, answer):
    return reference_logits(GPT2, prompt, answer).log_softmax(1)[range(len(answer)), answer].tolist()


def chosen(events, name="logprobs"):
    return [next(iter(place.values()))["logprob"] for text in joined(events, name) for place in json.loads(text)]


def core(server, input_ids=COUNTING_IDS, **inputs):
    tensors = {
        "input_ids": input_ids,
        "input_lengths": len(input_ids),
        "request_output_len": 6,
        "exclude_input_in_output": True,
    }
    return server.call("tensorrt_llm", **rows(**tensors | inputs)).rest()


@pytest.mark.parametrize("stream", [False, True])
def test_greedy_logprobs_are_real_and_line_up(gpt2, stream):
    prompt = tokenizer_of(GPT2).encode(CAPITAL)
    native = gpt2.call(text_input=CAPITAL, stream=stream, parameters={"max_tokens": 8, "logprobs": 1}).rest()
    wanted = pytest.approx(reference_logprobs(prompt, joined(native, "output_ids")), abs=1e-3)
    total = pytest.approx(sum(wanted.expected), abs=1e-2)
    assert (chosen(native), native[-1]["cumulative_logprob"][0]) == (wanted, total)
    options = json.dumps({"max_tokens": 8, "logprobs": 1, "temperature": 0})
    switches = {"return_logprobs": True, "return_cumulative_logprob": True}
    vllm = gpt2.call("vllm_model", text_input=CAPITAL, stream=stream, sampling_parameters=options, **switches).rest()
    assert (chosen(vllm), vllm[-1]["cumulative_logprob"][0]) == (wanted, total)
    for model in TEXT_MODELS:
        responses = gpt2.call(
            model, **rows(text_input=CAPITAL, max_tokens=8, return_log_probs=True, stream=stream)
        ).rest()
        last = [one for one in responses if one][-1]
        assert (last["output_log_probs"][0][0], last["cum_log_probs"][0][0]) == (wanted, total)


def test_tensorrt_llm_normalizes_logprobs_but_not_their_sum(gpt2):
    (answer,) = core(gpt2, return_log_probs=True, runtime_top_k=2, input_ids=[464])
    raw = reference_logprobs([464], answer["output_ids"][0][0])
    assert answer["cum_log_probs"][0][0] == pytest.approx(sum(raw), abs=1e-2)
    assert all(shown > whole for shown, whole in zip(answer["output_log_probs"][0][0], raw, strict=True))


@pytest.mark.parametrize("length", [63, 64, 65])
def test_prompt_scores_are_whole_on_a_cache_hit(gpt2, length):
    prompt = random_ids(length, f"scores {length}")
    core(gpt2, prompt)
    (answer,) = core(gpt2, prompt, request_output_len=1, return_context_logits=True, return_generation_logits=True)
    wanted = reference_logits(GPT2, prompt[:1], [*prompt[1:], 0]).numpy()
    np.testing.assert_allclose(answer["context_logits"][0], wanted, atol=1e-3, rtol=1e-5)
    assert answer["generation_logits"] == [[answer["context_logits"][0][-1:]]]
    native = gpt2.generate(input_ids=prompt, max_tokens=0, prompt_logprobs=0, return_entropy=True)
    assert chosen([native], "prompt_logprobs") == pytest.approx(reference_logprobs(prompt[:1], prompt[1:]), abs=1e-3)
    assert len(native["prompt_entropy"]) == length - 1


def test_vllms_prompt_logprobs_have_an_output(gpt2):
    answer = gpt2.generate("vllm_model", text_input=COUNTING, prompt_logprobs=0, max_tokens=1)
    assert chosen([answer], "prompt_logprobs") == pytest.approx(
        reference_logprobs(COUNTING_IDS[:1], COUNTING_IDS[1:]), abs=1e-3
    )


@pytest.mark.parametrize("width", [2, 4])
def test_beams_agree_across_dialects_and_streams(gpt2, width):
    search = {"text_input": WEATHER, "max_tokens": 12, "beam_width": width, "length_penalty": 0.0}
    (native,) = gpt2.call(text_input=search.pop("text_input"), parameters=search | {"early_stopping": True}).rest()
    assert (np.shape(native["output_ids"]), len(set(native["text_output"]))) == ((width, 12), width)
    assert native["cumulative_logprob"] == sorted(native["cumulative_logprob"], reverse=True)
    streamed = {event["sequence_index"]: event["text_output"] for event in gpt2.events(text_input=WEATHER, **search)}
    assert list(streamed.values()) == native["text_output"]
    for model, stream in ((model, stream) for model in TEXT_MODELS for stream in (False, True)):
        inputs = rows(
            text_input=WEATHER, **search, top_k=1, return_log_probs=True, exclude_input_in_output=True, stream=stream
        )
        last = [one for one in gpt2.call(model, **inputs).rest() if one][-1]
        assert (last["text_output"], last["cum_log_probs"]) == (
            native["text_output"],
            [pytest.approx(native["cumulative_logprob"])],
        )
    older = {"use_beam_search": True, "n": width, "temperature": 0, "max_tokens": 12, "exclude_input_in_output": True}
    assert gpt2.generate("vllm_model", text_input=WEATHER, **older)["text_output"] == native["text_output"]


def test_several_sequences(gpt2, smollm):
    options = {"max_tokens": 6, "seed": 1, "top_k": 50}
    whole = gpt2.generate(text_input=WEATHER, n=3, **options)["text_output"]
    events = list(gpt2.events(text_input=WEATHER, n=3, **options))
    assert [joined([one for one in events if one["sequence_index"] == index]) for index in range(3)] == whole
    pieces = [event["text_output"] for event in gpt2.events("vllm_model", text_input=WEATHER, n=3, **options)]
    assert list(map("".join, zip(*pieces, strict=True))) == whole
    inputs = rows(text_input=WEATHER, num_return_sequences=3, exclude_input_in_output=True, **options)
    for model in TEXT_MODELS:
        responses = [one for one in gpt2.call(model, **inputs).rest() if one]
        assert [(one["sequence_index"], one["text_output"]) for one in responses] == [
            ([[at]], [text]) for at, text in enumerate(whole)
        ]
    assert smollm.infer("tensorrt_llm_bls", **inputs)["sequence_index"] == [[0], [1], [2]]


def test_biases_decay_and_ngram_bans_reach_the_engine(gpt2):
    for model in TEXT_MODELS:
        bias = {"embedding_bias_words": [" Paris"], "embedding_bias_weights": [99.0]}
        assert gpt2.generate(model, text_input="a", max_tokens=2, **bias)["text_output"] == "a Paris Paris"
    options = json.dumps({"logit_bias": {"11": 99}, "max_tokens": 2})
    assert gpt2.generate("vllm_model", text_input="a", sampling_parameters=options)["text_output"] == "a,,"
    assert 11 not in joined(core(gpt2, no_repeat_ngram_size=1), "output_ids")
    hot = {"runtime_top_p": 1.0, "temperature": 9.0}
    free, decayed = (joined(core(gpt2, **hot, **decay), "output_ids") for decay in ({}, {"runtime_top_p_decay": 1e-9}))
    assert (free[0], free == decayed) == (decayed[0], False)


def test_grammars_in_each_dialect(smollm):
    pattern = "[0-9]{3}-[a-c]{2}"
    described = {"structured_outputs": json.dumps({"regex": pattern, "json": None, "disable_fallback": False})}
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": pattern, "exclude_input_in_output": True}
    ways = {"headrace": described, "vllm_model": described | {"exclude_input_in_output": True}} | dict.fromkeys(
        TEXT_MODELS, guide
    )
    for model, body in ways.items():
        assert re.fullmatch(pattern, smollm.generate(model, text_input="Code: ", max_tokens=20, **body)["text_output"])


def test_a_bad_schema_fails_alone(smollm):
    alone = smollm.generate(text_input=COUNTING, max_tokens=40)["text_output"]
    stream = smollm.call(text_input=COUNTING, stream=True, parameters={"max_tokens": 40})
    body = {
        "text_input": "List: ",
        "max_tokens": 30,
        "guided_decoding_guide_type": "json_schema",
        "exclude_input_in_output": True,
    }
    for schema in ("{", '{"type":"nope"}'):
        assert "cannot be used" in smollm.post("ensemble", **body, guided_decoding_guide=schema)[1]["error"]
    _, answer = smollm.post("ensemble", **body, guided_decoding_guide='{"type":"array","items":[{"type":"string"}]}')
    assert "cannot be used" in answer.get("error", "") or re.match(r'\[("|\])', answer["text_output"])
    assert joined(stream.rest()) == alone


def test_a_clients_draft_gives_its_accepted_part_and_one_more(gpt2):
    gpt2.await_idle()
    before = gpt2.metric("draft_tokens_accepted_total")
    (answer,) = core(gpt2, draft_input_ids=[642, 11, 999, 11], return_perf_metrics=True)
    assert (answer["output_ids"], answer["acceptance_rate"], answer["total_draft_tokens"]) == (
        [[[642, 11, 718]]],
        [[0.5]],
        [[4]],
    )
    native = gpt2.generate(
        text_input=COUNTING, sampling_parameters=json.dumps({"draft_token_ids": [642, 11], "max_tokens": 4})
    )
    assert (native["text_output"], json.loads(native["draft_stats"])["accepted_histogram"]) == (" 5, 6,", [0, 0, 1])
    gpt2.await_idle()
    assert gpt2.metric("draft_tokens_accepted_total") == before + 4


def test_draft_logits_arrive(gpt2):
    sure = np.full((1, 1, 50257), -1e4, np.float32)
    sure[..., 718] = 0
    inputs = rows(input_ids=COUNTING_IDS, input_lengths=8, request_output_len=2, draft_input_ids=718, runtime_top_p=1.0)
    answers = [
        gpt2.call("tensorrt_llm", **inputs, draft_logits=sure, draft_acceptance_threshold=[[bar]]).rest()
        for bar in (1e-6, 0.9)
    ]
    assert [joined(one, "output_ids")[8] == 718 for one in answers] == [True, False]
