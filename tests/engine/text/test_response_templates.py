"""Real response templates, from the trl wheel: replies have the parts that transformers' parser gives them."""

import json

import pytest
from tokenizers import Tokenizer
from transformers.utils.chat_parsing import parse_response

from headrace import Request, SamplingConfig, ToolCall
from headrace.frontend.input_processor import InputProcessor
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.output import EngineOutput, Finish, RequestSummary
from headrace.protocol.tokenizer_info import TokenizerInfo
from support.chats import ASK, CLOCK, TIDE, byte_tokenizer, trl_response_template, trl_templates

TOOLS = [TIDE, CLOCK]
CORK = ToolCall("tide", {"port": "Cork", "days": 2})
CORK_JSON = json.dumps(CORK.arguments)
XML_CALL = (
    "<tool_call>\n<function=tide>\n<parameter=port>\nCork\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)
GLM_CALL = (
    "<tool_call>tide<arg_key>port</arg_key><arg_value>Cork</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"
)
HERMES_CALL = f'<tool_call>\n{{"name": "tide", "arguments": {CORK_JSON}}}\n</tool_call>'
# By chat template: its response template, how its model reasons, how it begins its text, a call, and that call's EOS.
FAMILIES = {
    "qwen3": ("qwen3", "<think>\nHm.\n</think>\n\n", "", HERMES_CALL, "<|im_end|>"),
    "qwen3_6": ("qwen3_5", "Hm.\n</think>\n\n", "", XML_CALL, "<|im_end|>"),
    "nemotron_3_nano": ("nemotron_3", "Hm.\n</think>\n", "", XML_CALL, "<|im_end|>"),
    "glm5": ("glm4moe", "Hm.</think>", "", GLM_CALL, "<|observation|>"),
    "llama3_1": ("llama3", "", "", f'{{"name": "tide", "parameters": {CORK_JSON}}}', "<|eot_id|>"),
    "gemma4": (
        "gemma4",
        "<|channel>thought\nHm.\n<channel|>",
        "",
        '<|tool_call>call:tide{days:2,port:<|"|>Cork<|"|>}<tool_call|>',
        "<|tool_response>",
    ),
    "gptoss": (
        "gptoss",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        f" to=functions.tide<|channel|>commentary json<|message|>{CORK_JSON}",
        "<|call|>",
    ),
}


def streamed(name, text, is_cut=False, **options):
    """Returns the prompt, and the completions of a reply that arrives byte by byte."""
    response_template, *_, eos = FAMILIES[name]
    tokenizer = Tokenizer.from_str(byte_tokenizer().to_str())
    tokenizer.add_special_tokens([eos])
    templates = {"default": trl_templates()[name]}
    info = TokenizerInfo(tokenizer.to_str(), templates, {}, response_template=trl_response_template(response_template))
    frontend = InputProcessor(ModelInfo(tokenizer.get_vocab_size(), 10**6, 10**6, tokenizer=info))
    config = SamplingConfig(chat_template_kwargs={"enable_thinking": True}, **options)
    answer = frontend.prepare(0, Request(ASK, config, streaming=True))
    eos_id = tokenizer.token_to_id(eos)
    last = EngineOutput(0, 0, [], Finish("length"), RequestSummary())
    if not is_cut:
        last = EngineOutput(0, 0, [eos_id], Finish("stop", eos_id), RequestSummary())
    completions = []
    for output in [*(EngineOutput(0, 0, [token_id]) for token_id in tokenizer.encode(text).ids), last]:
        answer.add(output)
        completions += answer.take().completions
    return tokenizer.decode(answer.request.prompt_token_ids, skip_special_tokens=False), completions


def parts_of(completions):
    calls = [call for one in completions for call in one.tool_calls]
    return "".join(one.reasoning for one in completions), "".join(one.text for one in completions), calls


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_is_the_one_that_transformers_parses(name):
    response_template, reasoning, _, call, eos = FAMILIES[name]
    prompt, completions = streamed(name, reasoning + call, tools=TOOLS)
    wanted = parse_response(
        reasoning + call + eos, trl_response_template(response_template), prefix=prompt, tools=TOOLS
    )
    assert [ToolCall(**one["function"]) for one in wanted["tool_calls"]] == [CORK]
    assert parts_of(completions) == ("Hm." if reasoning else "", "", [CORK])
    pieces = [output.arguments for one in completions for output in one.tool_call_deltas]
    assert (json.loads("".join(pieces)), len(pieces) > 3) == (CORK.arguments, True)


@pytest.mark.parametrize("name", FAMILIES)
def test_text_streams_as_it_comes_and_takes_stop_strings(name):
    _, reasoning, header, _, _ = FAMILIES[name]
    _, completions = streamed(name, f"{reasoning}{header}At six.", stop=["zzz"])
    assert parts_of(completions) == ("Hm." if reasoning else "", "At six.", [])
    assert parts_of(completions[:-1])[1] == "At six."


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm5", "gemma4"])
def test_a_call_that_is_cut_off_stays_text(name):
    _, reasoning, _, call, _ = FAMILIES[name]
    begun = call[: call.index("Cork") + 2]
    _, completions = streamed(name, reasoning + call + begun, is_cut=True, tools=TOOLS)
    assert parts_of(completions) == ("Hm.", begun, [CORK])


def test_a_request_without_tools_gets_no_calls():
    call = FAMILIES["llama3_1"][3]
    assert parts_of(streamed("llama3_1", call)[1]) == ("", call, [])
