"""Transcripts, labels and sparse embeddings, through the gateway and the native dialect."""

import base64
import json

import numpy as np
import openai
import pytest
import transformers
from sentence_transformers import SparseEncoder
from sentence_transformers.sentence_transformer.modules import Transformer
from sentence_transformers.sparse_encoder.modules import SpladePooling

from headrace_triton.cli import main
from support.checkpoints import WHISPER, assert_close
from support.encoders import write_bert
from support.gateway import fetch, openai_client
from support.recordings import SENTENCE, audio_file, speech, story, wav_file
from support.serving import Server

_TEXTS = ["Ada wrote from Zürich.", "The mill was a bore."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("labels")


@pytest.fixture(scope="module")
def server(folder):
    labels = dict(enumerate(["O", "I-LOC", "I-PER", "B-PER"]))
    write_bert(folder / "judge", family="distilbert", kind=transformers.AutoModelForSequenceClassification)
    write_bert(folder / "tagger", kind=transformers.AutoModelForTokenClassification, id2label=labels)
    masked = write_bert(folder / "masked", kind=transformers.AutoModelForMaskedLM)
    modules = [Transformer(str(masked), transformer_task="fill-mask"), SpladePooling()]
    SparseEncoder(modules=modules, device="cpu").save(str(folder / "sparse"))
    for name in ("judge", "tagger", "sparse", "whisper"):
        model = WHISPER if name == "whisper" else folder / name
        flags = f"--name={name}", f"--served-model-name={name}", "--dialects=native", "--dtype=float32"
        assert main(["init", str(model), str(folder), *flags]) == 0
    with Server(folder / "model_repository", "--", "--model-load-thread-count=4", openai=True) as server:
        yield server


@pytest.fixture
def audio(server):
    with openai_client(server.openai) as client:
        yield client.audio


def test_a_transcript_in_each_format_whole_and_streamed(audio):
    asked = {"model": "whisper", "file": ("hello.mp3", audio_file(speech(), "mp3", "libmp3lame", 44100))}
    answer = audio.transcriptions.create(**asked, language="en", temperature=0)
    assert (answer.text, answer.usage.seconds) == (SENTENCE, 3)
    assert audio.transcriptions.create(**asked, response_format="text") == SENTENCE + "\n"
    *deltas, done = audio.transcriptions.create(**asked, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == SENTENCE
    assert audio.transcriptions.create(**asked, response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:00:0")
    german = {"model": "whisper", "file": wav_file(speech("Guten Morgen, meine Damen und Herren.", "de"))}
    transcript = audio.transcriptions.create(**german, language="de").text
    assert audio.translations.create(**german, extra_body={"language": "de"}).text != transcript


def test_long_audio_has_the_same_segments_everywhere(server, audio):
    file = wav_file(story(40))
    native = server.generate("whisper", audio=base64.b64encode(file).decode())
    segments = json.loads(native["segments"])
    assert (native["language"], native["audio_seconds"]) == ("en", 40)
    assert segments[-1]["end"] > 35

    asked = {"model": "whisper", "file": file}
    verbose = audio.transcriptions.create(**asked, response_format="verbose_json", timestamp_granularities=["segment"])
    assert [(one.start, one.end, one.text) for one in verbose.segments] == [
        (one["start"], one["end"], one["text"]) for one in segments
    ]
    assert all(-3 < one.avg_logprob < 0 for one in verbose.segments)
    subtitles = audio.transcriptions.create(**asked, response_format="srt")
    number, times, text = subtitles.split("\n\n")[1].split("\n")
    assert (number, text) == ("2", segments[1]["text"].strip())
    assert times == " --> ".join(f"00:00:{segments[1][side]:06.3f}".replace(".", ",") for side in ("start", "end"))
    *deltas, _ = audio.transcriptions.create(**asked, response_format="srt", stream=True)
    assert len(deltas) > 1
    assert "".join(event.delta for event in deltas) == subtitles


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"file": b"No sound."}, "file is corrupt"),
        ({"file": b""}, "file is"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"include": ["logprobs"]}, "include"),
        ({"language": "xx"}, "language is 'xx'"),
        ({"temperature": -1}, "temperature"),
        ({"extra_body": {"langauge": "en"}}, "did you mean 'language'"),
        ({"model": "judge"}, "Whisper|audio"),
    ],
)
def test_a_bad_request_for_a_transcript_names_its_cause(audio, changes, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        audio.transcriptions.create(**{"model": "whisper", "file": wav_file(speech())} | changes)


def test_labels_and_entities_are_the_pipelines(server, folder):
    status, answer = fetch(server.openai, "/classify", {"model": "judge", "input": _TEXTS})
    assert status == 200, answer
    wanted = transformers.pipeline("text-classification", str(folder / "judge"))(_TEXTS)
    assert [entry["label"] for entry in answer["data"]] == [one["label"] for one in wanted]
    assert_close([max(entry["probs"]) for entry in answer["data"]], [one["score"] for one in wanted])
    assert json.loads(server.generate("judge", text_input=_TEXTS[0])["labels"]) == answer["data"][0]["labels"]

    _, answer = fetch(
        server.openai, "/classify", {"model": "tagger", "input": _TEXTS, "aggregation_strategy": "simple"}
    )
    wanted = transformers.pipeline("token-classification", str(folder / "tagger"), aggregation_strategy="simple")(
        _TEXTS
    )
    assert all(wanted)
    assert [[(one["label"], one["start"], one["end"]) for one in entry["entities"]] for entry in answer["data"]] == [
        [(one["entity_group"], one["start"], one["end"]) for one in entities] for entities in wanted
    ]
    for path, body in (("/v1/embeddings", {"input": "a"}), ("/rerank", {"query": "a", "documents": ["b"]})):
        assert fetch(server.openai, path, {"model": "tagger", **body})[0] == 400
    assert fetch(server.openai, "/classify", {"model": "sparse", "input": "a"})[0] == 400


def test_sparse_embeddings_are_sentence_transformers(server, folder):
    _, answer = fetch(server.openai, "/embed_sparse", {"model": "sparse", "inputs": _TEXTS})
    wanted = SparseEncoder(str(folder / "sparse"), device="cpu").encode(_TEXTS, convert_to_sparse_tensor=False)
    got = np.zeros(wanted.shape)
    for row, entries in zip(got, answer, strict=True):
        row[[one["index"] for one in entries]] = [one["value"] for one in entries]
    assert_close(got, wanted)
    assert fetch(server.openai, "/embed_sparse", {"model": "judge", "inputs": "a"})[0] == 400
