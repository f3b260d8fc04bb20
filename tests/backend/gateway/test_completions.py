"""Completions and the tokenizer's routes."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.chats import ASK, TIDE
from support.gateway import events_of, fetch

GREEDY = {"model": "talker", "temperature": 0, "max_tokens": 5}


@pytest.fixture(scope="module")
def tokenizer(gateway, gateway_folder):
    return AutoTokenizer.from_pretrained(gateway_folder / "talker")


def test_more_prompts_than_the_queue_holds_are_answered_in_order(client, tokenizer):
    prompts = [f"Number {index} is" for index in range(40)]
    alone = [client.completions.create(**GREEDY, prompt=prompt).choices[0].text for prompt in prompts]
    for given in (prompts, tokenizer(prompts)["input_ids"]):
        completion = client.completions.create(**GREEDY, prompt=given)
        assert [(choice.index, choice.text) for choice in completion.choices] == list(enumerate(alone))
        assert completion.usage.completion_tokens == 200


def test_a_stream_of_several_prompts_and_choices_joins_to_the_whole(gateway, client):
    """The SDK's type wants a finish reason in every chunk, which not even OpenAI sends."""
    body = {"model": "talker", "prompt": ["High", "Low"], "n": 2, "seed": 3}
    completion = client.completions.create(**body)
    *chunks, last = events_of(gateway.openai, "/v1/completions", body | {"stream_options": {"include_usage": True}})
    texts = [""] * 4
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
    assert texts == [choice.text for choice in completion.choices]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4 * 16)


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("prompt", ["High water at Cork", "High"])
def test_an_echo_has_transformers_log_probs(gateway, gateway_folder, tokenizer, prompt, max_tokens):
    body = GREEDY | {"prompt": prompt, "max_tokens": max_tokens, "echo": True, "logprobs": 1, "return_token_ids": True}
    (choice,) = fetch(gateway.openai, "/v1/completions", body)[1]["choices"]
    token_ids = choice["prompt_token_ids"] + choice["token_ids"]
    assert token_ids[: len(token_ids) - max_tokens] == tokenizer(prompt)["input_ids"]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(gateway_folder / "talker")(torch.tensor([token_ids])).logits
    wanted = logits[0, :-1].log_softmax(-1)
    logprobs = choice["logprobs"]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    chosen = [float(row[token_id]) for row, token_id in zip(wanted, token_ids[1:], strict=True)]
    assert logprobs["token_logprobs"][1:] == pytest.approx(chosen, abs=1e-3)
    best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
    assert best == pytest.approx(wanted.max(-1).values.tolist(), abs=1e-3)
    assert "".join(logprobs["tokens"]) == choice["text"]
    assert all(map(choice["text"].startswith, logprobs["tokens"], logprobs["text_offset"]))


def test_a_truncated_prompt_keeps_its_end(client):
    extra = {"truncate_prompt_tokens": 2}
    cut = client.completions.create(**GREEDY, prompt="Now it is high water", extra_body=extra)
    assert cut.choices[0].text == client.completions.create(**GREEDY, prompt=" high water").choices[0].text
    assert cut.usage.prompt_tokens == 2


def test_tokenize_and_detokenize_agree_with_transformers(gateway, tokenizer):
    def post(path, **body):
        status, answer = fetch(gateway.openai, path, {"model": "talker"} | body)
        assert status == 200, answer
        return answer

    text = "Hôpital <|im_end|> 水"
    answer = post("/tokenize", prompt=text, return_token_strs=True)
    token_ids = tokenizer(text)["input_ids"]
    assert answer == {
        "count": len(token_ids),
        "max_model_len": 2**15,
        "tokens": token_ids,
        "token_strs": tokenizer.convert_ids_to_tokens(token_ids),
    }
    assert post("/detokenize", tokens=token_ids) == {"prompt": text}
    chat = tokenizer.apply_chat_template(ASK, tools=[TIDE], add_generation_prompt=True)["input_ids"]
    assert post("/tokenize", messages=ASK, tools=[TIDE])["tokens"] == chat
    assert post("/tokenize", prompt="")["count"] == 0
    assert post("/tokenize", prompt=" a" * 40_000)["count"] == 40_000
