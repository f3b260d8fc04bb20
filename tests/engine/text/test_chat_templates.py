"""Every chat template of the trl wheel: prompts equal transformers', and what a template writes parses back."""

import dataclasses
import functools
import itertools
import json

import pytest
from transformers import PreTrainedTokenizerFast

from headrace import Request, RequestError, SamplingConfig, ToolCall
from headrace.frontend.input_processor import InputProcessor
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.output import EngineOutput, Finish, RequestSummary
from headrace.protocol.tokenizer_info import TokenizerInfo
from headrace.text.chat.conventions import TemplateConventions
from headrace.text.chat.template import ChatTemplate
from support.chats import ASK, CLOCK, TIDE, byte_tokenizer, call_of, trl_templates

SPECIAL_TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>"}
TOOLS = [TIDE, CLOCK]
SYSTEM = {"role": "system", "content": "Be brief."}
ANSWERED = [*ASK, {"role": "assistant", "content": "At six, é."}, {"role": "user", "content": " And\nlow? "}]
CALL = call_of("tide", {"port": "Cork", "days": 2})
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "name": "tide", "content": "06:10"}
CALLED = [*ASK, {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT]
THOUGHT = [*ASK, {"role": "assistant", "content": "Six.", "reasoning_content": "Hm."}, *ASK]
CONVERSATIONS = [
    (ASK, {}),
    ([SYSTEM, *ANSWERED], {"enable_thinking": False}),
    (ANSWERED[:2], {"add_generation_prompt": False}),
    (ANSWERED[:2], {"continue_final_message": True}),
    (THOUGHT, {"enable_thinking": True, "thinking": True, "documents": [{"title": "Tides", "text": "Twice a day."}]}),
    (THOUGHT[:2], {"continue_final_message": "reasoning_content"}),
    (CALLED, {"tools": TOOLS}),
    ([SYSTEM, *ASK, {"role": "assistant", "tool_calls": [CALL, CALL]}, RESULT, RESULT], {"tools": TOOLS}),
    ([{"role": "user", "content": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]}], {}),
]
HARD_ARGUMENTS = {"port": 'Dún "L"\\\n<b>{x}', "days": -2, "metric": False, "extra": {"k": ["a b", 1.5, None, {}]}}
REPLIES = [
    {"content": "At six, <b>é</b>.", "reasoning_content": "Two tides.\n\nSo six < seven."},
    {"content": "", "tool_calls": [call_of("tide", HARD_ARGUMENTS)]},
    {"content": "", "reasoning_content": "Look.", "tool_calls": [call_of("tide", {"port": "12"})]},
    {"content": "", "tool_calls": [call_of("clock", {}), CALL]},
    {"content": "One moment.", "tool_calls": [CALL]},
]
# A turn's last marker is the model's EOS, which the engine takes out before the text is parsed.
ENDS_OF_TURN = (
    *("<eos>", "<|im_end|>", "<|eot_id|>", "<|eot|>", "<turn|>", "<|tool_response>", "</assistant>", "<|end|>"),
    *("<｜end▁of▁sentence｜>", "<|content_model_end_sampling|>", "<|observation|>", "<|user|>"),
)
TAKE_ONLY_PARTS = ("idefics", "llava", "smolvlm")
FAMILIES = {
    "qwen2_5": "hermes",
    "llama3_1": "llama3",
    "mistral_medium_3_5": "mistral_args",
    "qwen3_coder": "qwen_xml",
    "qwen3_6": "qwen_xml",
    "gemma4": "gemma4",
    "gptoss": "harmony",
    "glm4moe": "glm",
    "glm5": "glm",
    "deepseekv3": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v3_1",
    "deepseekv4_1_flash": "deepseek_v4_1",
    "olmo3_instruct": "olmo3",
    "lfm2_v2": "lfm2",
    "smollm2": None,
    "phi4_mini": None,
}


@functools.cache
def reference():
    return PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), **SPECIAL_TOKENS)


def frontend_of(name):
    info = TokenizerInfo(reference().backend_tokenizer.to_str(), {"default": trl_templates()[name]}, SPECIAL_TOKENS)
    return InputProcessor(ModelInfo(len(reference()), 10**6, 10**6, tokenizer=info))


def rendered(name, messages, **arguments):
    """transformers' prompt, or None if it fails."""
    arguments = {"add_generation_prompt": "continue_final_message" not in arguments} | arguments
    try:
        return reference().apply_chat_template(
            messages, chat_template=trl_templates()[name], tokenize=False, **arguments
        )
    except Exception:
        return None


def prompt_of(frontend, messages, tools=(), **arguments):
    choice = "none" if tools else "auto"
    config = SamplingConfig(tools=tools, tool_choice=choice, chat_template_kwargs=arguments)
    return frontend.prompt_encoder.encode(messages, config, "messages")


def shows_the_text(prompt, messages):
    """transformers drops or prints as data the content that has a form which its template does not expect."""
    content = messages[-1]["content"] if len(messages) == 1 else ASK[0]["content"]
    text = content if isinstance(content, str) else content[0]["text"]
    return text in prompt and "'type': 'text'" not in prompt and '"type": "text"' not in prompt


def check_prompts(name, frontend):
    num_compared = 0
    for messages, arguments in CONVERSATIONS:
        wanted = rendered(name, messages, **arguments)
        if name.startswith(TAKE_ONLY_PARTS) and all(isinstance(one.get("content"), str) for one in messages):
            parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
            wanted = rendered(name, parts, **arguments)
        if wanted is not None and shows_the_text(wanted, messages):
            got = prompt_of(frontend, messages, **arguments)
            assert reference().decode(got) == wanted
            assert got == reference().encode(wanted, add_special_tokens=False)
            num_compared += 1
    assert num_compared


def parsed(frontend, text, size, **options):
    """Streams the text through the front end, `size` bytes at a time."""
    answer = frontend.prepare(0, Request(ASK, SamplingConfig(**options), streaming=True))
    token_ids = reference().encode(text, add_special_tokens=False)
    completions = []
    for start in range(0, len(token_ids), size):
        answer.add(EngineOutput(0, 0, token_ids[start : start + size]))
        completions += answer.take().completions
    answer.add(EngineOutput(0, 0, [], Finish("stop"), RequestSummary()))
    completions += answer.take().completions
    calls = [call for one in completions for call in one.tool_calls]
    outputs = [output for one in completions for output in one.tool_call_deltas]
    groups = [list(group) for _, group in itertools.groupby(outputs, lambda output: output.index)]
    assert [ToolCall(own[0].name, json.loads("".join(one.arguments for one in own))) for own in groups] == calls
    return "".join(one.reasoning for one in completions), "".join(one.text for one in completions), calls


def reply_in(name, frontend, reply, tools, arguments):
    """What a model must generate after the prompt to make this reply, or None if the template cannot write it."""
    prompt = reference().decode(prompt_of(frontend, ASK, tools, **arguments))
    messages = [*ASK, {"role": "assistant", **reply}]
    try:
        whole = reference().decode(prompt_of(frontend, messages, tools, add_generation_prompt=False, **arguments))
    except RequestError:
        return None
    opening = prompt.rpartition(ASK[0]["content"])[2]
    text = whole.rpartition(ASK[0]["content"])[2]
    if text.startswith(opening):
        text = text.removeprefix(opening)
    elif opening.rstrip().endswith("<think>") and text.startswith(start := opening.rpartition("<think>")[0]):
        # The history leaves out the empty reasoning that the prompt has opened.
        text = "</think>" + text.removeprefix(start).lstrip().removeprefix("<think>").removeprefix("</think>")
    else:
        return None
    while end := next((end for end in ENDS_OF_TURN if text.rstrip().endswith(end)), None):
        text = text.rstrip().removesuffix(end)
    return text


def check_replies(name, frontend):
    conventions = frontend.prompt_encoder.chats.conventions(SamplingConfig())
    options = {"tools": TOOLS}
    try:
        frontend.prepare(0, Request(ASK, SamplingConfig(**options)))
    except RequestError as error:
        assert "tool_format" in str(error)  # noqa: PT017 (most templates are not refused)
        options = {"tools": TOOLS, "tool_format": conventions.tool_format} if conventions.tool_format else {}
    if not options and not conventions.reasoning_format:
        assert "Two tides" not in (reply_in(name, frontend, REPLIES[0], (), {}) or "")
        return
    num_calls = num_texts = 0
    for reply, arguments in itertools.product(REPLIES, [{"enable_thinking": True}, {"enable_thinking": False}]):
        calls = [ToolCall(**call["function"]) for call in reply.get("tool_calls", ())]
        text = reply_in(name, frontend, reply, options.get("tools", ()), arguments)
        if text is None or (calls and not options):
            continue
        reasoning = reply.get("reasoning_content", "")
        wanted = (reasoning * (reasoning in text), reply["content"] * (reply["content"] in text), calls)
        if name.startswith("gptoss") and calls:  # It writes one call, and the text beside it as reasoning.
            wanted = (reasoning or reply["content"], "", calls[:1])
        results = [parsed(frontend, text, size, chat_template_kwargs=arguments, **options) for size in (1, 10**6)]
        assert results[0] == results[1], text
        assert (results[0][0], results[0][1].strip(), results[0][2]) == wanted, text
        num_calls += len(calls)
        num_texts += not calls
    assert num_texts
    assert num_calls or not options


@pytest.mark.parametrize("name", trl_templates())
def test_prompts_equal_transformers_and_replies_parse_back(name):
    frontend = frontend_of(name)
    check_prompts(name, frontend)
    check_replies(name, frontend)


@pytest.mark.parametrize(("name", "tool_format"), FAMILIES.items())
def test_a_familys_format_is_confirmed_and_earlier_calls_may_come_in_any_form(name, tool_format):
    frontend = frontend_of(name)
    assert frontend.prompt_encoder.chats.conventions(SamplingConfig()).tool_format == tool_format
    as_text = call_of("tide", json.dumps(CALL["function"]["arguments"]))
    text_message = {"role": "assistant", "content": "", "tool_calls": [as_text]}
    wanted = rendered(name, CALLED, tools=TOOLS) or rendered(name, [*ASK, text_message, RESULT], tools=TOOLS)
    nulls = dict.fromkeys(("content", "refusal", "annotations", "audio", "function_call"))
    flat = CALL["function"] | {"id": CALL["id"]}
    for calls in ([as_text], [flat], json.dumps([flat]), [ToolCall(**flat)]):
        messages = [ASK[0] | {"tool_calls": None}, {"role": "assistant", **nulls, "tool_calls": calls}, RESULT]
        assert reference().decode(prompt_of(frontend, messages, TOOLS)) == wanted
    for no_calls in (None, [], "[]"):
        messages = [*ASK, ANSWERED[1] | {"tool_calls": no_calls}, ANSWERED[2]]
        assert reference().decode(prompt_of(frontend, messages)) == rendered(name, ANSWERED)


CALLS = "{% for call in message.tool_calls %}BODY{% endfor %}"
AS_OBJECT = '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}'
WRITTEN_CALLS = {
    "mistral": "[TOOL_CALLS] [" + CALLS.replace("BODY", AS_OBJECT + ', "id": "{{ call.id }}"}') + "]",
    "kimi": "<|tool_calls_section_begin|>"
    + CALLS.replace(
        "BODY",
        "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}"
        "<|tool_call_end|>",
    )
    + "<|tool_calls_section_end|>",
    "granite": "<|tool_call|>[" + CALLS.replace("BODY", AS_OBJECT + "}") + "]",
    "phi4": "<|tool_call|>[" + CALLS.replace("BODY", AS_OBJECT + "}") + "]<|/tool_call|>",
    None: CALLS.replace("BODY", "CALL {{ call.function.name }} WITH {{ call.function.arguments | tojson }}"),
}


@pytest.mark.parametrize(("tool_format", "calls"), WRITTEN_CALLS.items(), ids=map(str, WRITTEN_CALLS))
def test_formats_that_no_template_of_trl_writes_are_confirmed_too(tool_format, calls):
    source = (
        "{{ tools | tojson }}{% for message in messages %}<{{ message.role }}>{{ message.content }}"
        f"{{% if message.tool_calls %}}{calls}{{% endif %}}<eos>{{% endfor %}}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    assert TemplateConventions(ChatTemplate(source, {}), set()).tool_format == tool_format


def test_a_tool_may_return_null():
    wanted = rendered("qwen2_5", [*CALLED[:2], RESULT | {"content": ""}], tools=TOOLS)
    messages = [*CALLED[:2], RESULT | {"content": None}]
    assert reference().decode(prompt_of(frontend_of("qwen2_5"), messages, TOOLS)) == wanted


def test_messages_may_be_objects_and_tools_functions():
    def tide(port: str):
        """Gives the time of high water.

        Args:
            port: Its name
        """

    message = dataclasses.make_dataclass("Message", ["role", "content"])(**ASK[0])
    answer = frontend_of("qwen2_5").prepare(0, Request([message], SamplingConfig(tools=[tide])))
    assert reference().decode(answer.request.prompt_token_ids) == rendered("qwen2_5", ASK, tools=[tide])


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "smolvlm", "gemma3"])
def test_no_text_is_lost_to_a_role_or_a_form_of_content_that_the_template_lacks(name):
    frontend = frontend_of(name)
    for content in ("Be brief.", [{"type": "text", "text": "Be brief."}]):
        prompt = reference().decode(prompt_of(frontend, [{"role": "developer", "content": content}, *ASK]))
        assert ("Be brief." in prompt, ASK[0]["content"] in prompt, "'text'" in prompt) == (True, True, False)
