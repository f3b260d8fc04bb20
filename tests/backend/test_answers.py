"""The native dialect's answers, through real Triton."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import COUNTING, COUNTING_IDS, GPT2, SMOLLM, assert_greedy, random_ids, tokenizer_of
from support.serving import Server, as_list, joined

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "日本の首都は", "A mill needs water. " * 30]


@pytest.mark.parametrize("model", [GPT2, SMOLLM])
def test_greedy_tokens_and_text_are_transformers(gpt2, smollm, model):
    server = gpt2 if model == GPT2 else smollm
    tokenizer = tokenizer_of(model)
    calls = [server.call(text_input=prompt, parameters={"max_tokens": 48, "ignore_eos": True}) for prompt in PROMPTS]
    for prompt, call in zip(PROMPTS, calls, strict=True):
        (answer,) = call.rest()
        prompt_ids = tokenizer.encode(prompt)
        assert_greedy(model, prompt_ids, answer["output_ids"])
        assert answer["text_output"] == [tokenizer.decode(answer["output_ids"], skip_special_tokens=True)]
        assert (answer["num_input_tokens"], answer["num_output_tokens"]) == ([len(prompt_ids)], [48])


@pytest.mark.parametrize("form", ["reference", pytest.param("cuda", marks=pytest.mark.slow)])
def test_the_other_kernel_forms_serve_too(tiny, form):
    prompt = random_ids(40, seed=0)
    with Server(tiny, f"--kernels={form}", "--max-batch-size=2", "--name=other", "--dialects=native") as server:
        assert_greedy(tiny, prompt, joined(server.events("other", input_ids=prompt, max_tokens=6), "output_ids"))
        assert "needs a tokenizer" in server.post("other", text_input="Hi")[1]["error"]


@pytest.mark.parametrize("prompt", [COUNTING, "🙂🙂🙂🙂🙂", "日本の首都は東京です。日本の"])
def test_streams_join_to_the_whole_answer(gpt2, prompt):
    whole = gpt2.generate(text_input=prompt, max_tokens=24)
    over_grpc = gpt2.call(text_input=prompt, stream=True, parameters={"max_tokens": 24}).rest()
    for events in (list(gpt2.events(text_input=prompt, max_tokens=24)), over_grpc):
        assert len(events) > 1
        assert (joined(events), joined(events, "output_ids")) == (whole["text_output"], whole["output_ids"])
        assert ["finish_reason" in event for event in events] == [False] * (len(events) - 1) + [True]


def test_a_chat_goes_through_the_template_and_stops_at_its_end(smollm):
    messages = [{"role": "user", "content": "Say hi."}]
    prompt = tokenizer_of(SMOLLM).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer = smollm.generate(messages=json.dumps(messages), max_tokens=200)
    assert_greedy(SMOLLM, prompt, answer["output_ids"])
    assert (answer["finish_reason"], answer["output_ids"].index(2)) == ("stop", answer["num_output_tokens"] - 1)
    assert "<|im_end|>" not in answer["text_output"]


@pytest.mark.parametrize("stop", ["7", ["7"], ["zzz", "7"]])
def test_a_stop_string_matches_inside_a_token(gpt2, stop):
    answer = gpt2.generate(text_input=COUNTING, max_tokens=30, stop=stop)
    assert (answer["text_output"], answer["num_output_tokens"], answer["finish_reason"]) == (" 5, 6, ", 5, "stop")


def test_a_stream_holds_back_only_what_may_begin_a_stop_string(gpt2):
    assert joined(gpt2.events(text_input=COUNTING, stop="6, 7", max_tokens=30)) == " 5, "
    assert joined(gpt2.events(text_input=COUNTING, stop="6, 7", max_tokens=4)) == " 5, 6,"
    assert next(gpt2.events(text_input=COUNTING, stop="z" * 40, max_tokens=4))["text_output"].startswith(" 5")


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_id_comes_once_and_has_no_text(gpt2, stream):
    options = json.dumps({"max_tokens": 20, "stop_token_ids": [767]})
    events = gpt2.call(input_ids=COUNTING_IDS, stream=stream, sampling_parameters=options).rest()
    assert (joined(events, "output_ids"), joined(events)) == ([642, 11, 718, 11, 767], " 5, 6,")


def test_seeds_differ_and_repeat_and_no_seed_varies(gpt2):
    def text(options):
        return gpt2.generate(text_input="Once upon a time", max_tokens=32, **options)["text_output"]

    seeded = [{"top_k": 1024, "top_p": 1.0, "temperature": 1.0, "seed": seed} for seed in range(1, 6)]
    with ThreadPoolExecutor(5) as pool:
        together = list(pool.map(text, seeded))
        assert together == list(map(text, seeded))
        assert len(set(together)) == 5
        assert len(set(pool.map(text, [{"temperature": 1.0}] * 5))) > 1


def test_greedy_tokens_do_not_depend_on_the_crowd(gpt2):
    def among(count):
        others = [
            gpt2.call(input_ids=random_ids(1 + seed, seed), parameters={"max_tokens": 1 + seed})
            for seed in range(count)
        ]
        answer = gpt2.generate(text_input="The weather today is", max_tokens=64)
        assert all("error" not in other.rest()[0] for other in others)
        return answer["output_ids"]

    assert among(0) == among(9) == among(49)


@pytest.mark.parametrize(("length", "cached"), [(63, 32), (64, 32), (65, 64)])
def test_a_cache_hit_is_reported_and_changes_nothing(gpt2, length, cached):
    cold, warm = (gpt2.generate(input_ids=random_ids(length, f"cache {length}"), max_tokens=8) for _ in range(2))
    assert cold["output_ids"] == warm["output_ids"]
    assert (cold["num_cached_tokens"], warm["num_cached_tokens"]) == (0, cached)


def test_options_merge_from_parameters_and_json(gpt2):
    options = json.dumps({"echo": True, "max_tokens": "2"})
    answer = gpt2.generate(text_input=COUNTING, id="mine", parameters={"max_tokens": 2}, sampling_parameters=options)
    assert (answer["id"], answer["text_output"]) == ("mine", COUNTING + " 5,")


def test_max_tokens_defaults_to_what_the_context_has_left(gpt2):
    answer = gpt2.generate(input_ids=[11] * 1023, ignore_eos=True)
    assert (len(as_list(answer["output_ids"])), answer["finish_reason"]) == (1, "length")


def test_only_the_outputs_asked_for_are_sent(gpt2):
    call = gpt2.call(text_input=COUNTING, parameters={"max_tokens": 1}, outputs=["output_ids"])
    assert call.rest() == [{"output_ids": [642]}]
