"""What a text costs is bounded: in tokenizing, rendering, stop matching, parsing and decoding images."""

import base64
import io
import json
import random

import pytest
from PIL import Image
from tokenizers import Tokenizer

from headrace import OutputParser, Request, RequestError, SamplingConfig, parse_output
from headrace.decoding.stop_checker import StopChecker
from headrace.frontend import media
from headrace.frontend.input_processor import InputProcessor
from headrace.media.files import pictures
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.tokenizer_info import TokenizerInfo
from headrace.text import tokenization
from headrace.text.chat import metering
from headrace.text.chat.template import ChatTemplate
from headrace.text.detokenizer import Detokenizer
from headrace.text.parsers.schemas import close_schema
from headrace.text.tokenization import TokenLimit
from headrace.text.vocabulary import Vocabulary
from support.chats import ASK, byte_tokenizer, call_of, trl_templates
from support.checkpoints import GPT2

UNITS = {"words": "High water is at six. ", "word": "tidal", "dashes": "-" * 40 + "\n", "cjk": "潮汐表", "emoji": "🌊"}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_pretrained(GPT2)


@pytest.fixture(scope="module")
def frontend():
    info = TokenizerInfo(byte_tokenizer().to_str(), {"default": trl_templates()["qwen3"]}, {})
    return InputProcessor(ModelInfo(256, 4096, 4095, tokenizer=info))


@pytest.mark.parametrize("unit", UNITS.values(), ids=UNITS)
def test_a_text_that_just_fits_is_kept_and_a_long_one_is_read_only_in_part(tokenizer, unit, monkeypatch):
    text = unit * (50_000 // len(unit))
    token_ids = tokenizer.encode(text).ids
    assert TokenLimit(len(token_ids)).bounded(tokenizer, text, "prompt") == text
    cut = TokenLimit(1000, truncation_side="right").bounded(tokenizer, text * 10, "prompt")
    assert tokenizer.encode(cut).ids[:1000] == token_ids[:1000]

    lengths = []
    encode = tokenization.encode
    monkeypatch.setattr(tokenization, "encode", lambda own, piece: lengths.append(len(piece)) or encode(own, piece))
    with pytest.raises(RequestError, match=f"the limit is {len(token_ids)}"):
        TokenLimit(len(token_ids)).bounded(tokenizer, text * 5, "prompt")
    assert sum(lengths) < 2 * len(text)


def test_truncation_from_the_left_keeps_the_end(tokenizer):
    text = " ".join(map(str, range(20_000)))
    cut = TokenLimit(2000, truncation_side="left").bounded(tokenizer, text, "prompt")
    assert len(cut) < len(text)
    assert tokenizer.encode(cut).ids[-2000:] == tokenizer.encode(text).ids[-2000:]


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("messages", "variables", "refusal"),
    [
        (ASK * 16_385, {}, "16385 messages; the limit is 16384"),
        ([{"role": "user", "content": [{"type": "image"}] * 2**18}], {}, "more than 262144 JSON values"),
        (ASK, {"documents": [{}] * 2**18}, "more than 262144 JSON values"),
        ([{"role": "assistant", "tool_calls": [call_of("a", "[" + "1," * 2**18)]}], {}, "more than 262144 JSON values"),
        (ASK, {"note": "a" * 2**24}, "more than 16777216 characters"),
        (ASK, {"note": nested(101)}, "nested more than 100 deep"),
    ],
    ids=["messages", "parts", "documents", "arguments", "characters", "depth"],
)
def test_a_chat_past_a_limit_is_refused_before_it_is_rendered(frontend, monkeypatch, messages, variables, refusal):
    request = Request(messages, SamplingConfig(chat_template_kwargs=variables))
    monkeypatch.delattr(ChatTemplate, "render_normalized")
    with pytest.raises(RequestError, match=refusal):
        frontend.prepare(0, request)


@pytest.mark.parametrize(
    ("source", "refusal"),
    [
        ("{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}", "of processor time"),
        ("{{ '-' * n * n }}", "repeats a value"),
        ("{{ n ** n }}", "exponent"),
        ("{% set line = '-' * n %}{% for a in range(n) %}{{ line }}{% endfor %}", "writes more than"),
    ],
)
def test_a_variable_cannot_make_a_template_run_or_write_without_end(monkeypatch, source, refusal):
    template = ChatTemplate(source, {})
    assert len(template.render(ASK, {"n": 2})) <= 4
    if "time" in refusal:
        monkeypatch.setattr(metering, "MAX_RENDER_SECONDS", 0.01)
    with pytest.raises(RequestError, match=refusal):
        template.render(ASK, {"n": 100_000})


def test_many_stops_that_overlap_end_an_answer_where_a_plain_search_does(frontend):
    tokenizer = frontend.prompt_encoder.tokenizer
    vocabulary = Vocabulary(tokenizer)
    draw = random.Random(0)
    for _ in range(150):
        stops = ["".join(draw.choices("ab", k=draw.randint(4, 9))) for _ in range(12)]
        text = "".join(draw.choices("ab", k=60))
        end = next((end for end in range(61) if text[:end].endswith(tuple(stops))), None)
        token_ids = tokenizer.encode(text).ids
        for options in ({"stop": stops}, {"stop_token_sequences": [tokenizer.encode(stop).ids for stop in stops]}):
            request = frontend.prepare(0, Request("x", SamplingConfig(max_tokens=60, **options))).request
            watcher = StopChecker(request, vocabulary)
            renderer = Detokenizer(request, vocabulary)
            shown = ""
            for count in range(1, 61):
                ending = watcher.check(request.prompt_token_ids + token_ids[:count], count)
                shown += renderer.render(token_ids[count - 1 : count], ending)
                if ending:
                    break
            matched = [stop for stop in stops if end and text[:end].endswith(stop) and "stop" in options]
            assert shown == text[:end].removesuffix(max(matched, key=len, default=""))


def test_a_long_output_parses_alike_whole_and_streamed():
    arguments = {"text": "é" * 9000, "numbers": list(range(2000))}
    call = f"<tool_call>\n{json.dumps({'name': 'save', 'arguments': arguments})}\n</tool_call>"
    text = f"<think>{'Hm. ' * 3000}</think>{'So. ' * 3000}{call}{call}"
    whole = parse_output(text, "hermes")
    parser = OutputParser("hermes")
    streamed = [parser.feed(text[start : start + 50]) for start in range(0, len(text), 50)] + [parser.feed("", True)]
    assert [one.arguments for one in whole.tool_calls] == [arguments] * 2
    assert [json.loads(delta.arguments) for delta in whole.tool_call_deltas] == [arguments] * 2
    assert whole.tool_calls == [one for parts in streamed for one in parts.tool_calls]
    assert whole.text == "".join(parts.text for parts in streamed) == ("So. " * 3000).rstrip()
    assert whole.reasoning == "".join(parts.reasoning for parts in streamed) == ("Hm. " * 3000).rstrip()


def test_references_cannot_multiply_a_schema_or_overflow_the_stack():
    wide = {"properties": {f"key{number}": {} for number in range(2000)}}
    user = {"$ref": "#/$defs/wide", "required": ["key0"]}
    with pytest.raises(RequestError, match="once its \\$refs are combined"):
        close_schema({"$defs": {"wide": wide}, "prefixItems": [user] * 2000})
    chain = {f"d{number}": {"properties": {"next": user | {"$ref": f"#/$defs/d{number + 1}"}}} for number in range(900)}
    with pytest.raises(RequestError, match="nested too deeply"):
        close_schema({"$defs": chain, "$ref": "#/$defs/d0"})


def saved(format, **options):
    file = io.BytesIO()
    Image.new("RGB", (64, 64)).save(file, format, **options)
    return file.getvalue()


def test_an_image_that_is_slow_to_decode_is_refused(monkeypatch):
    jpeg = saved("JPEG", progressive=True)
    assert pictures.decode_image("image", jpeg, 64 * 64).size == (64, 64)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    with pytest.raises(RequestError, match="more than 64 progressive scans"):
        pictures.decode_image("image", jpeg[:-2] + last_scan * 64 + jpeg[-2:], 64 * 64)
    monkeypatch.setattr(pictures, "MAX_DECODING_SECONDS", 0.01)
    empty_comments = b"\xff\xfe\x00\x02" * 10**6
    with pytest.raises(RequestError, match="of processor time to decode"):
        pictures.decode_image("image", jpeg[:2] + empty_comments + jpeg[2:], 64 * 64)


def test_base64_is_decoded_across_slices_and_up_to_a_size(monkeypatch):
    content = random.Random(0).randbytes(2**21)
    url = "data:image/png;base64," + base64.encodebytes(content).decode()
    assert media.file_content("images[0]", "image", url) == content
    monkeypatch.setattr(media, "MAX_IMAGE_BYTES", 2**21)
    with pytest.raises(RequestError, match="the limit is 2097152"):
        media.file_content("images[0]", "image", url)
