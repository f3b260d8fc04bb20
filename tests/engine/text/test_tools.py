"""Tool calls and reasoning."""

import json
import re

import pytest
from transformers import AutoTokenizer

from headrace import OutputParser, RequestError, ToolCall, parse_output
from support.checkpoints import GPT2, write_tiny
from support.library import open_executor
from support.serving import joined

CALL = '{"name": "add", "arguments": {"a": 1}}'
ADD = ToolCall("add", {"a": 1})
PARAMETERS = {
    "type": "object",
    "$defs": {"city": {"enum": ["Paris", "Rome"]}},
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "clock"}},
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
]
ASK = [{"role": "user", "content": "What is the weather in Rome?"}]


@pytest.mark.parametrize(
    ("tool_format", "output", "wanted"),
    [
        (
            "hermes",
            f"<think>a < b</think>\n\nSure.<tool_call>{CALL}</tool_call>\n<tool_call>\n{CALL}\n</tool_call>",
            ("Sure.", "a < b", [ADD, ADD]),
        ),
        ("hermes", f"<tool_call>{CALL}", ("", "", [ADD])),
        ("hermes", f"<tool_call>{CALL}\n</tool_c", ("", "", [ADD])),
        ("hermes", "<tool_call>{oops</tool_call> <to", ("<tool_call>{oops</tool_call> <to", "", [])),
        ("mistral", f"Sure.[TOOL_CALLS] [{CALL}, {CALL}]", ("Sure.", "", [ADD, ADD])),
        ("llama3", f'<|python_tag|>{{"name": "add", "parameters": {{"a": 1}}}}; {CALL}', ("", "", [ADD, ADD])),
        ("llama3", '{"name": "Ada"}', ('{"name": "Ada"}', "", [])),
        ("llama3", f"Use {CALL}", (f"Use {CALL}", "", [])),
        (None, " <think>cut off", ("", "cut off", [])),
        (None, " <b>x</think>", (" <b>x</think>", "", [])),
    ],
)
def test_output_is_split_the_same_whole_and_streamed(tool_format, output, wanted):
    whole = parse_output(output, tool_format)
    assert (whole.text, whole.reasoning, whole.tool_calls) == wanted
    for size in (1, 2, 7):
        parser = OutputParser(tool_format)
        parts = [parser.feed(output[at : at + size]) for at in range(0, len(output), size)] + [parser.feed("", True)]
        calls = [call for part in parts for call in part.tool_calls]
        assert ("".join(part.text for part in parts), "".join(part.reasoning for part in parts), calls) == wanted


def recite(token_ids, logits):
    """Makes a random model say `recite.script`, as far as the request's guides allow."""
    logits[recite.script[min(len(token_ids) - recite.start, len(recite.script) - 1)]] += 1000


@pytest.fixture(scope="module")
def thinking_model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% if tools %}{{ tools | tojson }}{% endif %}{{ messages[0].content }} Answer:"
        "{% for call in messages[-1].tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
        "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}"
    )
    tokenizer.save_pretrained(write_tiny(folder, vocab_size=50261, eos_token_id=50256))
    return folder


@pytest.fixture(scope="module")
def thinker(thinking_model):
    tokenizer = AutoTokenizer.from_pretrained(thinking_model)

    def say(script, **options):
        recite.script = [*tokenizer.encode(script), 50256]
        recite.start = executor.generate(ASK, max_tokens=0, **options).num_input_tokens
        return executor.generate(ASK, max_tokens=60, logits_processors="recite", **options).completions[0]

    with open_executor(thinking_model, logits_processors=f"recite={__name__}:recite") as executor:
        yield say


def test_a_chat_gives_reasoning_and_calls_apart(thinker):
    answer = thinker(f"<think>Hm.</think>One moment.<tool_call>{CALL}</tool_call>", tools=TOOLS)
    assert (answer.reasoning, answer.text, answer.tool_calls) == ("Hm.", "One moment.", [ADD])
    assert thinker(f"<tool_call>{CALL}</tool_call>", tools=TOOLS, tool_choice="none").tool_calls == []


@pytest.mark.parametrize(
    ("thinking", "script", "reasoning"),
    [(None, "<think>Hm.</think>x", "Hm."), (True, "Hm.</think>x", "Hm."), (False, "Hm.", "")],
)
def test_a_grammar_starts_after_the_reasoning(thinker, thinking, script, reasoning):
    variables = {} if thinking is None else {"enable_thinking": thinking}
    answer = thinker(script, structured_outputs={"regex": "[0-9]{3}"}, chat_template_kwargs=variables)
    assert answer.reasoning == reasoning
    assert re.fullmatch("[0-9]{3}", answer.text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS, "tool_choice": "wether"}, "tool_choice is 'wether'"),
        ({"tools": [{"function": {}}]}, "a tool needs a function with a name"),
        ({"tool_choice": "required"}, "tool_choice would have no effect without tools"),
    ],
)
def test_bad_tools_are_refused(thinker, options, message):
    with pytest.raises(RequestError, match=message):
        thinker("", **options)


def test_a_forced_call_through_triton(smollm):
    body = {"messages": json.dumps(ASK), "tools": json.dumps(TOOLS), "tool_choice": "weather", "max_tokens": 40}
    whole, events = smollm.generate(**body), list(smollm.events(**body))
    (call,) = json.loads(whole["tool_calls"])
    assert (call["name"], call["arguments"]["city"] in ("Paris", "Rome"), whole["text_output"]) == ("weather", True, "")
    assert (joined(events, "tool_calls"), joined(events)) == ([whole["tool_calls"]], "")
    assert "the chat template does not use them" in smollm.post(**body | {"tool_choice": "auto"})[1]["error"]
