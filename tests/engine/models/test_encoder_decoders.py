"""T5, BART and Whisper against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoProcessor, WhisperForConditionalGeneration

from headrace import RequestError, StartupError
from headrace.runner.encoder_runner import EncoderRunner
from headrace_kernels import BACKENDS
from support.checkpoints import FLAN_T5, T5, WHISPER, assert_close, logits_of, random_ids, tokenizer_of
from support.encoders import ENCODER_DECODERS, humming, random_rows, write_encoder_decoder
from support.library import open_executor, preemptions, request, run_together

SCORED = {"max_tokens": 6, "ignore_eos": True, "return_generation_logits": True}
ARTICLE = (
    "The mill stood by the river for three hundred years. A channel called the headrace brought water to its wheel, "
    "and another carried it away. Last spring the town council voted to restore both, and work will begin in May."
)
CASES = [
    pytest.param(name, form, marks=[pytest.mark.slow] * (form == "cuda"))
    for name in ENCODER_DECODERS
    for form in BACKENDS
    if form != "cuda" or name == "t5"
]


@pytest.mark.parametrize(("name", "form"), CASES)
@torch.no_grad()
def test_tiny_models_give_transformers_logits(tmp_path, name, form):
    model, requests, inputs = write_encoder_decoder(tmp_path, name), [], []
    for seed, (length, start) in enumerate([(1, None), (33, random_ids(37, 0)), (70, [1, 9])]):
        options = SCORED | {"decoder_prompt": start, "return_encoder_output": seed > 0}
        if name == "whisper":
            features = random_rows(8, 80, seed=seed)
            requests.append(request([], encoder_input_features=features.T if seed else features, **options))
            inputs.append(torch.from_numpy(features)[None])
        else:
            requests.append(request(random_ids(length, seed), **options))
            inputs.append(torch.tensor([random_ids(length, seed)]))
    with open_executor(tmp_path, kernels=form, max_num_tokens=24, max_batch_size=4, overlap=True) as executor:
        results = run_together(executor, requests)
    for source, start, result in zip(inputs, ([1], [1, *random_ids(37, 0)], [1, 9]), results, strict=True):
        wanted = model(source, decoder_input_ids=torch.tensor([start + result.token_ids[:-1]]))
        assert_close(logits_of(result), wanted.logits[0, len(start) - 1 :])
        assert result.num_input_tokens == wanted.encoder_last_hidden_state.shape[1]
        if len(start) > 1:
            assert_close(result.encoder_output, wanted.encoder_last_hidden_state[0])


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        (T5, "summarize: "),
        pytest.param(FLAN_T5, "Translate to German: ", marks=pytest.mark.slow),
        pytest.param("facebook/bart-large-cnn", "", marks=pytest.mark.large),
    ],
)
def test_real_checkpoints_give_transformers_text_greedily_and_with_beams(name, prefix):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32), tokenizer_of(name)
    start, inputs = [0] if prefix else [2, 0], tokenizer(prefix + ARTICLE, return_tensors="pt")
    with open_executor(name, dtype="float32") as executor:
        for width in (1, 3):
            beams = {"length_penalty": 1.0, "early_stopping": False} if width > 1 else {}
            wanted = model.generate(**inputs, max_new_tokens=15 + len(start), num_beams=width, **beams)[0].tolist()
            result = executor.generate(prefix + ARTICLE, max_tokens=16, beam_width=width)
            assert start + result.token_ids == wanted
            assert result.text == tokenizer.decode(wanted, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        first = executor.generate(prefix + ARTICLE, max_tokens=1, ignore_eos=True)
        chosen = executor.generate(prefix + ARTICLE, structured_outputs={"choice": [first.text, "no"]})
        assert (chosen.text, chosen.token_ids) == (first.text, first.token_ids)


def test_whisper_transcribes_as_transformers_does():
    features = AutoProcessor.from_pretrained(WHISPER)(humming(3), sampling_rate=16000).input_features
    model, features = WhisperForConditionalGeneration.from_pretrained(WHISPER), torch.tensor(np.array(features))
    german = "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
    with open_executor(WHISPER, dtype="float32") as executor:
        for prompt, language in (("", None), (german, "de")):
            wanted = model.generate(features, language=language, max_new_tokens=8, return_dict_in_generate=True)
            result = executor.generate(prompt, encoder_input_features=features[0], max_tokens=8 if prompt else 11)
            assert result.token_ids == wanted.sequences[0, 4 if prompt else 1 :].tolist()
        chosen = executor.generate(
            "", encoder_input_features=features[0], structured_outputs={"choice": ["up", "down"]}
        )
        assert chosen.text in ("up", "down")
        for options, message in [
            ({}, "encoder_input_features is required"),
            ({"encoder_input_features": features[0], "decoder_prompt": "Hello"}, "must hold the id 50258"),
            ({"encoder_input_features": np.zeros((81, 3000))}, "must have 80 mel bins"),
            ({"encoder_input_features": np.zeros((3002, 80))}, "at most 3000 frames"),
        ]:
            with pytest.raises(RequestError, match=message):
                executor.generate("", **options)


def test_a_source_is_encoded_once_and_names_the_decoders_blocks(tmp_path, monkeypatch):
    encoded, run = [], EncoderRunner.run
    write_encoder_decoder(tmp_path, "t5")
    start, (one, other) = random_ids(40, 9), (random_ids(50, seed) for seed in range(2))
    with open_executor(tmp_path) as executor:
        monkeypatch.setattr(EncoderRunner, "run", lambda *args: encoded.extend(args[1]) or run(*args))
        asked = [(one, {"n": 3}), (other, {}), (one, {}), (one, {"cache_salt": "apart"})]
        results = [executor.generate(source, decoder_prompt=start, max_tokens=2, **own) for source, own in asked]
    assert [result.num_cached_tokens for result in results] == [0, 0, 32, 0]
    assert [engine_request.encoder_input.token_ids for engine_request, _ in encoded] == [one, other, one]


def test_small_pools_change_no_answer(tmp_path):
    write_encoder_decoder(tmp_path, "bart")
    requests = [request(random_ids(20 + 9 * seed, seed), max_tokens=70, ignore_eos=True) for seed in range(9)]
    with open_executor(tmp_path, device="cpu") as executor:
        wanted = [run_together(executor, [one])[0].token_ids for one in requests]
    with open_executor(tmp_path, device="cpu", kv_cache_tokens=200, overlap=True) as executor:
        assert [result.token_ids for result in run_together(executor, requests)] == wanted
        assert preemptions(executor) > 0


@torch.no_grad()
def test_the_encoder_takes_embeddings(tmp_path):
    model, rows = write_encoder_decoder(tmp_path, "bart"), random_rows(5, 48)
    with open_executor(tmp_path) as executor:
        for own in (rows, -rows):
            result = executor.generate([], prompt_embeds=own, **SCORED)
            wanted = model(
                inputs_embeds=torch.tensor(own)[None], decoder_input_ids=torch.tensor([[1, *result.token_ids]])
            )
            assert_close(logits_of(result), wanted.logits[0, :-1])


def test_what_cannot_work_is_refused(tmp_path, tiny):
    write_encoder_decoder(tmp_path, "t5")
    for options in ({"max_attention_window": 40}, {"speculation": "lookahead"}):
        with pytest.raises(StartupError, match=r"max_attention_window|lookahead"):
            open_executor(tmp_path, **options)
    cases = {
        tmp_path: [
            ([5] * 513, {}, r"513 tokens; the limit is 512 \(max_model_len\)"),
            ([5], {"decoder_prompt": [5] * 511}, "decoder_prompt has 512 tokens"),
            ([5], {"decoder_prompt": [211]}, "decoder_prompt has 211"),
            ([5], {"open_session": True}, "a session keeps only tokens"),
            ([5], {"embed": True}, "embed needs an encoder, or a decoder"),
            ([5], {"encoder_input_features": [[1.0]]}, "reads text"),
        ],
        tiny: [([5], {"decoder_prompt": [5]}, "needs an encoder-decoder")],
    }
    for model, own in cases.items():
        with open_executor(model) as executor:
            for prompt, options, message in own:
                with pytest.raises(RequestError, match=message):
                    executor.generate(prompt, **options)
