"""`ensemble` and `tensorrt_llm_bls`, and the tokenizer models."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import COUNTING, COUNTING_IDS, GPT2, SMOLLM, tokenizer_of
from support.serving import Call, eventually, joined, rows


@pytest.fixture(params=["ensemble", "tensorrt_llm_bls"])
def model(request):
    return request.param


def text(server, model, **body):
    return server.generate(model, **{"text_input": COUNTING, "max_tokens": 6, "exclude_input_in_output": True} | body)[
        "text_output"
    ]


def test_the_stock_example_echoes_the_prompt(gpt2, model):
    answer = gpt2.generate(
        model, text_input=COUNTING, max_tokens=4, bad_words="", stop_words="", pad_id=2, temperature=1
    )
    assert answer["text_output"] == COUNTING + " 5, 6,"


def test_streams_keep_whole_characters_and_their_order(gpt2, model):
    body = {"text_input": "🙂🙂🙂🙂🙂 日本の首都は東京です。日本の", "max_tokens": 20}
    whole = gpt2.generate(**body)["text_output"]
    assert text(gpt2, model, **body) == whole
    assert not whole.isascii()
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda _: joined(gpt2.events(model, **body)), range(16))) == {whole}


@pytest.mark.parametrize("words", ["7", ["7"], ["zzz", "7"]])
def test_a_stop_word_matches_inside_a_token_and_is_kept(gpt2, model, words):
    assert text(gpt2, model, max_tokens=30, stop_words=words) == " 5, 6, 7"
    assert joined(gpt2.events(model, text_input=COUNTING, max_tokens=30, stop_words=words)) == " 5, 6, 7"


def test_the_first_token_can_be_a_stop_word_and_end_id_has_no_text(gpt2, model):
    assert text(gpt2, model, stop_words="5") == " 5"
    assert text(gpt2, model, end_id=767) == " 5, 6,"


def test_a_bad_word_cannot_be_spelt_in_other_tokens(gpt2, model):
    prompt = "The river Thames. The river Thames. The river Thames. The river"
    assert "Thames" in text(gpt2, model, text_input=prompt, max_tokens=30)
    assert "Thames" not in text(gpt2, model, text_input=prompt, max_tokens=30, bad_words=["Thames"])
    assert ", 6" not in text(gpt2, model, max_tokens=30, bad_words=", 6")


def test_a_chat_ends_at_the_tokenizers_eos_or_at_a_special_stop_word(smollm, model):
    chat = tokenizer_of(SMOLLM).apply_chat_template(
        [{"role": "user", "content": "Say hi."}], add_generation_prompt=True, tokenize=False
    )
    native = smollm.generate(text_input=chat, max_tokens=200)
    assert native["finish_reason"] == "stop"
    assert text(smollm, model, text_input=chat, max_tokens=200) == native["text_output"]
    assert (
        text(smollm, model, text_input=chat, max_tokens=200, end_id=-1, stop_words="<|im_end|>")
        == native["text_output"]
    )


def test_sampling_options_reach_the_engine(gpt2, model):
    options = {"temperature": 100.0, "seed": 1, "exclude_input_in_output": True}
    core = rows(input_ids=COUNTING_IDS, input_lengths=8, request_output_len=20, runtime_top_k=100, **options)
    sampled = tokenizer_of(GPT2).decode(joined(gpt2.call("tensorrt_llm", **core).rest(), "output_ids"))
    assert text(gpt2, model, max_tokens=20, top_k=100, **options) == sampled != text(gpt2, model, max_tokens=20)


def test_requests_run_side_by_side(gpt2, model):
    def span(_):
        moments = [time.monotonic() for _ in gpt2.events(model, text_input=COUNTING, max_tokens=60)]
        return moments[0], moments[-1]

    with ThreadPoolExecutor(8) as pool:
        firsts, lasts = zip(*pool.map(span, range(8)), strict=True)
    assert max(firsts) < min(lasts)


PROMPTS, BUDGETS = ["Hi", COUNTING, "The weather today is"], [3, 8, 5]
BATCH = {
    "text_input": [[prompt] for prompt in PROMPTS],
    "max_tokens": [[budget] for budget in BUDGETS],
    "stop_words": [["zzz yyy xxx"], ["7"], [""]],
    "exclude_input_in_output": [[True]] * 3,
}


def alone(server, model):
    return [text(server, model, **{name: values[row][0] for name, values in BATCH.items()}) for row in range(3)]


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_in_one_request(gpt2, model, stream):
    responses = gpt2.call(model, **BATCH, stream=[[stream]] * 3).rest()
    assert [joined([one for one in responses if one.get("batch_index") == [[row]]]) for row in range(3)] == alone(
        gpt2, model
    )


def test_several_prompts_in_one_unary_request(smollm, model):
    assert smollm.infer(model, **BATCH)["text_output"] == alone(smollm, model)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"text_input": ""}, "text_input is empty"),
        ({"text_input": " a" * 1024}, "text_input has 1024 tokens"),
        ({"top_p": 2}, "top_p must be a number above 0 and at most 1"),
        ({"temprature": 2}, "did you mean 'temperature'?"),
        ({"lora_task_id": 2}, "lora_task_id 2 is unknown"),
        ({"embedding_bias_words": ["a"], "embedding_bias_weights": [1.0, 2.0]}, "embedding_bias_words has 1 elements"),
        ({"stop_words": ["a" * 2000]}, "stop_words must be up to"),
    ],
)
def test_bad_input_is_named(gpt2, model, body, message):
    assert message in gpt2.post(model, **{"text_input": "a", "max_tokens": 1} | body)[1]["error"]


def test_the_openai_frontends_requests(gpt2, model):
    inputs = {
        "text_input": COUNTING,
        "max_tokens": 16,
        "temperature": 0.0,
        "top_p": 1.0,
        "seed": 3,
        "stop_words": ["7"],
    }
    inputs |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "exclude_input_in_output": True}
    inputs |= {"return_num_input_tokens": True, "return_num_output_tokens": True}
    for stream in (False, True):
        responses = [one for one in gpt2.call(model, **rows(**inputs, stream=stream)).rest() if one]
        assert stream or len(responses) == 1
        assert {(len(one["text_output"]), one["num_input_tokens"][0][0]) for one in responses} == {(1, 8)}
        assert (joined(responses), sum(joined(responses, "num_output_tokens"))) == (" 5, 6, 7", 5)


def test_genai_perfs_requests(gpt2, model):
    inputs = rows(
        text_input=COUNTING, max_tokens=6, min_length=6, end_id=767, exclude_input_in_output=True, stream=True
    )
    answer = joined(gpt2.call(model, **inputs).rest())
    assert answer.startswith(" 5, 6,")
    assert len(tokenizer_of(GPT2).encode(answer)) == 6
    assert joined(gpt2.events(model, text_input=[COUNTING], max_tokens=2)) == " 5,"


@pytest.mark.parametrize("way", ["streamed", "unstreamed", "streamed, past the guard"])
def test_a_cancel_reaches_the_engine(gpt2, model, way):
    gpt2.await_idle()
    before = gpt2.metric("generation_tokens_total")
    address = gpt2.tritons_own_grpc() if way.endswith("guard") else gpt2.grpc
    call = Call(address, model, rows(text_input=COUNTING, max_tokens=300, stream=way != "unstreamed"))
    eventually(lambda: gpt2.metric("generation_tokens_total") > before)
    call.cancel()
    gpt2.await_idle()
    assert gpt2.metric("generation_tokens_total") - before < 300


def test_stop_cancels_an_ensembles_request_by_its_id(gpt2):
    call = gpt2.call("ensemble", request_id="mine", **rows(text_input=COUNTING, max_tokens=1000, stream=True))
    call.next()
    stop = rows(input_ids=0, input_lengths=0, request_output_len=0, stop=True)
    assert gpt2.call("tensorrt_llm", request_id="mine", **stop).rest() == [{}]
    assert len(call.rest()) < 900


def test_preprocessing_pads_ids_and_word_lists(gpt2):
    inputs = {"QUERY": [["1, 2"], ["1"]], "REQUEST_OUTPUT_LEN": [[5], [6]], "STOP_WORDS_DICT": [["1,", "1"], ["", ""]]}
    bias = {"EMBEDDING_BIAS_WORDS": [[""], ["1,"]], "EMBEDDING_BIAS_WEIGHTS": [[1.0], [2.0]]}
    outputs = gpt2.infer("preprocessing", **inputs, **bias)
    assert (outputs["INPUT_ID"], outputs["REQUEST_INPUT_LEN"]) == ([[16, 11, 362], [16, 50256, 50256]], [[3], [1]])
    assert outputs["STOP_WORDS_IDS"] == [[[16, 11, 16], [2, 3, -1]], [[0, 0, 0], [-1, -1, -1]]]
    assert (outputs["BAD_WORDS_IDS"], outputs["OUT_END_ID"]) == ([[[], []]] * 2, [[50256]] * 2)
    assert [{at: one for at, one in enumerate(row) if one} for row in outputs["EMBEDDING_BIAS"]] == [{}, {11: 2, 16: 2}]


def test_postprocessing_decodes_each_beam(gpt2):
    beams = [[[16, 11, 362], [16, 50256, -1]]]
    assert gpt2.infer("postprocessing", TOKENS_BATCH=beams, SEQUENCE_LENGTH=[[3, 2]]) == {"OUTPUT": ["1, 2", "1"]}
    (refusal,) = gpt2.call("postprocessing", TOKENS_BATCH=beams, SEQUENCE_LENGTH=[[3, 4]]).rest()
    assert "SEQUENCE_LENGTH is [3, 4]" in refusal["error"]
