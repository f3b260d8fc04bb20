"""What generation configs, sentence-transformers' files and image processors ask for, through real Triton."""

import base64
import json

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw, ImageFont
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, WhisperForConditionalGeneration

from support.checkpoints import SMOLLM, WHISPER, assert_close, edit_json, write_speaking
from support.encoders import as_file, humming, linked_copy, vision_logits, write_vision_model
from support.serving import Server, joined, rows


def test_the_generation_config_applies_in_the_native_dialect_alone(tmp_path):
    write_speaking(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.encode("The mill")

    def transformers_answer():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
        return model.generate(torch.tensor([prompt]), max_new_tokens=16, tokenizer=tokenizer)[0, len(prompt) :].tolist()

    plain = transformers_answer()
    a, b, c, d, e = tokenizer.encode("abcde")
    edit_json(
        tmp_path / "generation_config.json",
        sequence_bias=[[[token_id], 300.0 - 40 * rank] for rank, token_id in enumerate((2, a, b, c, d, e))],
        min_new_tokens=12,
        suppress_tokens=[a],
        no_repeat_ngram_size=2,
        bad_words_ids=[[b, d]],
        stop_strings=["be"],
    )
    wanted = transformers_answer()
    assert tokenizer.decode(wanted) == "bbcbe"
    with Server(tmp_path) as server:
        streamed = server.call(text_input="The mill", stream=True, parameters={"max_tokens": 16}).rest()
        assert (joined(streamed, "output_ids"), joined(streamed)) == (wanted, "bbc")
        inputs = rows(input_ids=prompt, input_lengths=len(prompt), request_output_len=16, exclude_input_in_output=True)
        (core,) = server.call("tensorrt_llm", **inputs).rest()
        assert core["output_ids"][0][0] == plain
        asked = {"text_input": "The mill", "max_tokens": 16, "exclude_input_in_output": True}
        for model, own in (("vllm_model", {"temperature": 0}), ("tensorrt_llm_bls", {})):
            assert joined(server.events(model, **asked, **own)) == tokenizer.decode(plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"language": "dutch"}, pytest.param({"task": "translate"}, marks=pytest.mark.sweep)], ids=json.dumps
)
def test_whisper_follows_its_language_and_task(tmp_path, settings):
    linked_copy(snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "model.safetensors"]), tmp_path)
    edit_json(tmp_path / "generation_config.json", **settings)
    features = AutoProcessor.from_pretrained(WHISPER)(humming(3), sampling_rate=16000, return_tensors="pt")
    model = WhisperForConditionalGeneration.from_pretrained(tmp_path)
    wanted = model.generate(features.input_features, max_new_tokens=8, return_dict_in_generate=True).sequences[0]
    assert (wanted[1] == 50271) if "language" in settings else (wanted[2] == 50358)  # <|nl|> and <|translate|>
    with Server(tmp_path, "--dialects=native", "--dtype=float32") as server:
        call = server.call(encoder_input_features=features.input_features[0].numpy(), parameters={"max_tokens": 11})
        assert joined(call.rest(), "output_ids") == wanted[1:].tolist()


@pytest.mark.slow
def test_smollm_saved_by_sentence_transformers_embeds_through_its_chat_template(tmp_path):
    torch.manual_seed(0)
    transformer = Transformer(SMOLLM, model_kwargs={"dtype": torch.float32})
    modules = [transformer, Pooling(576, "lasttoken"), Dense(576, 64, activation_function=None)]
    reference = SentenceTransformer(modules=modules, prompts={"query": "Find the river."}, device="cpu")
    reference.save(str(tmp_path), create_model_card=False)
    text = "A channel brings water to the wheel."
    with Server(tmp_path, "--dialects=native,vllm", "--dtype=float32") as server:
        assert_close(server.generate(text_input=text)["embedding"], reference.encode(text))
        assert_close(server.generate(text_input=text, prompt_name="query")["embedding"], reference.encode_query(text))
        answer = server.generate("vllm_model", embedding_request=json.dumps({"input": text}))
        assert_close(json.loads(answer["text_output"]), reference.encode(text))


def black_text_on_nothing():
    """The image, and its PNG file as a data URL."""
    image = Image.new("RGBA", (512, 160), (0, 0, 0, 0))
    ImageDraw.Draw(image).text((110, 10), "MILL", "black", ImageFont.load_default(120))
    return image, f"data:image/png;base64,{base64.b64encode(as_file(image)).decode()}"


def chat_about(url, text):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return json.dumps([{"role": "user", "content": parts}])


@pytest.mark.slow
def test_a_transparent_png_keeps_its_alpha_channel_in_each_dialect(tmp_path):
    model, processor = write_vision_model(tmp_path, "idefics3")
    image, url = black_text_on_nothing()
    text = "<image> w5 w0"
    with Server(tmp_path) as server:
        native = server.generate(messages=chat_about(url, "w5"), max_tokens=6, temperature=0)
        options = {"text_input": text, "max_tokens": 6, "exclude_input_in_output": True}
        vllm = server.generate("vllm_model", **options, image=url.partition(",")[2], temperature=0)
        bls = server.call("tensorrt_llm_bls", **rows(**options, image_url_input=url)).rest()

    def transformers_tokens(image):
        return vision_logits(model, processor, text, [image], native["output_ids"])[1].argmax(1).tolist()

    assert native["output_ids"] == transformers_tokens(image) != transformers_tokens(image.convert("RGB"))
    assert native["text_output"] == vllm["text_output"] == joined(bls)


@pytest.mark.large
def test_smolvlm_reads_black_text_on_a_transparent_png():
    messages = chat_about(black_text_on_nothing()[1], "What word is written?")
    with Server("HuggingFaceTB/SmolVLM-256M-Instruct", "--dialects=native", "--dtype=float32") as server:
        assert "MILL" in server.generate(messages=messages, max_tokens=12)["text_output"].upper()
