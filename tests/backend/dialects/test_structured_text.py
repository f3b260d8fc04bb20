"""Schemas, stop strings and the texts of log-probs on a real model, in each dialect that has them."""

import json

import pytest

from support.checkpoints import SMOLLM, tokenizer_of
from support.serving import joined, rows

RIVER = {
    "properties": {"name": {"title": "Name", "type": "string"}, "navigable": {"title": "Navigable", "type": "boolean"}},
    "required": ["name", "navigable"],
    "title": "River",
    "type": "object",
}
ONLY_THE_ANSWER = {"exclude_input_in_output": True}


def chat(text):
    messages = [{"role": "user", "content": text}]
    return tokenizer_of(SMOLLM).apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("model", "river"),
    [("headrace", "Shannon"), ("vllm_model", "Nile"), ("ensemble", "Amazon"), ("tensorrt_llm_bls", "Rhine")],
)
def test_objects_get_only_their_named_keys(smollm, model, river):
    described = {"structured_outputs": json.dumps({"json": RIVER}), "temperature": 0}
    guide = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(RIVER)}
    body = {"headrace": described, "vllm_model": described | ONLY_THE_ANSWER}.get(model, guide | ONLY_THE_ANSWER)
    answer = smollm.generate(model, text_input=chat(f"Describe the {river} river in JSON."), max_tokens=120, **body)
    assert list(json.loads(answer["text_output"])) == ["name", "navigable"]


def test_objects_get_only_their_named_keys_from_token_ids(smollm):
    prompt = tokenizer_of(SMOLLM).encode(chat("Describe the Nile river in JSON."))
    guide = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(RIVER)}
    inputs = rows(input_ids=prompt, input_lengths=len(prompt), request_output_len=120, **guide, **ONLY_THE_ANSWER)
    token_ids = smollm.infer("tensorrt_llm", **inputs)["output_ids"][0][0]
    assert list(json.loads(tokenizer_of(SMOLLM).decode(token_ids, skip_special_tokens=True))) == ["name", "navigable"]


@pytest.mark.parametrize("model", ["headrace", "vllm_model", "ensemble", "tensorrt_llm_bls"])
def test_a_special_token_is_a_stop_string(smollm, model):
    def text(stop):
        keys = {"sampling_parameters": json.dumps({"stop": [stop], "temperature": 0, "max_tokens": 6})}
        words = {"stop_words": stop, "max_tokens": 6}
        body = {"headrace": keys, "vllm_model": keys | ONLY_THE_ANSWER}.get(model, words | ONLY_THE_ANSWER)
        prompt = chat("Hi").removesuffix("\n<|im_start|>assistant\n")
        return smollm.generate(model, text_input=prompt, **body)["text_output"]

    assert text("<|endoftext|>").startswith("\nassistant")
    assert text("<|im_start|>") == "\n"


@pytest.mark.parametrize("stream", [False, True])
def test_the_tokens_of_vllms_log_probs_join_to_the_text(smollm, stream):
    keys = json.dumps({"structured_outputs": {"choice": ["a 鰻"]}, "logprobs": 1, "temperature": 0})
    inputs = {"text_input": "Say:", "sampling_parameters": keys, "return_logprobs": True, **ONLY_THE_ANSWER}
    responses = smollm.call("vllm_model", stream=stream, **inputs).rest()
    places = [place for text in joined(responses, "logprobs") for place in json.loads(text)]
    assert "".join(next(iter(place.values()))["decoded_token"] for place in places) == joined(responses) == "a 鰻"
