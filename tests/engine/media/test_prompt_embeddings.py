"""Embeddings and images as input."""

import base64
import itertools

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from headrace import RequestError
from headrace.media.tower import Tower
from headrace_kernels import BACKENDS
from support.checkpoints import TINY_VOCABULARY, assert_close, logits_of, random_ids, reference_of, write_tiny
from support.encoders import as_file, picture, random_rows, vision_logits, write_vision_model
from support.library import open_executor, request, run_together

SCORED = {"max_tokens": 4, "ignore_eos": True, "return_generation_logits": True}
WORDS = " ".join(f"w{index}" for index in range(40))
FAMILIES = {
    "gpt2": {"family": "gpt2"},
    "gemma2": {"family": "gemma2", "head_dim": 16},
    "granite": {"family": "granite", "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "olmo2": {"family": "olmo2"},
}


def on_forms(names):
    cases = [(name, form) for name in names for form in BACKENDS if form == "cpu" or name == next(iter(names))]
    return [pytest.param(*case, marks=[pytest.mark.sweep] * (case[1] == "cuda")) for case in cases]


@pytest.mark.parametrize(("family", "form"), on_forms(FAMILIES))
@torch.no_grad()
def test_tables_and_whole_prompts_give_transformers_logits(tmp_path, family, form):
    model, table = reference_of(write_tiny(tmp_path, **FAMILIES[family])), random_rows(50, 72)
    look_up, changed = model.get_input_embeddings(), np.concatenate([table[:49], -table[49:]])
    tuned = [*random_ids(35, 0), *range(TINY_VOCABULARY + 49, TINY_VOCABULARY + 19, -1), 7]
    requests = [request(tuned, prompt_embedding_table=own, **SCORED) for own in (table, changed, table)]
    requests += [request([], prompt_embeds=own, **SCORED) for own in (table, table[::-1], changed)]
    with open_executor(tmp_path, kernels=form, max_num_tokens=40, max_batch_size=2) as executor:
        results = [run_together(executor, [one])[0] for one in requests]
    for one, result in zip(requests, results, strict=True):
        config = one.sampling_config
        rows = torch.tensor((config.prompt_embedding_table if one.prompt else config.prompt_embeds).copy())
        ids = [*(one.prompt or range(TINY_VOCABULARY, TINY_VOCABULARY + 50)), *result.token_ids[:-1]]
        inputs = torch.cat([look_up(torch.arange(TINY_VOCABULARY)), rows])[ids]
        assert_close(logits_of(result), model(inputs_embeds=inputs[None]).logits[0, -4:])
    assert [result.num_cached_tokens for result in results] == [0, 32, 64, 0, 0, 32]


def test_bad_embeddings_are_refused(tiny):
    rows = random_rows(2, 72)
    with open_executor(tiny) as executor:
        for prompt, options, message in [
            ([213], {"prompt_embedding_table": rows}, "token ids are from 0 to 212"),
            ([5], {"prompt_embedding_table": rows[:, 1:]}, "rows of 71 values, but the model's have 72"),
            ([5], {"prompt_embeds": rows}, "must be empty"),
            ([], {"prompt_embeds": rows * np.inf}, "finite"),
            ([], {"prompt_embeds": np.zeros((512, 72))}, "the limit is 511"),
            ([], {"prompt_embeds": rows, "prompt_embedding_table": rows}, "cannot be combined"),
            ([5, 211, 6], {"prompt_embedding_table": rows, "prompt_logprobs": 1}, "prompt_logprobs_start above 1"),
            ([211], {"prompt_embedding_table": rows, "open_session": True}, "a session keeps only tokens"),
            ([5], {"images": [as_file(picture(0))]}, "needs a model with a vision tower"),
        ]:
            with pytest.raises(RequestError, match=message):
                executor.generate(prompt, **options)


@pytest.mark.parametrize(("family", "form"), on_forms(["llava", "idefics3"]))
def test_images_give_transformers_logits(tmp_path, monkeypatch, family, form):
    (model, processor), count, encode = write_vision_model(tmp_path, family), itertools.count(), Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda *args: (next(count), encode(*args))[1])
    first, second = picture(0), picture(1, width=20)
    asked = [(f"{WORDS} <image> w1 <image> w0", own) for own in ([first, second], [second, first], [first, second])]
    asked += [(WORDS, [])]
    with open_executor(tmp_path, kernels=form, max_num_tokens=50, max_batch_size=2) as executor:
        results = [executor.generate(text, images=list(map(as_file, images)), **SCORED) for text, images in asked]
        url = "data:image/png;base64," + base64.b64encode(as_file(first)).decode()
        parts = [{"type": "text", "text": "w5"}, {"type": "image_url", "image_url": {"url": url}}]
        results.append(executor.generate([{"role": "user", "content": parts}], **SCORED))
    for (text, images), result in zip([*asked, ("w5 <image> w0", [first])], results, strict=True):
        length, wanted = vision_logits(model, processor, text, images, result.token_ids)
        assert_close(logits_of(result), wanted)
        assert result.num_input_tokens == length
    assert [result.num_cached_tokens for result in results[:3]] == [0, 32, (results[0].num_input_tokens - 1) // 32 * 32]
    assert next(count) == 2


def test_a_bad_image_fails_its_own_request(tmp_path):
    write_vision_model(tmp_path, "llava")
    good = as_file(picture(0))
    cases = [
        ([good[:200]], r"images[0] is corrupt"),
        ([b"\x00not a picture"], "in none of the formats"),
        ([as_file(picture(0), "TIFF")], "in none of the formats"),
        ([as_file(Image.new("1", (3000, 3000)))], "3000 by 3000 pixels; the limit is 1000000"),
        ([b"P6 90000 90000 255\n"], "too many pixels"),
        ([as_file(Image.new("1", (1, 3000)))], "times as long as it is wide"),
        (["http://127.0.0.1:9/cat.png"], "the server fetches none"),
        (["/home/cat.png"], "not base64"),
        ([], "has 0 elements, but the prompt has 1 image tokens"),
        ([good] * 4, "the limit is 3 (max_images)"),
    ]
    requests = [request("<image> w1", images=images, max_tokens=2) for images, _ in cases]
    requests += [request("<image> " * 3, images=[good] * 3), request("<image>", images=[base64.b64encode(good)])]
    with open_executor(tmp_path, max_image_pixels=10**6, max_images=3, max_model_len=150) as executor:
        *refused, (served,) = executor.await_responses(executor.enqueue_requests(requests))
    for (response,), message in zip(refused, [*(one for _, one in cases), "the prompt has 192 tokens"], strict=True):
        assert isinstance(response.error, RequestError)
        assert message in response.error_msg
    assert served.result.num_input_tokens == 64


@pytest.mark.large
def test_smolvlm_describes_a_picture_as_transformers_does():
    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).ellipse((320, 20, 480, 180), "red")
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What color is the circle?"}]}]
    with open_executor(name, dtype="float32") as executor:
        result = executor.generate(messages, images=[as_file(image)], max_tokens=8, return_generation_logits=True)
    processor, model = (
        AutoProcessor.from_pretrained(name),
        AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32),
    )
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    assert_close(logits_of(result), vision_logits(model, processor, text, [image], result.token_ids)[1])
    assert "red" in result.text.lower()
