"""Detokenizing, stop strings and chat templates, against the tokenizers' own results."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from headrace import RequestError
from headrace.decoding.logits_processors.bad_words import BadWords
from headrace.decoding.stop_checker import StopChecker
from headrace.protocol.output import Finish
from headrace.protocol.request import DetokenizerParams, EngineRequest, StopParams
from headrace.text.chat.template import ChatTemplate
from headrace.text.detokenizer import Detokenizer
from headrace.text.vocabulary import Vocabulary
from support.checkpoints import GPT2, SMOLLM, T5, tokenizer_of

seeded = settings(max_examples=300, derandomize=True, deadline=None)
LETTERS = "ab é日🙂\n"


def byte_fallback_tokenizer():
    """Built as Llama 2's and Mistral's are."""
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a", "ab"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(stages)
    return tokenizer


@functools.cache
def open_tokenizer(name):
    tokenizer = byte_fallback_tokenizer() if name == "byte fallback" else tokenizer_of(name).backend_tokenizer
    return tokenizer, Vocabulary(tokenizer)


def stream(vocabulary, token_ids, starts_text=True, **stopping):
    """What the engine and a front end make of these tokens, one at a time."""
    request = EngineRequest(
        0, [0], StopParams(len(token_ids), **stopping), detokenizer=DetokenizerParams(starts_text=starts_text)
    )
    watcher, renderer, texts = StopChecker(request, vocabulary), Detokenizer(request, vocabulary), []
    for count, token_id in enumerate(token_ids, 1):
        ending = watcher.check(token_ids[:count], count)
        texts.append(renderer.render([token_id], ending))
        if ending:
            assert "".join(texts) == Detokenizer(request, vocabulary).render(token_ids[:count], ending)
            return texts, ending


@pytest.mark.parametrize("name", [GPT2, SMOLLM, "byte fallback", T5])
@settings(seeded, max_examples=100)
@given(text=st.text(LETTERS, min_size=1, max_size=30))
def test_a_stream_joins_to_the_tokenizers_text(name, text):
    tokenizer, vocabulary = open_tokenizer(name)
    token_ids = tokenizer.encode("a" + text, add_special_tokens=False).ids
    assert "".join(stream(vocabulary, token_ids)[0]) == tokenizer.decode(token_ids)


@seeded
@given(st.lists(st.integers(94, 255) | st.integers(0, 50256), min_size=1, max_size=20))
def test_broken_characters_are_replaced_as_the_tokenizer_does(token_ids):
    tokenizer, vocabulary = open_tokenizer(GPT2)
    assert "".join(stream(vocabulary, token_ids)[0]) == tokenizer.decode(token_ids)


def test_an_answer_keeps_the_space_that_joins_it_to_its_prompt():
    tokenizer, vocabulary = open_tokenizer("byte fallback")
    assert stream(vocabulary, [tokenizer.token_to_id("▁a")], starts_text=False)[0] == [" a"]


@seeded
@given(
    st.text(LETTERS, min_size=1, max_size=30),
    st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3),
    st.booleans(),
)
def test_the_first_stop_string_to_end_cuts_the_text(text, strings, keep):
    tokenizer, vocabulary = open_tokenizer(GPT2)
    texts, ending = stream(vocabulary, tokenizer.encode(text).ids, strings=tuple(strings), keep_stop_text=keep)
    matches = [(text.find(string) + len(string), text.find(string), string) for string in strings if string in text]
    if matches:
        end, start, string = min(matches)
        assert ("".join(texts), ending.stop_reason) == (text[: end if keep else start], string)
    else:
        assert ("".join(texts), ending) == (text, Finish("length"))


@seeded
@given(st.text(LETTERS, max_size=8), st.lists(st.text(LETTERS, min_size=1, max_size=4), min_size=1, max_size=3))
def test_exactly_the_tokens_that_would_complete_a_bad_word_are_banned(text, words):
    tokenizer, vocabulary = open_tokenizer(GPT2)
    guide = BadWords(EngineRequest(0, [0], StopParams(99)), words, vocabulary)
    answer = tokenizer.encode(text).ids
    edits = guide.edits(functools.reduce(guide.advance, answer, guide.start), [0, *answer])
    banned = {int(token_id) for edit in edits for token_id in edit.token_ids}
    for token_id in [*range(300), *range(300, 50256, 97), *banned]:
        joined, known = text.encode() + vocabulary.token_bytes(token_id, False), len(text.encode())
        completes = any(word in joined[max(known - len(word) + 1, 0) :] for word in map(str.encode, words))
        assert completes == (token_id in banned)


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
  {% if loop.index > 2 %}{% break %}{% endif %}
  {% generation %}{{ message | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}go{% endif %}{{ mood }}"""
MESSAGES = [{"role": "system", "content": "<é>"}, {"role": "user", "content": "Hi"}, {"role": "user", "content": "?"}]


@pytest.mark.parametrize("source", [None, TEMPLATE], ids=["SmolLM2's", "with every extension"])
def test_chat_templates_render_as_in_transformers(source):
    tokenizer = tokenizer_of(SMOLLM)
    template = ChatTemplate(source or tokenizer.chat_template, {"bos_token": tokenizer.bos_token})
    wanted = tokenizer.apply_chat_template(
        MESSAGES, chat_template=source, tokenize=False, add_generation_prompt=True, mood="!"
    )
    assert template.render(MESSAGES, {"mood": "!"}) == wanted


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"role": "tool", "content": ""}, "no tools here"),
        ({"content": "Hi"}, r"messages\[0\] must be an object with a role"),
        ({"role": "user", "content": [{"type": "image"}]}, r"messages\[0\].content must be text"),
    ],
)
def test_bad_messages_are_refused(message, error):
    with pytest.raises(RequestError, match=error):
        ChatTemplate(TEMPLATE, {}).render([message], {})
