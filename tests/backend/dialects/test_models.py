"""Adapters, encoders, experts and images through real Triton, in each dialect that has their fields."""

import base64
import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSeq2SeqLM

from support.adapters import as_tensors, with_adapter, write_adapter
from support.checkpoints import CROSS_ENCODER, MINILM, SMOLLM, T5, assert_close, reference_of, tokenizer_of
from support.encoders import as_file, picture, random_rows, vision_logits, write_encoder_decoder, write_vision_model
from support.serving import Server, eventually, joined, rows

STORY = "The old mill stood by the river, and every morning the miller opened the gate. " * 6 + "But one day a"
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    settings = {"target_modules": ["q_proj", "v_proj"], "dtype": torch.float16, "spread": 0.2}
    return {name: write_adapter(tmp_path_factory.mktemp(name), SMOLLM, ord(name), **settings) for name in "ab"}


def greedy(model, prompt, count=6):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def core_call(server, prompt, count=6, **inputs):
    plain = rows(input_ids=prompt, input_lengths=len(prompt), request_output_len=count, exclude_input_in_output=True)
    return server.call("tensorrt_llm", **plain | inputs)


def core_ids(call):
    (response,) = call.rest()
    return response.get("error") or response["output_ids"][0][0]


def lora_inputs(task_id, folder=None):
    tensors = as_tensors(folder) if folder else {}
    types = {"lora_weights": np.float16, "lora_config": np.int32}
    return rows(lora_task_id=task_id) | {name: np.array([one], types[name]) for name, one in tensors.items()}


def test_adapters_as_tensors_bleed_through_neither_batch_nor_cache(smollm, adapters):
    tokenizer = tokenizer_of(SMOLLM)
    prompt = tokenizer.encode(STORY)
    base, a, b = (
        greedy(one, prompt) for one in (reference_of(SMOLLM), *(with_adapter(SMOLLM, one) for one in adapters.values()))
    )
    assert len({tuple(base), tuple(a), tuple(b)}) == 3
    in_turn = [{}, lora_inputs(1, adapters["a"]), lora_inputs(2, adapters["b"])]
    assert [core_ids(core_call(smollm, prompt, **inputs)) for inputs in in_turn] == [base, a, b]
    together = [core_call(smollm, prompt, **inputs) for inputs in ({}, lora_inputs(1), lora_inputs(2))]
    assert list(map(core_ids, together)) == [base, a, b]
    assert core_ids(core_call(smollm, prompt, **lora_inputs(1, adapters["b"]))) == b
    assert "lora_task_id 77 is unknown" in core_ids(core_call(smollm, prompt, **lora_inputs(77)))
    text = rows(text_input=STORY, max_tokens=6, exclude_input_in_output=True)
    for task_id, model in enumerate(("ensemble", "tensorrt_llm_bls"), 3):
        assert joined([smollm.infer(model, **text, **lora_inputs(task_id, adapters["a"]))]) == tokenizer.decode(a)
    tensors = {
        name: np.array(one, np.int32 if "config" in name else None) for name, one in as_tensors(adapters["a"]).items()
    }
    assert (
        joined(smollm.call(text_input=STORY, parameters=GREEDY | {"lora_task_id": 5}, **tensors).rest(), "output_ids")
        == a
    )
    assert eventually(lambda: smollm.metric("adapter_loads_total") >= 2)


@pytest.mark.slow
def test_a_vllm_repository_names_its_adapters(tmp_path, adapters):
    version = tmp_path / "vllm_model/1"
    version.mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text('backend: "vllm"\ninstance_group [{ count: 1, kind: KIND_MODEL }]\n')
    settings = {"model": SMOLLM, "dtype": "float32", "enable_lora": "true", "max_lora_rank": 16, "max_loras": 1}
    (version / "model.json").write_text(json.dumps(settings))
    (version / "multi_lora.json").write_text(json.dumps({name: str(folder) for name, folder in adapters.items()}))
    (tmp_path / "llm_api/1").mkdir(parents=True)
    (tmp_path / "llm_api/config.pbtxt").write_text('backend: "tensorrtllm"\ninstance_group [{ kind: KIND_CPU }]\n')
    ours = {"lora": {name: str(folder) for name, folder in adapters.items()}}
    (tmp_path / "llm_api/1/model.yaml").write_text(json.dumps(settings | ours | {"enable_lora": None}))
    with Server(tmp_path) as server:
        for name, folder in adapters.items():
            answer = server.generate("vllm_model", text_input=STORY, lora_name=name, **GREEDY)["text_output"]
            wanted = greedy(with_adapter(SMOLLM, folder), tokenizer_of(SMOLLM).encode(STORY))
            assert answer == STORY + tokenizer_of(SMOLLM).decode(wanted)
            other = server.generate("llm_api", text_input=STORY, lora_name=name, sampling_param_max_tokens=6)
            assert other["text_output"] == answer


@torch.no_grad()
def test_embeddings_in_and_out_of_a_decoder(smollm):
    model, prompt = reference_of(SMOLLM), tokenizer_of(SMOLLM).encode("The capital of France is")
    table, wanted = model.get_input_embeddings().weight[prompt].numpy(), greedy(model, prompt)
    virtual = [*range(49152, 49152 + len(prompt))]
    tuned = {
        "prompt_embedding_table": table.astype(np.float16)[None],
        "prompt_table_extra_ids": np.ones((1, 5), np.uint64),
    }
    assert core_ids(core_call(smollm, virtual, **tuned, **rows(prompt_vocab_size=5))) == wanted
    for inputs in ({"prompt_embeds": table}, {"input_ids": virtual, "prompt_embedding_table": table}):
        assert joined(smollm.call(parameters=GREEDY, **inputs).rest(), "output_ids") == wanted
    state = model.model(torch.tensor([prompt])).last_hidden_state[0, -1]
    assert_close(smollm.generate(input_ids=prompt, embed=True)["embedding"], state / state.norm())


@pytest.mark.slow
def test_t5_in_every_dialect():
    text, tokenizer = "translate English to German: The house is old.", tokenizer_of(T5)
    model, source = AutoModelForSeq2SeqLM.from_pretrained(T5), tokenizer.encode(text)
    wanted = model.generate(torch.tensor([source]), max_new_tokens=12)[0].tolist()
    german, asked = tokenizer.decode(wanted, skip_special_tokens=True), {"text_input": text, "max_tokens": 12}
    with Server(T5) as server:
        native = server.generate(**asked, return_encoder_output=True)
        assert (native["text_output"], native["num_input_tokens"]) == (german, len(source))
        assert_close(native["encoder_output"], model.encoder(torch.tensor([source]))[0].detach().flatten())
        assert joined(server.events(**asked)) == german
        for name in ("ensemble", "tensorrt_llm_bls", "vllm_model"):
            assert joined(server.events(name, **asked, **{"temperature": 0} if "vllm" in name else {})) == german
        for name in ("ensemble", "tensorrt_llm_bls"):
            assert joined(server.events(name, **asked, decoder_text_input="Das Haus")) == german.removeprefix(
                "Das Haus"
            )
        begun = rows(decoder_input_ids=[*wanted[:3], 0], decoder_input_lengths=3, end_id=1)
        assert core_ids(core_call(server, source, 12, **begun)) == wanted[3:-1]


@pytest.mark.slow
@torch.no_grad()
def test_whisper_takes_features(tmp_path):
    model, features = write_encoder_decoder(tmp_path, "whisper"), random_rows(80, 8).astype(np.float16)
    with Server(tmp_path, "--dialects=native,tensorrt_llm") as server:
        inputs = rows(input_lengths=80, request_output_len=5, decoder_input_ids=[1, 7], encoder_output_lengths=40)
        ids = core_ids(server.call("tensorrt_llm", encoder_input_features=features[None], **inputs))
        options = {"max_tokens": 5, "ignore_eos": True}
        native = server.call(
            encoder_input_features=features.astype(np.float32), decoder_input_ids=[7], parameters=options
        )
        assert joined(native.rest(), "output_ids") == ids[2:]
    logits = model(torch.tensor(features.T).float()[None], decoder_input_ids=torch.tensor([ids])).logits
    assert ids == [1, 7, *logits[0, 1:-1].argmax(1).tolist()]


def test_an_encoder_gives_embeddings():
    wanted = SentenceTransformer(MINILM, device="cpu").encode(STORY)
    with Server(MINILM) as server:
        assert "/generate -d" in server.log
        assert_close(server.generate(text_input=STORY)["embedding"], wanted)
        assert_close(server.infer("headrace_unary", text_input=STORY)["embedding"], wanted)
        for given in (STORY, tokenizer_of(MINILM).encode(STORY)):
            asked = json.dumps({"input": given, "pooling_params": {"dimensions": 9}})
            answer = server.generate("vllm_model", text_input="", embedding_request=asked, return_num_input_tokens=True)
            assert_close(json.loads(answer["text_output"]), wanted[:9] / np.linalg.norm(wanted[:9]))
            assert answer["num_input_tokens"] == len(tokenizer_of(MINILM).encode(STORY))
        for model, body, message in [
            ("vllm_model", {}, "embedding_request is required"),
            ("vllm_model", {"embedding_request": '{"input": "a", "pooling_params": {"size": 1}}'}, "'size'"),
            ("tensorrt_llm_bls", {"max_tokens": 1}, "only encodes"),
        ]:
            assert message in server.post(model, text_input="a", **body)[1]["error"]


@pytest.mark.slow
def test_a_cross_encoder_gives_scores():
    pair = "What opens the gate?", STORY
    wanted, encoded = CrossEncoder(CROSS_ENCODER, device="cpu").predict([pair]), tokenizer_of(CROSS_ENCODER)(*pair)
    with Server(CROSS_ENCODER, "--dialects=native") as server:
        assert_close([server.generate(text_input=pair[0], text_pair=pair[1])["class_scores"]], wanted)
        alone = CrossEncoder(CROSS_ENCODER, device="cpu").predict([(pair[0], "")])
        assert_close([server.generate(text_input=pair[0], text_pair="")["class_scores"]], alone)
        typed = server.infer("headrace_unary", input_ids=encoded.input_ids, token_type_ids=encoded.token_type_ids)
        assert_close(typed["class_scores"], wanted)


def test_images_and_experts(tmp_path):
    experts = {"model_type": "mixtral", "num_local_experts": 4, "num_key_value_heads": 1, "intermediate_size": 64}
    (model, processor), image, text = write_vision_model(tmp_path, "llava", **experts), picture(0), "w5 <image> w0"
    encoded = base64.b64encode(as_file(image)).decode()
    parts = [
        {"type": "text", "text": "w5"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}},
    ]
    with Server(tmp_path) as server:
        routed = {"return_routed_experts": True, **GREEDY}
        (raw,) = server.call(text_input=text, images=np.array([as_file(image)], object), parameters=routed).rest()
        counts = np.bincount(np.ravel(raw["routed_experts"])).tolist()
        assert eventually(lambda: [server.metric("expert_tokens_total", expert=str(one)) for one in range(4)] == counts)
        length, logits = vision_logits(model, processor, text, [image], raw["output_ids"])
        assert (raw["output_ids"], raw["num_input_tokens"]) == (logits.argmax(1).tolist(), [length])
        bls = rows(text_input=text, max_tokens=6, exclude_input_in_output=True)
        answers = [
            server.generate(text_input=text, images=[encoded], **GREEDY),
            server.generate(messages=json.dumps([{"role": "user", "content": parts}]), **GREEDY),
            server.generate("vllm_model", text_input=text, image=encoded, exclude_input_in_output=True, **GREEDY),
            *server.call("tensorrt_llm_bls", **bls, image_bytes_input=np.array(image)[None, None]).rest(),
            *server.call("tensorrt_llm_bls", **bls, **rows(image_url_input=parts[1]["image_url"]["url"])).rest(),
        ]
        assert [joined([answer]) for answer in answers] == raw["text_output"] * 5
        assert "images[0] is corrupt" in server.post(text_input=text, images=[encoded[:200]])[1]["error"]
        assert server.generate(input_ids=[9], ignore_eos=True, **GREEDY)["num_output_tokens"] == 6
