"""Files as people save them are decoded alike. A bad one fails alone, with its cause."""

import os
import signal
import threading

import numpy as np
import pytest

from headrace import RequestError
from headrace.api.media_options import MediaOptions
from headrace.media.files.pool import FileDecoders
from support.encoders import humming
from support.recordings import RATE, as_16_bits, audio_file, moving_frames, video_file, wav_file

_SOUND = as_16_bits(humming(4))
_FRAMES = moving_frames(24)
_LIMITS = MediaOptions(max_media_seconds=10, max_image_pixels=10_000)


@pytest.fixture(scope="module")
def decoders():
    return FileDecoders(_LIMITS)


def _as_written_to_a_pipe(file):
    return file[:4] + b"\xff" * 4 + file[8:40] + b"\xff" * 4 + file[44:]


@pytest.mark.parametrize(
    "write",
    [
        wav_file,
        lambda sound: _as_written_to_a_pipe(wav_file(sound)),
        lambda sound: audio_file(sound, "wav", "pcm_f32le", 44100, "stereo"),
        lambda sound: audio_file(sound, "wav", "pcm_mulaw", 8000),
        lambda sound: audio_file(sound, "aiff", "pcm_s16be"),
        lambda sound: audio_file(sound, "flac", "flac", 48000, "stereo"),
        lambda sound: audio_file(sound, "mp3", "libmp3lame", 44100),
        lambda sound: audio_file(sound, "ogg", "libopus", 48000, "stereo"),
        lambda sound: audio_file(sound, "webm", "libopus", 48000, live="1"),
        lambda sound: audio_file(sound, "ipod", "aac", 44100),
    ],
)
def test_audio_at_any_rate_keeps_its_length_and_its_loudness(decoders, write):
    samples = decoders.audio("audio", write(_SOUND), RATE)
    assert len(samples) == pytest.approx(len(_SOUND), abs=RATE // 20)
    assert samples.std() == pytest.approx(_SOUND.std(), rel=0.05)


@pytest.mark.parametrize(
    ("container", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4"), ("matroska", "ffv1")]
)
def test_video_gives_the_frames_that_are_asked_for(decoders, container, codec):
    file = video_file(_FRAMES, container, codec)
    facts = decoders.video_facts("video", file)
    assert (facts.num_frames, facts.fps, facts.width, facts.height) == (24, 4, 64, 48)
    frames = decoders.frames("video", file, [0, 7, 7, 17])
    # Most of these codecs lose detail, so each frame is known by the original that is nearest to it.
    distances = np.abs(frames[:, None].astype(int) - _FRAMES[:18]).mean(axis=(2, 3, 4))
    assert distances.argmin(axis=1).tolist() == [0, 7, 7, 17]


def test_a_phones_rotation_is_applied(decoders):
    frames = decoders.frames("video", video_file(_FRAMES, "mp4", "libx264", rotation=90), [3])
    assert np.abs(frames[0].astype(int) - np.rot90(_FRAMES[3])).mean() < 6


def _half(file):
    return file[: len(file) // 2]


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: b"", "corrupt, or in none of the formats"),
        (lambda: np.random.default_rng(0).bytes(5000), "corrupt"),
        (lambda: _half(wav_file(_SOUND)), "truncated"),
        (lambda: _half(audio_file(_SOUND, "flac", "flac")), "truncated|corrupt"),
        (lambda: _half(audio_file(_SOUND, "mp3", "libmp3lame")), "truncated|corrupt"),
        (lambda: _half(audio_file(_SOUND, "ipod", "aac")), "truncated|corrupt"),
        (lambda: wav_file([]), "no sound|corrupt"),
        (lambda: wav_file(np.zeros(12 * RATE)), r"lasts 12 s or more; the limit is 10 \(max_media_seconds\)"),
        (lambda: audio_file(np.zeros(60 * RATE), "flac", "flac"), "lasts 60 s or more"),
        (lambda: audio_file(np.zeros(60 * RATE), "webm", "libopus", 48000, live="1"), "lasts 11 s or more"),
        (lambda: wav_file(_SOUND[:5], rate=1), "samples a second|lasts"),
        (lambda: audio_file(np.full(999, np.nan), "wav", "pcm_f32le"), "NaN"),
        (lambda: video_file(_FRAMES), "has no audio"),
    ],
)
def test_bad_audio_is_refused_with_its_cause(decoders, write, cause):
    with pytest.raises(RequestError, match=f"^audio .*({cause})"):
        decoders.audio("audio", write(), RATE)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: _half(video_file(_FRAMES)), "truncated"),
        (lambda: _half(video_file(_FRAMES, "mp4", "libx264")), "corrupt"),
        (lambda: _half(video_file(_FRAMES, "avi", "mpeg4")), "truncated|corrupt"),
        (lambda: video_file(moving_frames(2, 128, 96)), r"128 by 96 pixels; the limit is 10000 pixels"),
        (lambda: video_file(moving_frames(1, 800, 800), "mp4", "libx264"), "max_image_pixels"),
        (lambda: video_file(_FRAMES, fps=1), "lasts 24 s or more"),
        (lambda: audio_file(_SOUND, "ipod", "aac"), "has no video"),
    ],
)
def test_bad_video_is_refused_before_it_is_decoded(decoders, write, cause):
    with pytest.raises(RequestError, match=f"^video .*({cause})"):
        decoders.video_facts("video", write())


@pytest.mark.parametrize(
    "playlist",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nfile://{}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile '{}'\n",
    ],
)
def test_a_playlist_opens_no_file(decoders, tmp_path, playlist):
    (tmp_path / "named.wav").write_bytes(wav_file(_SOUND))
    with pytest.raises(RequestError, match="in none of the formats"):
        decoders.audio("audio", playlist.format(tmp_path / "named.wav").encode(), RATE)


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGABRT, "ended by signal 6"), (signal.SIGPROF, "more than 60 s of processor time")]
)
def test_a_decoder_that_dies_fails_only_its_file(decoders, number, cause):
    file = wav_file(_SOUND)
    decoders.audio("audio", file, RATE)
    pid = decoders._idle[-1]._process._process.pid
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(0.2, lambda: (os.kill(pid, number), os.kill(pid, signal.SIGCONT))).start()
    with pytest.raises(RequestError, match=cause):
        decoders.audio("audio", file, RATE)
    assert np.array_equal(decoders.audio("audio", file, RATE), _SOUND)
