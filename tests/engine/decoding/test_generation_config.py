"""A checkpoint's generation config against transformers' `generate`."""

import json
import logging

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    WhisperForConditionalGeneration,
)

from headrace import ExecutorConfig, RequestError, StartupError
from headrace.models.checkpoint.generation_keys import unsupported_keys
from headrace.models.loading import open_model
from support.checkpoints import WHISPER, assert_close, edit_json, random_ids, write_speaking
from support.encoders import humming, linked_copy, random_rows, write_encoder_decoder
from support.library import open_executor, request, run_together

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length constraints")

PROMPT = random_ids(9, 0)
COUNT = 12

# Each case is made from the plain answer, so that it is sure to change that answer.
CASES = {
    "suppress_tokens": lambda plain: {"suppress_tokens": [plain[0], plain[2], 100_000]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:4]},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[1:3], [plain[5]], [2]]},
    "sequence_bias": lambda plain: {"sequence_bias": [[[plain[1], 7], 50.0], [[7, 8], 40.0], [[9], 1.5]]},
    "no_repeat_ngram_size": lambda plain: {"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 50.0]]},
    "encoder_no_repeat": lambda plain: (
        {"encoder_no_repeat_ngram_size": 1, "sequence_bias": [[[PROMPT[3]], 50.0]]}
        | {"begin_suppress_tokens": plain[:1]}
    ),
    "min_new_tokens": lambda plain: {"min_new_tokens": 5, "min_length": 30, "sequence_bias": [[[2], 50.0]]},
    "min_length": lambda plain: {"min_length": 11, "sequence_bias": [[[2], 50.0]]},
    "forced_eos_token_id": lambda plain: {"forced_eos_token_id": 2, "min_new_tokens": 50},
    "max_new_tokens": lambda plain: {"max_new_tokens": 4, "max_length": 30},
    "max_length": lambda plain: {"max_new_tokens": None, "max_length": 11},
}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return write_speaking(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    write_encoder_decoder(folder, "bart")
    edit_json(folder / "generation_config.json", forced_bos_token_id=5)
    return folder


def configured(source, folder, **settings):
    linked_copy(source, folder)
    edit_json(folder / "generation_config.json", **{"max_new_tokens": COUNT} | settings)
    return folder


def transformers_answer(folder, prompt=PROMPT, **options):
    is_seq2seq = json.loads((folder / "config.json").read_text()).get("is_encoder_decoder")
    model = (AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM).from_pretrained(folder)
    return model.generate(torch.tensor([prompt]), **options)[0, 2 if is_seq2seq else len(prompt) :].tolist()


@pytest.mark.lengthy
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", ["decoder", "bart"])
def test_each_key_gives_transformers_tokens(request, tmp_path, kind, case):
    source = request.getfixturevalue(kind)
    plain = transformers_answer(source, max_new_tokens=COUNT)
    folder = configured(source, tmp_path, **CASES[case](plain))
    wanted = transformers_answer(folder)
    assert wanted != plain
    with open_executor(folder, overlap=True) as executor:
        assert executor.generate(PROMPT).token_ids == wanted
        assert executor.generate(PROMPT, max_tokens=len(plain), ignore_generation_config=True).token_ids == plain


@pytest.mark.parametrize("options", [{"speculation": "ngram"}, {"kernels": "reference"}, {"max_num_tokens": 8}])
def test_the_rules_hold_with_drafts_and_in_chunks(decoder, tmp_path, options):
    settings = {"no_repeat_ngram_size": 3, "sequence_bias": [[[7], 9.0], [[7, 8], 20.0]], "forced_eos_token_id": 2}
    folder = configured(decoder, tmp_path, **settings)
    prompts = [PROMPT, [7, 8, 9] * 5]
    with open_executor(folder, max_batch_size=2, **options) as executor:
        results = run_together(executor, list(map(request, prompts)))
    assert [result.token_ids for result in results] == [transformers_answer(folder, prompt) for prompt in prompts]
    assert results[0].finish_reason == "length"


def test_a_request_overrides_the_checkpoint(decoder, tmp_path):
    settings = {"no_repeat_ngram_size": 1, "min_new_tokens": 6, "forced_bos_token_id": 9, "forced_eos_token_id": 2}
    folder = configured(decoder, tmp_path, **settings, sequence_bias=[[[2], 60.0], [[7], 40.0]])
    with open_executor(folder) as executor:
        for prompt, ours, theirs in [
            ([5], {}, {}),
            (PROMPT, {"no_repeat_ngram_size": 0}, {"no_repeat_ngram_size": 0}),
            (PROMPT, {"min_tokens": 0}, {"min_new_tokens": 0}),
            (PROMPT, {"max_tokens": 3}, {"max_new_tokens": 3}),
        ]:
            assert executor.generate(prompt, **ours).token_ids == transformers_answer(folder, prompt, **theirs)
        assert executor.generate(PROMPT, structured_outputs={"choice": ["aaaa"]}, max_tokens=4).text == "aaaa"
        assert executor.generate(PROMPT, open_session=True).token_ids == transformers_answer(folder)


def test_stop_strings_end_the_answer_where_transformers_does(decoder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(decoder)
    letters = tokenizer.encode("mill")
    chain = [[[letters[0]], 30.0], [letters[:2], 60.0], [letters[1:3], 60.0]]
    folder = configured(decoder, tmp_path, sequence_bias=chain, stop_strings=["il"], min_new_tokens=8)
    with open_executor(folder) as executor:
        result = executor.generate(PROMPT)
    assert result.token_ids == transformers_answer(folder, tokenizer=tokenizer) == letters[:3]
    assert (result.text, result.finish_reason) == ("m", "stop")


def test_beams_are_suggested_in_the_log_and_then_give_transformers_tokens(bart, tmp_path, caplog):
    search = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True}
    rules = {"no_repeat_ngram_size": 2, "min_length": 5, "forced_eos_token_id": 2, "sequence_bias": [[[2], 1.5]]}
    folder = configured(bart, tmp_path, **search, **rules)
    options = {"n": 1, "beam_width": 3, "length_penalty": 2.0, "early_stopping": True}
    with caplog.at_level(logging.WARNING), open_executor(folder) as executor:
        assert executor.generate(PROMPT).token_ids == transformers_answer(folder, num_beams=1)
        for seed in range(4):
            prompt = random_ids(9, seed)
            assert executor.generate(prompt, **options).token_ids == transformers_answer(folder, prompt)
    assert "suggests beam search" in caplog.text
    assert json.dumps(options) in caplog.text


def test_config_json_counts_only_without_a_generation_config(decoder, tmp_path):
    plain = transformers_answer(decoder, max_new_tokens=24)
    linked_copy(decoder, tmp_path)
    edit_json(tmp_path / "config.json", suppress_tokens=plain[:1], max_length=20)
    for is_plain in (True, False):
        wanted = transformers_answer(tmp_path, max_new_tokens=24)
        assert (wanted == plain) == is_plain
        with open_executor(tmp_path, max_model_len=len(PROMPT) + 24) as executor:
            assert executor.generate(PROMPT).token_ids == wanted
        (tmp_path / "generation_config.json").unlink(missing_ok=True)


def test_a_key_that_cannot_be_applied_refuses_the_requests_that_it_would_change(decoder, tmp_path):
    folder = configured(decoder, tmp_path, typical_p=0.5, num_beam_groups=2, guidance_scale=1.0, chat_format="chatml")
    with open_executor(folder) as executor:
        assert executor.generate(PROMPT).token_ids == transformers_answer(decoder, max_new_tokens=COUNT)
        for options, key in (({"temperature": 1}, "typical_p"), ({"beam_width": 2}, "num_beam_groups")):
            with pytest.raises(RequestError, match=f"has {key}, which"):
                executor.generate(PROMPT, **options)
            assert executor.generate(PROMPT, **options, max_tokens=1, ignore_generation_config=True).token_ids


def test_every_key_of_the_library_is_known():
    """A key that a later transformers adds fails this test, and is refused until it is sorted."""
    refused = unsupported_keys(dict.fromkeys(vars(GenerationConfig()), 0.5))
    assert set(refused["greedy"]) == {
        *("constraints", "force_words_ids", "dola_layers", "penalty_alpha", "guidance_scale", "max_time"),
        *("encoder_repetition_penalty", "exponential_decay_length_penalty", "token_healing", "watermarking_config"),
        "is_assistant",
    }
    assert unsupported_keys(GenerationConfig._get_default_generation_params()) == {}


@pytest.mark.parametrize(
    "settings",
    [
        {"bad_words_ids": [[5, 256]]},
        {"sequence_bias": {"(5,)": 1.0}},
        {"suppress_tokens": ["a"]},
        {"stop_strings": [5]},
        {"min_new_tokens": -1},
        {"early_stopping": "soon"},
        {"temperature": -1},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_bad_value_is_named(decoder, tmp_path, settings):
    with pytest.raises(StartupError, match=next(iter(settings))):
        open_model(str(configured(decoder, tmp_path, **settings)), ExecutorConfig().load_config)


LANGUAGES = {"lang_to_id": {"<|en|>": 200, "<|nl|>": 201, "<|de|>": 202}, "no_timestamps_token_id": 210}
MULTILINGUAL = LANGUAGES | {"task_to_id": {"translate": 205, "transcribe": 206}, "is_multilingual": True}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    write_encoder_decoder(folder, "whisper")
    edit_json(folder / "generation_config.json", **MULTILINGUAL, _from_model_config=False)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"language": "Dutch", "min_new_tokens": 4, "sequence_bias": [[[2], 50.0]]},
        {"language": "<|de|>", "task": "translate", "forced_decoder_ids": [[1, 200]], "do_sample": True},
        {"task": "translate", "max_new_tokens": None, "max_length": 7},
        {"forced_decoder_ids": [[1, None], [2, 205]], "no_repeat_ngram_size": 1},
        {"forced_decoder_ids": [[1, 201], [2, 206], [3, 210]]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_whisper_opens_a_transcript_as_transformers_does(whisper, tmp_path, settings):
    folder = configured(whisper, tmp_path, **settings)
    model = WhisperForConditionalGeneration.from_pretrained(folder)
    features = random_rows(8, 80)
    with open_executor(folder) as executor:
        for width in (1, 2):
            wanted = model.generate(torch.tensor(features)[None], num_beams=width, return_dict_in_generate=True)
            result = executor.generate([], encoder_input_features=features, beam_width=width)
            assert result.token_ids == wanted.sequences[0, 1:].tolist()


def test_whisper_refuses_what_it_cannot_do(whisper, tmp_path):
    for settings in ({"language": "klingon"}, {"task": "sing"}, {"forced_decoder_ids": [[1, 200], [3, 210]]}):
        (key,) = settings
        with pytest.raises(StartupError, match=key):
            open_model(str(configured(whisper, tmp_path / key, **settings)), ExecutorConfig().load_config)
    timed = configured(whisper, tmp_path / "timed", return_timestamps=True)
    with open_executor(timed) as executor, pytest.raises(RequestError, match="has return_timestamps"):
        executor.generate([], encoder_input_features=random_rows(8, 80))


@torch.no_grad()
def test_a_short_spectrogram_is_padded_as_the_processor_pads(tmp_path):
    extract = AutoProcessor.from_pretrained(WHISPER).feature_extractor
    model = write_encoder_decoder(tmp_path, "whisper", num_mel_bins=80, max_source_positions=100)
    # This clip ends in silence, and its spectrogram is square.
    clip = np.concatenate([humming(0.7), np.zeros(1600)])
    short = extract(clip, sampling_rate=16000, padding="longest").input_features[0]
    whole = extract(clip, sampling_rate=16000, max_length=32000, return_tensors="pt").input_features
    assert short.shape == (80, 80)
    with open_executor(tmp_path) as executor:
        result = executor.generate([], encoder_input_features=short, max_tokens=1, return_encoder_output=True)
    assert_close(result.encoder_output, model.model.encoder(whole).last_hidden_state[0])
