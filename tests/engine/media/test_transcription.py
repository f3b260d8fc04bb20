"""Whisper transcribes files of any length and format as transformers does."""

import asyncio
import itertools

import pytest
import torch
from transformers import GenerationConfig, WhisperForConditionalGeneration, WhisperProcessor
from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor

from headrace import RequestError
from headrace.decoding.logits_processors.timestamps import Timestamps
from headrace.protocol.model_info import TimestampRules
from headrace.runner.logits_editor import LogitsEditor
from headrace_kernels.backends import open_kernels
from headrace_kernels.batch import BatchLimits
from support.checkpoints import WHISPER
from support.library import open_executor, request, run_together
from support.recordings import RATE, SENTENCE, as_16_bits, audio_file, speech, story, wav_file


@pytest.fixture(scope="module")
def whisper():
    with open_executor(WHISPER, dtype="float32") as executor:
        yield executor


@pytest.fixture(scope="module")
def reference():
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    processor = WhisperProcessor.from_pretrained(WHISPER)

    def transcribe(samples, prompt=None, **options):
        """Returns the start, the end and the text of each segment."""
        long = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        inputs = processor(as_16_bits(samples), sampling_rate=RATE, return_tensors="pt", **long)
        if prompt:
            options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
        (segments,) = model.generate(**inputs, return_segments=True, **options)["segments"]
        texts = [processor.tokenizer.decode([one for one in s["tokens"].tolist() if one < 50257]) for s in segments]
        return [
            (round(float(segment["start"]), 2), round(float(segment["end"]), 2), text)
            for segment, text in zip(segments, texts, strict=True)
            if text
        ]

    return transcribe


def _segments(*results):
    return [(one.start, one.end, one.text) for result in results for one in result.segments]


def test_two_minutes_have_transformers_segments_whole_and_streamed(whisper, reference):
    samples = story(120)
    wanted = reference(samples, return_timestamps=True)
    assert wanted[-1][1] > 110

    async def streamed():
        return [result async for result in whisper.stream([], audio=[wav_file(samples)], logprobs=0)]

    results = asyncio.run(streamed())
    assert len(results) >= 4
    assert _segments(*results) == wanted
    assert "".join(result.text for result in results) == "".join(text for *_, text in wanted)
    assert all(len(result.completions[0].scores) == len(result.token_ids) for result in results)
    assert (results[-1].language, results[-1].audio_seconds, results[-1].finish_reason) == ("en", 120, "stop")


@torch.no_grad()
def test_the_probability_of_no_speech_is_the_models_and_changes_no_answer(whisper):
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    inputs = WhisperProcessor.from_pretrained(WHISPER)(as_16_bits(speech()), sampling_rate=RATE, return_tensors="pt")
    wanted = model(**inputs, decoder_input_ids=torch.tensor([[50258]])).logits[0, 0].softmax(0)[50362]
    plain, scored = (
        whisper.transcribe(wav_file(speech()), language="en", return_timestamps=True, logprobs=count)
        for count in (None, 0)
    )
    assert scored.segments[0].no_speech_prob == pytest.approx(float(wanted), rel=1e-2)
    assert _segments(scored) == _segments(plain)
    assert not any(position.others for position in scored.completions[0].scores)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"language": "German", "translate": True}, {"language": "de", "task": "translate"}),
        ({"transcript_prompt": "Night, snow.", "language": "en"}, {"prompt": "Night, snow.", "language": "en"}),
        ({"beam_width": 3, "language": "en"}, {"num_beams": 3, "language": "en"}),
        ({"max_tokens": 4}, {"max_new_tokens": 4}),
    ],
    ids=str,
)
def test_a_sentence_has_transformers_text(whisper, reference, ours, theirs):
    samples = speech("Der Hund ist sehr klein.", "de") if ours.get("translate") else speech()
    result = whisper.transcribe(wav_file(samples), **ours)
    assert result.text == "".join(text for *_, text in reference(samples, **theirs))
    assert result.segments == []


@pytest.mark.parametrize("num_sounding", [0, 1, 1501, 2990, 2991, 2993, 3000])
def test_the_silence_that_ends_a_window_changes_no_state_of_the_encoder(whisper, num_sounding):
    features = torch.full((3000, 80), -0.7)
    features[:num_sounding] = torch.rand(num_sounding, 80, generator=torch.Generator().manual_seed(0))
    result = whisper.generate([], encoder_input_features=features.numpy(), return_encoder_output=True, max_tokens=1)
    with torch.no_grad():
        encoder = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32).get_encoder()
        wanted = encoder(features.T[None]).last_hidden_state[0]
    torch.testing.assert_close(torch.tensor(result.encoder_output), wanted, atol=5e-3, rtol=1e-3)


def test_every_format_gives_the_same_words(whisper):
    files = [
        wav_file(speech()),
        audio_file(speech(), "wav", "pcm_s24le", 96000, "stereo"),
        audio_file(speech(), "flac", "flac", 22050),
        audio_file(speech(), "mp3", "libmp3lame", 44100, "stereo"),
        audio_file(speech(), "ogg", "libopus", 48000),
        audio_file(speech(), "ipod", "aac", 44100),
    ]
    results = run_together(whisper, [request([], audio=[file], language="en") for file in files])
    assert [result.text.replace(",", "").split() for result in results] == [SENTENCE.replace(",", "").split()] * 6
    assert [result.audio_seconds for result in results] == pytest.approx([len(speech()) / RATE] * 6, abs=0.1)


def test_a_cancelled_recording_ends_between_or_inside_windows(whisper):
    request_id = whisper.enqueue_request(request([], streaming=True, audio=[wav_file(story(120))]))
    (first, *_) = whisper.await_responses(request_id, timeout=120)
    assert not first.is_final
    whisper.cancel_request(request_id)
    responses = whisper.await_responses(request_id, timeout=120)
    assert responses[-1].result.finish_reason == "abort"
    assert whisper._loop.num_open == 0


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {"language": "Elvish"}, "language is 'Elvish'"),
        ([], {"stop": "dog"}, "stop cannot be combined with audio"),
        ([], {"n": 2}, "n cannot be combined with audio"),
        ([], {"transcript_prompt": "word " * 300}, "transcript_prompt has"),
        ("<|startoftranscript|>", {}, "prompt cannot be combined with audio"),
        ([], {"audio": "https://example.com/a.wav"}, "the server fetches none"),
        ([], {"audio": b"\0" * 99}, "audio is corrupt, or in none of the formats"),
        ([], {"audio": (), "language": "en"}, "language applies only when Whisper transcribes a file"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(whisper, prompt, options, cause):
    with pytest.raises(RequestError, match=cause):
        whisper.generate(prompt, **{"audio": wav_file(speech())} | options)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_rules_for_timestamps_ban_what_transformers_bans(backend):
    rules = TimestampRules(no_timestamps_id=20, eos_id=15, max_initial_index=3)
    settings = GenerationConfig(no_timestamps_token_id=20, eos_token_id=15, max_initial_timestamp_index=3)
    theirs = WhisperTimeStampLogitsProcessor(settings, begin_index=1)
    kernels = open_kernels(backend, torch.device("cpu"), torch.float32)
    logits = kernels.buffer(1, 32, torch.float32)
    editor = LogitsEditor(kernels, kernels.batch(BatchLimits(2, 8, 32), 1, 1), logits, {})
    torch.manual_seed(0)
    for length in range(5):
        for transcript in itertools.product([3, 21, 25], repeat=length):
            token_ids = [16, *transcript]
            logits[:] = 3 * torch.randn(32)
            wanted = theirs(torch.tensor([token_ids]), logits.clone())
            editor.apply([(0, edit) for edit in Timestamps(rules, 1, 32).edits(None, token_ids)])
            assert torch.equal(logits, wanted), transcript
    kernels.close()
