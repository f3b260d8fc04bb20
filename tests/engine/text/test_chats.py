"""Calls, reasoning, grammars and stop strings, with a scripted model under real chat templates."""

import json
import re
import shutil

import jsonschema
import pytest
from transformers import AutoTokenizer

from headrace import RequestError, ToolCall
from headrace.api.chat_formats import TOOL_FORMATS
from headrace.text.parsers.tool_calls import write_calls
from support.chats import ASK, CLOCK, EOS_ID, RECITE, SCRIPT_FOLDER, TIDE, call_of, set_script, trl_templates
from support.checkpoints import GPT2, edit_json, write_tiny
from support.launcher import SUPPORT_ON_PATH
from support.library import open_executor, request
from support.serving import Server, joined

TEMPLATES = (
    *("qwen3", "qwen3_6", "qwen2_5", "llama3_1", "qwen3_coder", "mistral_medium_3_5", "gemma4", "gptoss", "glm4moe"),
    *("smollm2", "phi4_mini", "deepseekv3_v5", "muse_glimmer"),
)
SPECIAL_MARKERS = (
    *("<|im_start|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", '<|"|>', "<|tool_call>", "<tool_call|>"),
    *("<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|eom|>"),
    *("</arg_value>", "｜DSML｜", "<|python_tag|>"),
)
# Qwen's vocabulary has these as added tokens that are not special.
PLAIN_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TOOLS = [TIDE, CLOCK]
CORK = ToolCall("tide", {"port": "Cork", "days": 2})
CORK_JSON = json.dumps(CORK.arguments)
HERMES_CALL = f'<tool_call>\n{{"name": "tide", "arguments": {CORK_JSON}}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=tide>\n<parameter=port>\nCork\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)
GEMMA_CALL = '<|tool_call>call:tide{days:2,port:<|"|>Cork<|"|>}<tool_call|>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# By template: how its model reasons, how it begins its text, and how it calls.
HABITS = {
    "qwen3": ("<think>\nHm.\n</think>\n\n", "", HERMES_CALL),
    "qwen3_6": ("Hm.\n</think>\n\n", "", XML_CALL),
    "mistral_medium_3_5": ("[THINK]Hm.[/THINK]", "", f"[TOOL_CALLS]tide[ARGS]{CORK_JSON}"),
    "gemma4": ("<|channel>thought\nHm.\n<channel|>", "", GEMMA_CALL),
    "glm4moe": (
        "\n<think>Hm.</think>\n",
        "",
        "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Cork</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>2</arg_value>\n</tool_call>",
    ),
    "gptoss": (
        ANALYSIS,
        "<|channel|>final<|message|>",
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{CORK_JSON}",
    ),
}
YES_OR_NO = {"choice": ["yes", "no"]}
HEIGHT = {"json": {"type": "object", "properties": {"metres": {"enum": [4]}}, "required": ["metres"]}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_tokens(list(SPECIAL_MARKERS), special_tokens=True)
    tokenizer.add_tokens(list(PLAIN_MARKERS))
    tokenizer.chat_template = {name: trl_templates()[name] for name in TEMPLATES} | {
        "default": trl_templates()["smollm2"],
        "tool_use": trl_templates()["qwen2_5"],
    }
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 24, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    tokenizer.save_pretrained(write_tiny(folder, eos_token_id=EOS_ID, **sizes))
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def scripted(folder, **options):
    with pytest.MonkeyPatch.context() as patch, open_executor(folder, logits_processors=RECITE, **options) as executor:
        patch.setenv(SCRIPT_FOLDER, str(folder))
        yield executor


@pytest.fixture(scope="module")
def executor(folder):
    yield from scripted(folder, speculation="ngram")


@pytest.fixture(scope="module")
def say(folder, executor):
    def say(template, script, **options):
        set_script(folder, script)
        options = {"max_tokens": 80, "chat_template_kwargs": {"chat_template": template}} | options
        return executor.generate(ASK, logits_processors="recite", **options).completions[0]

    return say


@pytest.fixture(scope="module")
def server(folder):
    environment = SUPPORT_ON_PATH | {SCRIPT_FOLDER: str(folder)}
    with Server(folder, "--dialects=native", f"--logits-processors={RECITE}", environment=environment) as server:
        yield server


def body_of(template, messages=ASK, variables=None, **options):
    options["chat_template_kwargs"] = {"chat_template": template} | (variables or {})
    return {"messages": json.dumps(messages), "sampling_parameters": json.dumps({"max_tokens": 80} | options)}


@pytest.fixture(scope="module")
def served(folder, server):
    """Gives the reasoning, the text and the calls, which must be the same whole and streamed."""

    def served(template, script, **options):
        body = body_of(template, logits_processors="recite", **options)
        set_script(folder, script)
        whole = server.generate(**body)
        set_script(folder, script)
        events = list(server.events(**body))
        calls = json.loads(whole.get("tool_calls", "[]"))
        assert [call for text in joined(events, "tool_calls") for call in json.loads(text)] == calls
        assert "".join(joined(events, "reasoning")) == whole.get("reasoning", "")
        assert "".join(joined(events)) == whole["text_output"]
        return whole.get("reasoning", ""), whole["text_output"], [ToolCall(**call) for call in calls]

    return served


def served_prompt(server, template, messages, variables=None, **options):
    body = body_of(template, messages, variables, max_tokens=0, echo=True, **options)
    return server.generate(**body)["output_ids"]


def reference_prompt(tokenizer, template, messages, **arguments):
    arguments = {"add_generation_prompt": "continue_final_message" not in arguments} | arguments
    return tokenizer.apply_chat_template(messages, chat_template=template, **arguments)["input_ids"]


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "qwen3_coder"])
def test_a_call_as_openai_dumps_it_gives_the_prompt_of_an_object(server, tokenizer, template):
    result = {"role": "tool", "tool_call_id": "abcdefgh1", "content": "06:10"}
    dumped = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call_of("tide", CORK_JSON)]}
    plain = {"role": "assistant", "content": "", "tool_calls": [call_of("tide", CORK.arguments)]}
    answer = {"role": "assistant", "content": "At six."}
    messages = [*ASK, dumped, result, answer | {"tool_calls": None}, *ASK]
    wanted = reference_prompt(tokenizer, template, [*ASK, plain, result, answer, *ASK], tools=TOOLS)
    assert served_prompt(server, template, messages, tools=TOOLS) == wanted


@pytest.mark.parametrize(
    "arguments",
    [
        {"continue_final_message": True},
        {"add_generation_prompt": False, "tokenize": True, "padding": False},
        {"truncation": True, "max_length": 9},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_the_arguments_of_apply_chat_template_apply(server, tokenizer, arguments):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "High water is "}]
    wanted = reference_prompt(tokenizer, "qwen3", messages, **arguments)
    assert served_prompt(server, "qwen3", messages, arguments) == wanted
    assert wanted != reference_prompt(tokenizer, "qwen3", messages)


def test_tools_choose_the_template_named_tool_use(server, tokenizer):
    for options in ({}, {"tools": TOOLS}):
        assert served_prompt(server, None, ASK, **options) == reference_prompt(tokenizer, None, ASK, **options)


def test_a_grammar_and_a_forced_call_hold_for_a_model_that_does_not_think(served):
    for template in ("qwen3", "qwen3_6", "gptoss"):
        assert served(template, "It depends on the moon.", structured_outputs=YES_OR_NO)[1] in ("yes", "no")
    reasoning, text, calls = served("qwen3", "It depends.", tools=[CLOCK], tool_choice="required")
    assert (reasoning, text, calls) == ("", "", [ToolCall("clock", {})])


def test_stop_strings_apply_to_the_answer_and_match_special_tokens(served):
    script = "<think>Two legs each.\n\nSo six.</think>Six.\n\nMore?"
    assert served("qwen3", script, stop=["\n\n"]) == ("Two legs each.\n\nSo six.", "Six.", [])
    assert served("smollm2", "Six.<|im_start|>More?", stop=["<|im_start|>"]) == ("", "Six.", [])
    script = "Six.<|im_start|>us or<|im_start|>user More?"
    assert served("smollm2", script, stop=["<|im_start|>user"]) == ("", "Six.us or", [])


def test_tools_on_auto_with_a_schema_give_a_call_or_an_answer(served):
    options = {"tools": TOOLS, "structured_outputs": HEIGHT}
    assert served("qwen2_5", HERMES_CALL, **options) == ("", "", [CORK])
    assert json.loads(served("qwen2_5", "At six.", **options)[1]) == {"metres": 4}


def test_calls_are_parsed_in_the_format_that_the_template_writes(served):
    packed = "<tool_call><function=tide><parameter=port>Cork</parameter><parameter=days>2</parameter></function>"
    assert served("qwen3_coder", f"Wait.\n{packed}</tool_call>", tools=TOOLS) == ("", "Wait.", [CORK])
    assert served("mistral_medium_3_5", f"[TOOL_CALLS]tide[ARGS]{CORK_JSON}" * 2, tools=TOOLS) == ("", "", [CORK] * 2)


@pytest.mark.parametrize("template", ["smollm2", "phi4_mini", "deepseekv3_v5"])
def test_a_forced_tool_is_described_though_the_template_has_no_place_for_it(server, tokenizer, template):
    earlier = [*ASK, {"role": "assistant", "content": None, "tool_calls": [call_of("tide", CORK_JSON)]}, *ASK]
    prompt = tokenizer.decode(served_prompt(server, template, earlier, tools=TOOLS, tool_choice="tide"))
    assert json.dumps(TIDE["function"]) in prompt
    assert (CORK_JSON in prompt, "clock" in prompt) == (True, False)


def test_arguments_stream_through_triton(folder, server):
    set_script(folder, XML_CALL * 2)
    events = list(server.events(**body_of("qwen3_coder", tools=TOOLS, logits_processors="recite", max_tokens=200)))
    deltas = [delta for text in joined(events, "tool_call_deltas") for delta in json.loads(text)]
    for index in (0, 1):
        first, *later = [delta for delta in deltas if delta["index"] == index]
        assert (first["name"], any("name" in delta for delta in later)) == ("tide", False)
        assert json.loads("".join(delta["arguments"] for delta in (first, *later))) == CORK.arguments


def test_the_tokens_of_log_probs_join_to_the_text(folder, server, tokenizer):
    body = body_of("smollm2", [{"role": "user", "content": "鰻"}], logits_processors="recite", logprobs=1)
    for send in (lambda: [server.generate(**body, prompt_logprobs=0)], lambda: list(server.events(**body))):
        set_script(folder, "a 鰻")
        chosen = [next(iter(place.values())) for text in joined(send(), "logprobs") for place in json.loads(text)]
        assert "".join(one["decoded_token"] for one in chosen[:-1]) == "a 鰻"
        assert b"".join(bytes(one["bytes"]) for one in chosen[:-1]) == "a 鰻".encode()
    scored = json.loads(server.generate(text_input="So a 鰻", max_tokens=0, prompt_logprobs=0)["prompt_logprobs"])
    assert "".join(next(iter(place.values()))["decoded_token"] for place in scored) == " a 鰻"


def test_reasoning_and_hidden_states_through_triton(folder, server):
    """This template opens the reasoning in the prompt, so whatever the random model says is reasoning."""
    options = {"chat_template_kwargs": '{"chat_template": "qwen3_6"}', "max_tokens": 8, "return_hidden_states": True}
    with open_executor(folder) as executor:
        (wanted,) = executor.generate(ASK, **options).completions
    assert wanted.reasoning
    for stream in (False, True):
        responses = server.call(messages=json.dumps(ASK), stream=stream, parameters=options).rest()
        assert ("".join(joined(responses, "reasoning")), joined(responses)) == (wanted.reasoning, "")
        assert joined(responses, "hidden_states") == [value for score in wanted.scores for value in score.hidden_state]


def test_a_thinking_budget_through_triton(served):
    script = "<think>one two three four five</think>yes"
    options = {"structured_outputs": {"choice": ["yes"]}}
    assert served("qwen3", script, thinking_token_budget=2, **options) == ("one two", "yes", [])
    assert served("qwen3", script, thinking_token_budget=0, **options) == ("", "yes", [])
    assert served("qwen3", script, thinking_token_budget=9) == ("one two three four five", "yes", [])


@pytest.mark.parametrize("template", HABITS)
def test_a_model_may_think_before_a_grammar_a_call_or_a_stop(say, template):
    reasoning, header, call = HABITS[template]
    for options in ({}, {"tool_choice": "required"}, {"structured_outputs": HEIGHT}):
        answer = say(template, reasoning + call, tools=TOOLS, **options)
        assert (answer.reasoning, answer.text, answer.tool_calls, answer.finish_reason) == ("Hm.", "", [CORK], "stop")
    answer = say(template, f"{reasoning}{header}no, never", structured_outputs=YES_OR_NO)
    assert (answer.reasoning, answer.text) == ("Hm.", "no")
    answer = say(template, f"{reasoning}{header}At six. More?", stop=[".", "\n", "assistant", "final"])
    assert (answer.reasoning, answer.text) == ("Hm.", "At six")
    answer = say(template, reasoning, thinking_token_budget=0, structured_outputs=YES_OR_NO)
    assert (answer.reasoning, answer.text in ("yes", "no")) == ("", True)


def test_markers_of_several_tokens(say):
    options = {"reasoning_format": "seed", "structured_outputs": {"regex": "[a-z]{3}"}}
    answer = say("smollm2", "<seed:think>Hm.</seed:think>yes", **options)
    assert (answer.reasoning, answer.text) == ("Hm.", "yes")
    # GPT-2 has one token for the marker's end and the next character.
    answer = say("smollm2", '<seed:think>Hm.</seed:think>"no"', **options)
    assert (answer.reasoning, bool(re.fullmatch("[a-z]{3}", answer.text))) == ("Hm.", True)
    answer = say("smollm2", "<seed:think>one two three", thinking_token_budget=1, **options)
    assert (answer.reasoning, bool(re.fullmatch("[a-z]{3}", answer.text))) == ("one", True)
    answer = say(
        "muse_glimmer",
        " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>no",
        **options | {"reasoning_format": None, "structured_outputs": YES_OR_NO},
    )
    assert (answer.reasoning, answer.text) == ("Hm.", "no")


def test_a_model_that_stops_while_reasoning_still_answers_though_the_marker_has_several_tokens(say, served):
    options = {"reasoning_format": "seed", "structured_outputs": YES_OR_NO}
    reasoning, text, _ = served("smollm2", "<seed:think>Is it <b>bold</b>?", **options)
    assert (reasoning, text in ("yes", "no")) == ("Is it <b>bold</b>?", True)
    # A beam that thinks for one more token before it stops scores about the same, so it may win.
    answer = say("smollm2", "<seed:think>Hm.", beam_width=2, **options)
    assert re.fullmatch(r"Hm\.( ?\w+)?", answer.reasoning)
    assert EOS_ID in answer.token_ids[:-1]
    assert answer.text in ("yes", "no")


def test_a_budget_that_ends_inside_the_closing_marker_completes_it(say):
    for budget in range(1, 6):
        options = {"reasoning_format": "seed", "thinking_token_budget": budget}
        answer = say("smollm2", "<seed:think>one</seed:think> Six.", **options)
        assert (answer.reasoning, answer.text) == ("one", "Six.")


def test_a_stop_string_does_not_break_a_forced_call(served):
    assert served("qwen3", HERMES_CALL, tools=TOOLS, tool_choice="tide", stop=["\n", ","]) == ("", "", [CORK])


def test_a_stop_string_may_ask_for_only_the_reasoning(say):
    answer = say("qwen3", "<think>Hm.</think>Six.", stop="</think>")
    assert (answer.reasoning, answer.text, answer.stop_reason) == ("Hm.", "", "</think>")


@pytest.mark.parametrize(
    ("message", "field", "wanted"),
    [
        ({"content": "At"}, True, ("", " six.</think> Yes.")),
        ({"content": "", "reasoning_content": "At"}, "reasoning_content", (" six.", "Yes.")),
    ],
)
def test_a_continued_message_goes_on_in_its_field(folder, executor, message, field, wanted):
    set_script(folder, " six.</think> Yes.")
    arguments = {"chat_template": "qwen3", "continue_final_message": field}
    messages = [*ASK, {"role": "assistant", **message}]
    (answer,) = executor.generate(messages, chat_template_kwargs=arguments, logits_processors="recite").completions
    assert (answer.reasoning, answer.text) == wanted


def test_beams_keep_to_a_grammar_after_their_reasoning(folder, executor):
    set_script(folder, "<think>Hm.</think>no")
    options = {"chat_template_kwargs": {"chat_template": "qwen3"}, "structured_outputs": YES_OR_NO, "max_tokens": 20}
    result = executor.generate(ASK, beam_width=2, thinking_token_budget=4, logits_processors="recite", **options)
    assert (result.completions[0].reasoning, result.text) == ("Hm.", "no")
    assert result.completions[1].text in ("yes", "no")


SHIP = {
    "type": "object",
    "$defs": {"Rig": {"type": "string", "enum": ["sloop", "ketch"]}},
    "properties": {
        "afloat": {"type": "boolean"},
        "crew": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "maxItems": 2},
        "name": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "rig": {"$ref": "#/$defs/Rig"},
    },
    "required": ["crew", "rig"],
}
CODED = {"properties": {"code": {"type": "string", "pattern": "^[A-C]{2}$"}}, "required": ["code"]}


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
def test_a_forced_call_keeps_to_its_schema_in_every_format(say, tool_format):
    call = ToolCall("ship", {"afloat": True, "crew": [1, 2], "name": 'Asgard "II"\n<b>', "rig": "ketch"})
    options = {"tool_choice": "ship", "tool_format": tool_format, "max_tokens": 300}
    written = write_calls(TOOL_FORMATS[tool_format], [call])
    options["reasoning_format"] = "none"
    assert say("smollm2", written, tools=[{"name": "ship", "parameters": SHIP}], **options).tool_calls == [call]
    without_text = SHIP | {"properties": SHIP["properties"] | {"name": {"const": "12"}}}
    for schema in (without_text, CODED):
        answer = say("smollm2", "No.", tools=[{"name": "ship", "parameters": schema}], **options)
        assert (answer.text, len(answer.tool_calls)) == ("", 1)
        jsonschema.validate(answer.tool_calls[0].arguments, schema | {"additionalProperties": False})


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("smollm2", {"tools": TOOLS}, "the chat template does not use them.*tool_format"),
        ("muse_glimmer", {"tools": TOOLS}, "tools needs tool_format"),
        ("qwen3", {"tools": TOOLS, "tool_choice": "tides"}, "tool_choice is 'tides'"),
        ("qwen3", {"tools": [{"name": "a", "parameters": {"not": {}}}], "tool_choice": "a"}, "tools has a schema"),
        ("qwen3_coder", {"tools": [{"name": "high water"}]}, "tools has the name 'high water'"),
        ("qwen3", {"thinking_token_budget": 3, "reasoning_format": "none"}, "set reasoning_format"),
        ("{{ 1 }}", {}, "must name one of the model's templates"),
        ("qwen3", {"chat_template_kwargs": {"padding": "max_length"}}, "cannot set padding"),
        ("qwen3", {"chat_template_kwargs": {"continue_final_message": True, "add_generation_prompt": True}}, "combin"),
    ],
)
def test_what_cannot_be_applied_is_refused(say, template, options, message):
    with pytest.raises(RequestError, match=message):
        say(template, "", **options)


RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<mull>", "close_pattern": r"</mull>\s*"},
        "tool_calls": {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>\w+)\n",
            "close": "[ARGS]",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


@pytest.fixture(scope="module")
def own_folder(folder, tmp_path_factory):
    """A checkpoint whose chat template was saved on Windows, with a response template in no known format."""
    own = shutil.copytree(folder, tmp_path_factory.mktemp("own") / "model")
    shutil.rmtree(own / "additional_chat_templates")
    (own / "chat_template.jinja").write_text(trl_templates()["qwen2_5"], encoding="utf-8-sig", newline="\r\n")
    edit_json(own / "tokenizer_config.json", response_template=RESPONSE_TEMPLATE)
    return own


@pytest.mark.slow
def test_a_byte_order_mark_and_the_checkpoints_own_response_template(own_folder, tokenizer):
    script = "<mull> Hm.\n\nSo. </mull>\n At six. [TOOL_CALLS]tide\nport: Cork\ndays: 2[ARGS]"
    wanted = tokenizer.parse_response(script, RESPONSE_TEMPLATE, prefix="", tools=TOOLS)
    assert wanted["tool_calls"][0]["function"] == {"name": "tide", "arguments": CORK.arguments}
    environment = SUPPORT_ON_PATH | {SCRIPT_FOLDER: str(own_folder)}
    with Server(own_folder, "--dialects=native", f"--logits-processors={RECITE}", environment=environment) as server:
        assert served_prompt(server, None, ASK) == reference_prompt(tokenizer, "qwen2_5", ASK)
        for stream in (False, True):
            set_script(own_folder, script)
            body = body_of(None, tools=TOOLS, logits_processors="recite", stop=["\n\n"])
            events = server.call(stream=stream, **body).rest()
            calls = [ToolCall(**call) for text in joined(events, "tool_calls") for call in json.loads(text)]
            got = "".join(joined(events, "reasoning")), "".join(joined(events)), calls
            assert got == (wanted["thinking"], wanted["content"], [CORK])
        set_script(own_folder, "<mull>Hm.</mull>no")
        answer = server.generate(**body_of(None, logits_processors="recite", structured_outputs=YES_OR_NO))
        assert (answer["reasoning"], answer["text_output"]) == ("Hm.", "no")


def test_a_call_streams_piece_by_piece_in_python(folder, executor):
    set_script(folder, HERMES_CALL)
    request_id = executor.enqueue_request(request(ASK, streaming=True, tools=TOOLS, logits_processors="recite"))
    completions = []
    while not (completions and completions[-1].finish_reason):
        completions += [response.result.completions[0] for response in executor.await_responses(request_id)]
    pieces = [delta.arguments for one in completions for delta in one.tool_call_deltas]
    assert ("".join(pieces), len(pieces) > 3) == (CORK_JSON, True)
