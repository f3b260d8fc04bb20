"""Images, video and audio give transformers' logits, in chunks and from the caches, in each kind of model."""

import numpy as np
import pytest
from transformers.video_utils import VideoMetadata

from headrace import RequestError
from support.checkpoints import assert_close, logits_of
from support.encoders import as_file, humming, picture
from support.heads import Eagle3
from support.library import open_executor, request, run_together
from support.multimodal import Reference, write_multimodal
from support.recordings import as_16_bits, moving_frames, video_file, wav_file
from support.serving import Server

_MAIN = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen4_exp", "gemma3", "gemma4", "mistral3"]
_VARIANTS = ["qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "qwen4", "qwen4_moe", "gemma4_unified"]
_IMAGES = [picture(0, 150, 100), picture(1, 70, 130)]
_FRAMES = moving_frames(8)
_SOUND = as_16_bits(humming(1.7))
_SMALL_STEPS = {"dtype": "float32", "max_num_tokens": 80, "max_batch_size": 4, "max_model_len": 2048}


def _video():
    return _FRAMES, VideoMetadata(len(_FRAMES), 4.0, 64, 48, 2.0)


def _asked(reference, **options):
    bans = dict.fromkeys(reference.media_ids(), -np.inf)
    return {"max_tokens": 4, "ignore_eos": True, "return_generation_logits": True, "logit_bias": bans} | options


def _assert_matches(reference, result, inputs):
    assert result.num_input_tokens == inputs["input_ids"].shape[1]
    assert_close(logits_of(result), reference.logits(inputs, result.token_ids))


def _cases(reference):
    """Returns the text, Headrace's files and transformers' files of a request for each kind that the model has."""
    marks = reference.marks
    cases = [("Only text, which must not get what other rows of its step need.", {}, {})]
    if hasattr(reference.processor, "image_processor"):
        text = f"Compare\n{marks['image']}\nwith this one: {marks['image']}"
        cases.append((text, {"images": list(map(as_file, _IMAGES))}, {"images": _IMAGES}))
    if hasattr(reference.processor, "video_processor"):
        text = f"Watch {marks['video']} and then see {marks['image']} again."
        files = {"videos": [video_file(_FRAMES)], "images": [as_file(_IMAGES[1])]}
        cases.append((text, files, {"videos": [_video()], "images": _IMAGES[1:]}))
    if hasattr(reference.processor, "feature_extractor"):
        cases.append((f"Hear {marks['audio']} please.", {"audio": [wav_file(_SOUND)]}, {"audio": [_SOUND]}))
    return cases


@pytest.mark.parametrize(
    "model_type", [*_MAIN, "qwen3_asr", *(pytest.param(name, marks=pytest.mark.sweep) for name in _VARIANTS)]
)
def test_a_family_gives_transformers_logits(tmp_path, model_type):
    reference = Reference(write_multimodal(tmp_path, model_type))
    cases = _cases(reference)
    requests = [request(text, **_asked(reference, **files)) for text, files, _ in cases]
    with open_executor(tmp_path, **_SMALL_STEPS) as executor:
        first, again = (run_together(executor, requests) for _ in range(2))
    for (text, _, files), result, repeated in zip(cases, first, again, strict=True):
        _assert_matches(reference, result, reference.inputs(text, **files))
        assert np.array_equal(logits_of(repeated), logits_of(result))
        assert repeated.num_cached_tokens >= result.num_input_tokens - 64


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_vl", {"kernels": "reference"}),
        ("gemma4", {"kernels": "reference"}),
        ("qwen3_vl", {"speculation": "lookahead", "overlap": True}),
        ("qwen3_vl", {"pipeline_parallel": 2}),
        pytest.param("gemma3", {"tensor_parallel": 2}, marks=pytest.mark.sweep),
        pytest.param("qwen3_vl", {"kernels": "cuda"}, marks=pytest.mark.sweep),
        pytest.param("qwen4_exp", {"kernels": "cuda"}, marks=pytest.mark.sweep),
        pytest.param("gemma4", {"kernels": "cuda"}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_media_go_with_other_backends_ranks_and_drafts(tmp_path, model_type, options):
    reference = Reference(write_multimodal(tmp_path, model_type))
    text, files, theirs = _cases(reference)[1]
    with open_executor(tmp_path, **_SMALL_STEPS | options) as executor:
        result = executor.generate(text, **_asked(reference, **files, max_tokens=6))
    _assert_matches(reference, result, reference.inputs(text, **theirs))


def test_a_draft_head_goes_with_multimodal_rope(tmp_path, caplog):
    reference = Reference(write_multimodal(tmp_path / "model", "qwen3_vl"))
    Eagle3(tmp_path / "model", tmp_path / "head", "specforge", token_ids=[5], kind=type(reference.model))
    text, files, theirs = _cases(reference)[1]
    asked = _asked(reference, **files, max_tokens=8, allowed_token_ids=[5])
    with open_executor(
        tmp_path / "model", speculation="eagle3", draft_model=tmp_path / "head", **_SMALL_STEPS
    ) as executor:
        result = executor.generate(text, **asked)
    _assert_matches(reference, result, reference.inputs(text, **theirs))
    assert result.drafts.num_accepted == result.drafts.num_drafted > 3
    assert "drafting failed" not in caplog.text


def test_without_torchvision_images_are_served_and_video_is_refused_with_the_cause(tmp_path):
    reference = Reference(write_multimodal(tmp_path, "qwen2_5_vl"))
    (text, files, theirs), (video_text, video_files, _) = _cases(reference)[1:3]
    with Server(tmp_path, "--dialects=native", "--max-model-len=2048", environment={"PYTHONPATH": ""}) as server:
        (answer,) = server.call("headrace", {"max_tokens": 1}, text_input=text, **files).rest()
        (refusal,) = server.call("headrace", text_input=video_text, **video_files).rest()
    inputs = reference.inputs(text, **theirs)
    assert answer["num_input_tokens"] == [inputs["input_ids"].shape[1]]
    assert np.ravel(answer["output_ids"]).tolist() == [reference.logits(inputs, [5]).argmax()]
    assert "video processors need torchvision" in refusal["error"]


def test_an_image_that_differs_only_at_its_end_shares_no_keys_with_the_other(tmp_path):
    """Gemma 3's first tokens of an image see its last ones. A flat image's first embeddings would stay the same."""
    reference = Reference(write_multimodal(tmp_path, "gemma3"))
    text = f"A prompt of over one block, so that this is cached: {reference.marks['image']}"
    with open_executor(tmp_path, **_SMALL_STEPS) as executor:
        for image in _IMAGES:
            result = executor.generate(text, **_asked(reference, images=[as_file(image)]))
            _assert_matches(reference, result, reference.inputs(text, [image]))
        assert result.num_cached_tokens == 32
        with pytest.raises(RequestError, match="return_context_logits cannot be applied to images"):
            executor.generate(text, images=[as_file(image)], return_context_logits=True, max_tokens=1)
    with (
        open_executor(tmp_path, max_num_tokens=40, max_batch_size=4) as executor,
        pytest.raises(RequestError, match="49 tokens that must be in one step; the limit is 37"),
    ):
        executor.generate(text, images=[as_file(image)])


def test_processor_options_are_applied_or_refused(tmp_path):
    reference = Reference(write_multimodal(tmp_path, "qwen2_5_vl"))
    image, video = (f"See {reference.marks[kind]}." for kind in ("image", "video"))
    images = {"images": [as_file(_IMAGES[0])]}
    videos = {"videos": [video_file(_FRAMES)]}
    with open_executor(tmp_path, **_SMALL_STEPS, max_video_frames=6) as executor:
        whole = executor.generate(image, **_asked(reference, **images))
        smaller = executor.generate(image, **_asked(reference, **images, mm_processor_kwargs={"max_pixels": 6000}))
        assert smaller.num_input_tokens < whole.num_input_tokens
        _assert_matches(reference, smaller, reference.inputs(image, _IMAGES[:1], min_pixels=3136, max_pixels=6000))
        sampled = executor.generate(video, **_asked(reference, **videos, mm_processor_kwargs={"fps": 2}))
        _assert_matches(reference, sampled, reference.inputs(video, videos=[_video()], fps=2, do_sample_frames=True))
        for prompt, files, options, cause in [
            (video, videos, {}, r"gives 8 frames; the limit is 6 \(max_video_frames\)"),
            (image, images, {"fps": 2}, "'fps', which cannot be applied"),
            (image, images, {"device": "cuda"}, "'device', which cannot be applied"),
            (image, images, {"min_pixels": 10**9}, "min_pixels must be"),
            (image, images, {"size": {"shortest_edge": 10**9}}, "size.shortest_edge must be"),
            ("No files.", {}, {"max_pixels": 6000}, "would have no effect"),
            (image, images | {"audio": [wav_file(_SOUND)]}, {}, "audio needs a model with a tower for audio"),
        ]:
            with pytest.raises(RequestError, match=cause):
                executor.generate(prompt, **files, mm_processor_kwargs=options, max_tokens=1)
