"""Video, audio and multimodal RoPE through real Triton, in each dialect that has them."""

import base64
import json

import numpy as np
import pytest
import torch
from transformers.video_utils import VideoMetadata

from support.checkpoints import assert_close
from support.encoders import as_file, humming, picture
from support.gateway import openai_client
from support.multimodal import Reference, write_multimodal
from support.recordings import as_16_bits, moving_frames, video_file, wav_file
from support.serving import Server, eventually, is_alive, joined, rows

_FRAMES = moving_frames(8)
_IMAGE = picture(0, 150, 100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def seer(folder):
    return Reference(write_multimodal(folder / "seer", "qwen2_5_vl"))


@pytest.fixture(scope="module")
def server(folder, seer):
    with Server(folder / "seer", "--max-model-len=1024", "--tower-device=cpu", openai=True) as server:
        yield server


def _first_token(reference, inputs):
    return int(reference.logits(inputs, [5]).argmax())


def _data_url(kind, file):
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"


def test_video_in_each_dialect(server, seer):
    text = f"user\n{seer.marks['video']}What moves?\nanswer:"
    sampling = {"fps": 2, "do_sample_frames": True}
    inputs = seer.inputs(text, videos=[(_FRAMES, VideoMetadata(8, 4.0, 64, 48, 2.0))], **sampling)
    wanted = seer.logits(inputs, [5])
    options = {"max_tokens": 1, "return_generation_logits": True, "mm_processor_kwargs": {"fps": 2}}
    videos = np.array([video_file(_FRAMES)], object)
    (native,) = server.call(text_input=text, videos=videos, sampling_parameters=json.dumps(options)).rest()
    assert_close(native["generation_logits"], wanted)

    parts = [{"type": "video_url", "video_url": {"url": _data_url("video/x-matroska", video_file(_FRAMES))}}]
    with openai_client(server.openai) as client:
        reply = client.chat.completions.create(
            model=client.models.list().data[0].id,
            messages=[{"role": "user", "content": [*parts, {"type": "text", "text": "What moves?"}]}],
            max_tokens=1,
            logprobs=True,
            temperature=0,
            extra_body={"mm_processor_kwargs": {"fps": 2}},
        )
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(wanted.log_softmax(1).max().item(), abs=1e-3)

    # TensorRT-LLM's clients send the frames that they have sampled.
    inputs = seer.inputs(text, videos=[(_FRAMES, VideoMetadata(8, 25.0, 64, 48, 0.32))])
    asked = rows(text_input=text, max_tokens=1, return_log_probs=True)
    (answer,) = server.call("tensorrt_llm_bls", **asked, video_bytes_input=_FRAMES[None]).rest()
    assert "error" not in answer, answer
    assert_close(np.ravel(answer["output_log_probs"]), seer.logits(inputs, [5]).log_softmax(1).amax(1), 1e-3)


@torch.no_grad()
def test_a_client_that_encodes_images_itself_sends_tensorrt_llms_mrope_inputs(server, seer):
    inputs = seer.inputs(f"See {seer.marks['image']} now.", [_IMAGE])
    model = seer.model.model
    token_ids = inputs["input_ids"][0]
    features = torch.cat(model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output)
    positions, delta = model.get_rope_index(inputs["input_ids"], inputs["mm_token_type_ids"], inputs["image_grid_thw"])
    cos, sin = (table[0].chunk(2, dim=-1)[0] for table in model.language_model.rotary_emb(features, positions))
    cos_sin = torch.nn.functional.pad(torch.stack([cos, sin], dim=-1), (0, 0, 0, 0, 0, 100))
    vocab_size = seer.model.config.text_config.vocab_size
    is_image = token_ids == seer.model.config.image_token_id
    sent_ids = token_ids.masked_scatter(is_image, vocab_size + torch.arange(len(features)))
    (answer,) = server.call(
        "tensorrt_llm",
        **rows(input_ids=sent_ids.tolist(), input_lengths=len(sent_ids), request_output_len=3, end_id=-1),
        **rows(return_generation_logits=True, prompt_vocab_size=len(features)),
        embedding_bias=np.where(np.isin(np.arange(vocab_size), seer.media_ids()), -1e9, 0).astype(np.float32)[None],
        prompt_embedding_table=features[None].half().numpy(),
        mrope_rotary_cos_sin=cos_sin.reshape(1, -1).numpy(),
        mrope_position_deltas=delta.numpy(),
    ).rest()
    generated = np.ravel(answer["output_ids"])[-3:].tolist()
    # The table of embeddings has only 16 bits.
    assert_close(np.reshape(answer["generation_logits"], (3, -1)), seer.logits(inputs, generated), 1e-2)


def test_the_towers_process_is_started_again(server, seer):
    text = f"See {seer.marks['image']}"
    wanted = _first_token(seer, seer.inputs(text, [_IMAGE]))
    asked = {"text_input": text, "max_tokens": 1, "temperature": 0, "return_num_output_tokens": True}
    image = base64.b64encode(as_file(_IMAGE)).decode()
    (tower,) = server.children("headrace.media.remote")
    tower.kill()
    eventually(lambda: not is_alive(tower))
    assert server.generate(text_input="Text goes on.", max_tokens=1)["num_output_tokens"] == 1
    native = server.generate(text_input=text, images=[image], max_tokens=1, temperature=0)
    assert native["output_ids"] == wanted
    through_vllm = server.generate("vllm_model", **asked, image=image, exclude_input_in_output=True)
    assert joined([through_vllm]) == native["text_output"]


def test_audio_as_a_chat_part(tmp_path):
    hearer = Reference(write_multimodal(tmp_path, "qwen3_asr"))
    sound = as_16_bits(humming(1.2))
    inputs = hearer.inputs(f"user\n{hearer.marks['audio']}\nanswer:", audio=[sound])
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav_file(sound)).decode(), "format": "wav"}}
    with Server(tmp_path, "--max-model-len=512", "--dialects=native", openai=True) as server:
        client = openai_client(server.openai)
        asked = {"model": client.models.list().data[0].id, "max_tokens": 1, "logprobs": True, "temperature": 0}
        reply = client.chat.completions.create(messages=[{"role": "user", "content": [part]}], **asked)
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    wanted = hearer.logits(inputs, [5]).log_softmax(1).max().item()
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(wanted, abs=1e-3)
