"""How each family of models writes its reasoning and its tool calls. Parsers and grammars both derive from this."""

import enum
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    open: str
    close: str
    signs: tuple[str, ...] = ()
    """A chat template or a vocabulary that holds one of these uses the format."""
    lead: str = ""
    """The whitespace that the model writes before `open`."""
    resume: str = ""
    """What the model writes after `close`, before its text or its calls."""
    header: str = ""
    """What the model writes before its text, whether or not it has reasoned."""
    framing: tuple[str, ...] = ()
    """Other markers that belong neither to the reasoning nor to the text."""
    has_channels: bool = False
    """A reply is a series of messages, so reasoning and framing may also follow text."""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.open, self.close, self.resume, self.header, *self.framing)))


def _between(open: str, close: str) -> ReasoningFormat:
    return ReasoningFormat(open, close, signs=(open, close))


# The first format whose sign is found applies, so Granite's precedes the plain <think>.
REASONING_FORMATS = {
    "harmony": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        signs=("<|channel|>",),
        resume="<|start|>assistant",
        header="<|channel|>final<|message|>",
        framing=(
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|return|>",
            "<|call|>",
        ),
        has_channels=True,
    ),
    "muse": ReasoningFormat(
        "to=self<|message|>",
        "<|eom|>",
        signs=("to=self<|message|>",),
        lead=" ",
        resume="<|start|>assistant",
        header=" to=user<|message|>",
        has_channels=True,
    ),
    "inkling": ReasoningFormat(
        "<|content_thinking|>",
        "<|end_message|>",
        signs=("<|content_thinking|>",),
        resume="<|message_model|>",
        header="<|content_text|>",
        has_channels=True,
    ),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", signs=("<channel|>",)),
    "granite": ReasoningFormat(
        "<think>", "</think>", signs=("<response></response>",), resume="<response>", framing=("</response>",)
    ),
    "granite_3_2": _between("Here is my thought process:", "Here is my response:"),
    "think": _between("<think>", "</think>"),
    "mistral": _between("[THINK]", "[/THINK]"),
    "kimi": _between("◁think▷", "◁/think▷"),
    "seed": _between("<seed:think>", "</seed:think>"),
    "cohere": _between("<|START_THINKING|>", "<|END_THINKING|>"),
}


@dataclass(frozen=True)
class Entries:
    """How arguments are written one by one, in a format that has no JSON object for them."""

    entry: str
    """The template of one argument. It holds {key} and {value}, and may hold {is_string}."""
    separator: str = ""
    is_tagged: bool = False
    """A value runs up to a closing tag and strings have no quotes, so the tool's schema gives each value's type."""
    quote: str = ""
    """This mark encloses a string in which nothing is escaped."""
    brackets: tuple[str, str] = ("", "")
    is_sorted: bool = False


@dataclass(frozen=True)
class ToolFormat:
    """A block of calls is `begin`, the calls with `separator` between them, and `end`.

    A call's spelling holds either {name} and {arguments}, or {object} for a JSON object with both, or {list} for a
    JSON list of such objects. It may also hold an {id} or an {index}. Models may leave out its line breaks.
    """

    calls: tuple[str, ...]
    variants: tuple[str, ...] = ()
    """Spellings that are read, but that no grammar asks for and that confirm no template."""
    begin: str = ""
    separator: str = ""
    end: str = ""
    entries: Entries | None = None
    """This is None if the arguments are a JSON object."""
    call_id: str = ""
    """How a call's id is made from the parts of its spelling."""
    arguments_key: str = "arguments"
    allows_several: bool = True
    reasoning: str = "think"
    """The reasoning format that goes with it when nothing else names one."""

    @property
    def markers(self) -> tuple[str, ...]:
        entries = (self.entries.entry, self.entries.quote) if self.entries else ()
        return (*self.calls, *self.variants, self.begin, self.end, *entries)


GEMMA_QUOTE = '<|"|>'
_MISTRAL_LIST = ("[TOOL_CALLS]{list}",)
_MISTRAL_ARGS = ("[TOOL_CALLS]{name}[ARGS]{arguments}", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}")
_KEYWORDS = Entries("{key}={value}", separator=", ")
# DeepSeek's markers have full-width bars.
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK = ToolFormat((), begin=f"<{_BAR}tool▁calls▁begin{_BAR}>", end=f"<{_BAR}tool▁calls▁end{_BAR}>")


def _deepseek(before_separator: str, after_separator: str) -> tuple[str]:
    call = f"{before_separator}<{_BAR}tool▁sep{_BAR}>{after_separator}"
    return (f"<{_BAR}tool▁call▁begin{_BAR}>{call}<{_BAR}tool▁call▁end{_BAR}>",)


def _dsml(block: str, space: str = "") -> ToolFormat:
    tag = f"{_BAR}DSML{_BAR}{space}"
    entry = f'<{tag}parameter name="{{key}}" string="{{is_string}}">{{value}}</{tag}parameter>\n'
    return ToolFormat(
        (f'<{tag}invoke name="{{name}}">\n{{arguments}}</{tag}invoke>',),
        begin=f"<{tag}{block}>\n",
        separator="\n",
        end=f"\n</{tag}{block}>",
        entries=Entries(entry, is_tagged=True),
    )


TOOL_FORMATS = {
    "hermes": ToolFormat(("<tool_call>\n{object}\n</tool_call>",), separator="\n"),
    "llama3": ToolFormat(("{object}", "<|python_tag|>{object}"), arguments_key="parameters", allows_several=False),
    "json": ToolFormat(("{object}",), allows_several=False),
    "mistral": ToolFormat(_MISTRAL_LIST, variants=_MISTRAL_ARGS, reasoning="mistral"),
    "mistral_args": ToolFormat(_MISTRAL_ARGS, variants=_MISTRAL_LIST, reasoning="mistral"),
    "qwen_xml": ToolFormat(
        ("<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",),
        separator="\n",
        entries=Entries("<parameter={key}>\n{value}\n</parameter>\n", is_tagged=True),
    ),
    "glm": ToolFormat(
        ("<tool_call>{name}\n{arguments}</tool_call>",),
        separator="\n",
        entries=Entries("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n", is_tagged=True),
    ),
    "gemma4": ToolFormat(
        ("<|tool_call>call:{name}{arguments}<tool_call|>",),
        entries=Entries("{key}:{value}", separator=",", quote=GEMMA_QUOTE, brackets=("{", "}"), is_sorted=True),
        reasoning="gemma4",
    ),
    "harmony": ToolFormat(
        (
            "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}",
            " to=functions.{name}<|channel|>commentary json<|message|>{arguments}",
        ),
        variants=(
            *(
                f"{address}{content_type}<|message|>{{arguments}}"
                for channel in ("<|channel|>commentary", "<|channel|>analysis")
                for address in (f"{channel} to=functions.{{name}}", f" to=functions.{{name}} {channel}")
                for content_type in ("", " json", " code", " <|constrain|> json")
            ),
            # This is left of a call with a plain channel header once the framing has been taken out.
            " to=functions.{name}{arguments}",
        ),
        allows_several=False,
        reasoning="harmony",
    ),
    "deepseek_v3": replace(_DEEPSEEK, calls=_deepseek("function", "{name}\n```json\n{arguments}\n```"), separator="\n"),
    "deepseek_v3_1": replace(_DEEPSEEK, calls=_deepseek("{name}", "{arguments}")),
    "deepseek_v3_2": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v4_1": _dsml("calls", space=" "),
    "kimi": ToolFormat(
        ("<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",),
        begin="<|tool_calls_section_begin|>",
        end="<|tool_calls_section_end|>",
        call_id="functions.{name}:{index}",
    ),
    "granite": ToolFormat(("<|tool_call|>{list}",), variants=("<tool_call>{list}",), reasoning="granite"),
    "phi4": ToolFormat(("<|tool_call|>{list}<|/tool_call|>", "functools{list}")),
    "lfm2": ToolFormat(
        ("{name}({arguments})",),
        begin="<|tool_call_start|>[",
        separator=", ",
        end="]<|tool_call_end|>",
        entries=_KEYWORDS,
    ),
    "olmo3": ToolFormat(
        ("{name}({arguments})",), begin="<function_calls>", separator="\n", end="</function_calls>", entries=_KEYWORDS
    ),
}


def split_spelling(spelling: str) -> tuple[str, str, str]:
    """Returns what precedes a call's body, which placeholder the body is, and what follows it."""
    body = next(name for name in ("{arguments}", "{object}", "{list}") if name in spelling)
    return spelling.partition(body)


class Phase(enum.Enum):
    """Says how far a reply has come with its reasoning."""

    START = "start"
    """The reply has not yet shown whether it begins with reasoning."""
    REASONING = "reasoning"
    CLOSED = "closed"
    """The reasoning has ended, and only whitespace and framing have followed."""
    ANSWER = "answer"
