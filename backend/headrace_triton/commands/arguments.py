"""The flags of the `headrace` command. Those for engine and request options derive from the options' declarations."""

import argparse
import importlib.metadata
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from headrace.api.operations import OPERATIONS
from headrace.api.request import SamplingConfig
from headrace.base.logs import FORMATS, LEVELS
from headrace.base.messages import unknown_name
from headrace.base.option_types import Flag, ListOf, NamedPaths, Names
from headrace.base.options import Option
from headrace_triton.api_keys import KEY_VARIABLE
from headrace_triton.commands.help_groups import COMMON, ENGINE_GROUPS, REQUEST_GROUPS
from headrace_triton.commands.sources import CONFIG_FLAG, with_other_sources
from headrace_triton.commands.vllm_flags import add_vllm_flags, settle_vllm_flags
from headrace_triton.configs.deployment import SERVED_OPTIONS
from headrace_triton.control import TOKEN_VARIABLE
from headrace_triton.gateway.settings import DEFAULT_PORT
from headrace_triton.launch.endpoints import DEFAULT_PORTS, SERVICE_LABELS
from headrace_triton.launch.keys import KEY_FILE_FLAG, KEY_FLAG
from headrace_triton.repository import BACKEND, DIALECT_GROUPS

GATEWAY_OPTIONS = ("max_request_bytes", "drain_timeout", "log_requests")
"""`headrace openai` takes these engine options for its own use."""

_SOURCES = "Each flag is also a variable, as HEADRACE_HOST is for --host, and a key of the --config file."
_MAX_COUNT = 4096


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"headrace: error: {message} (see `{self.prog} --help`)\n")


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """The result has the command's name in `command`, its `parser`, and what follows `--` in `triton_arguments`."""
    end = len(arguments)
    if arguments[:1] == ["serve"] and "--" in arguments:
        end = arguments.index("--")
    own = list(map(_with_dashes, arguments[:end]))
    parser = build_parser()
    args = _parse(parser, own)
    if "config" in args:
        has_model = getattr(args, "model", None) is not None
        args = _parse(parser, with_other_sources(args.parser, own, has_model))
    if "model_flag" in args:
        _settle_model(args)
        settle_vllm_flags(args)
    args.triton_arguments = arguments[end + 1 :]
    return args


def _with_dashes(argument: str) -> str:
    """As in vLLM, a flag may be spelled with underscores."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if re.fullmatch(r"--\w[\w-]*", flag) else argument


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    args, unknown = parser.parse_known_args(arguments)
    # Python 3.11 gives up on an optional MODEL at the first flag that follows another positional argument.
    if "model_flag" in args and args.model is None and len(unknown) == 1 and not unknown[0].startswith("-"):
        args.model = unknown.pop()
        if args.command == "init":
            args.model, args.directory = args.directory, args.model
    if unknown:
        _refuse_unknown(args, unknown)
    return args


def _settle_model(args: argparse.Namespace) -> None:
    if args.model is not None and args.model_flag not in (None, args.model):
        args.parser.error(f"MODEL is {args.model!r}, but --model is {args.model_flag!r}")
    args.model = args.model or args.model_flag
    if not args.model:
        args.parser.error("the following arguments are required: MODEL")


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _refuse_unknown(args: argparse.Namespace, unknown: list[str]) -> None:
    first = next((argument for argument in unknown if argument.startswith("-")), unknown[0])
    has_keys = "api_key" in args and (args.api_key or args.api_key_file)
    if has_keys and not first.startswith("--"):
        # The argument may be a second key, so it is not quoted.
        args.parser.error(f"there is an argument too many; each key needs a {KEY_FLAG} of its own")
    flags = [flag for action in args.parser._actions for flag in action.option_strings if flag.startswith("--")]
    message = unknown_name("argument", first.partition("=")[0], flags)
    args.parser.error(message.partition("; the known ones are")[0])


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="headrace", description="Serves language models from Triton Inference Server.")
    parser.add_argument("--version", action="version", version=f"headrace {importlib.metadata.version('headrace')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_serve(commands)
    _add_init(commands)
    _add_openai(commands)
    _add_generate(commands)
    _add_chat(commands)
    _add_batch(commands)
    _add_status(commands)
    _add_check(commands)
    _add_control(commands)
    return parser


def _add_command(
    commands: argparse._SubParsersAction, name: str, usage: str, summary: str, epilog: str | None = None
) -> argparse.ArgumentParser:
    # An abbreviated flag that works today would break when a flag is added.
    parser = commands.add_parser(
        name, usage=f"%(prog)s {usage}", help=summary, description=summary, epilog=epilog, allow_abbrev=False
    )
    parser.set_defaults(command=name, parser=parser)
    return parser


def _add_serve(commands: argparse._SubParsersAction) -> None:
    usage = "MODEL [options] [-- TRITON_ARGUMENTS]"
    parser = _add_command(commands, "serve", usage, "Run Triton with a model", "Arguments after -- go to tritonserver.")
    common = _add_model(parser, "A Hugging Face name or folder, or a Triton model repository")
    _add_served_names(common)
    server = _add_server(parser)
    server.add_argument("--openai", action=argparse.BooleanOptionalAction, help="Serve the OpenAI API, as by default")
    for service, port in DEFAULT_PORTS.items():
        text = f"Triton's {SERVICE_LABELS[service]} port. Default: {port}"
        server.add_argument(f"--{service}-port", type=_port, metavar="PORT", help=text)
    server.add_argument("--verbose", action="store_true", help="Show Triton's own log")
    _add_triton_models(parser)
    _add_engine_options(parser, common)


def _add_openai(commands: argparse._SubParsersAction) -> None:
    parser = _add_command(commands, "openai", "[options]", "Serve the OpenAI API before your own Triton", _SOURCES)
    common = parser.add_argument_group(COMMON)
    common.add_argument(
        "--triton", default="127.0.0.1:8001", metavar="URL", help="Triton's gRPC address. Default: %(default)s"
    )
    common.add_argument(
        "--name", action="append", default=[], help="A native Triton model to serve. By default, all are served"
    )
    _add_config(common)
    _add_server(parser)
    limits = [option for option in SERVED_OPTIONS if option.name in GATEWAY_OPTIONS]
    _add_options(parser.add_argument_group("limits and logs"), limits)


def _add_init(commands: argparse._SubParsersAction) -> None:
    summary = "Write a model repository and a backend directory for your own Triton"
    parser = _add_command(commands, "init", "MODEL DIR [options]", summary)
    common = _add_model(parser, "A Hugging Face name or a folder")
    parser.add_argument("directory", metavar="DIR", help="The folder for model_repository/ and backends/")
    _add_served_names(common)
    common.add_argument("--force", action="store_true", help="Replace a model config that differs")
    common.add_argument(
        "--replace-backends", action="store_true", help="Install the backend under the names tensorrtllm and vllm too"
    )
    _add_triton_models(parser)
    _add_engine_options(parser, common)


def _add_generate(commands: argparse._SubParsersAction) -> None:
    parser = _add_command(commands, "generate", "TEXT [options]", "Stream an answer from a running server")
    parser.add_argument("text", metavar="TEXT", help="The prompt, or - to read it from standard input")
    common = parser.add_argument_group(COMMON)
    common.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="Send the text as a user's message. By default, that is done if the model has a chat template",
    )
    _add_model_name(_add_remote(parser))
    _add_grouped_options(parser, common, SamplingConfig.declared(), REQUEST_GROUPS)


def _add_chat(commands: argparse._SubParsersAction) -> None:
    parser = _add_command(commands, "chat", "[options]", "Chat with a running server's model in the terminal")
    common = parser.add_argument_group(COMMON)
    common.add_argument("--system-prompt", metavar="TEXT", help="The system message that opens the chat")
    _add_model_name(_add_remote(parser))
    _add_grouped_options(parser, common, SamplingConfig.declared(), REQUEST_GROUPS)


def _add_batch(commands: argparse._SubParsersAction) -> None:
    summary = "Send a file in OpenAI's batch format to a running server"
    epilog = "If OUT holds a part of the answers, the run goes on from there."
    parser = _add_command(commands, "batch", "IN OUT [options]", summary, epilog)
    parser.add_argument("source", metavar="IN", type=Path, help="A file with a JSON request on each line")
    parser.add_argument("target", metavar="OUT", type=Path, help="The file that gets a line for each request")
    parser.add_argument(
        "--concurrency", type=_count, default=256, metavar="N", help="The number of open requests. Default: %(default)s"
    )
    _add_remote(parser, f"127.0.0.1:{DEFAULT_PORT}", "The address of the OpenAI API")


def _add_status(commands: argparse._SubParsersAction) -> None:
    _add_remote(_add_command(commands, "status", "[options]", "Show a running server's models and their load"))


def _add_check(commands: argparse._SubParsersAction) -> None:
    summary = "Compare a model's answers with those of its own library"
    statuses = "The exit status is 0 if they agree, 1 if they differ, and 2 if they could not be compared."
    parser = _add_command(commands, "check", "MODEL [options]", summary, statuses)
    common = _add_model(parser, "A Hugging Face name or a folder")
    common.add_argument(
        "--prompt-tokens",
        type=_length,
        metavar="N",
        help="The length of the long test prompt. By default, it is longer than the model's attention windows",
    )
    _add_engine_options(parser, common)


def _add_control(commands: argparse._SubParsersAction) -> None:
    epilog = f"The variable {TOKEN_VARIABLE} holds the token."
    control = commands.add_parser("control", help="Operate a running server", epilog=epilog)
    operations = control.add_subparsers(required=True, metavar="OP")
    for op, operation in OPERATIONS.items():
        aliases = [op.replace("_", "-")] if "_" in op else []
        parser = operations.add_parser(op, aliases=aliases, help=operation.__doc__, allow_abbrev=False)
        parser.set_defaults(command="control", parser=parser, op=op)
        _add_options(parser.add_argument_group("arguments"), operation.declared())
        server = _add_remote(parser)
        server.add_argument("--model", default=f"{BACKEND}_control", help="The control model. Default: %(default)s")


def _add_model(parser: argparse.ArgumentParser, help: str) -> argparse._ArgumentGroup:
    """Adds the ways to name the model and a config file. Returns the group of the common options."""
    parser.add_argument("model", metavar="MODEL", nargs="?", help=help)
    common = parser.add_argument_group(COMMON)
    common.add_argument("--model", dest="model_flag", metavar="MODEL", help="Another way to give MODEL")
    _add_config(common)
    return common


def _add_config(group: argparse._ArgumentGroup) -> None:
    group.add_argument(CONFIG_FLAG, metavar="FILE", help="A YAML file whose keys are the names of these flags")


def _add_served_names(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--served-model-name",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="The model's names in the OpenAI API. The default is MODEL",
    )


def _add_server(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    server = parser.add_argument_group("server and API keys", f"The variable {KEY_VARIABLE} gives keys too.")
    server.add_argument("--host", default="127.0.0.1", help="The address to listen on. Default: %(default)s")
    text = f"The port of the OpenAI API. Default: {DEFAULT_PORT}"
    server.add_argument("--openai-port", "--port", type=_port, metavar="PORT", help=text)
    server.add_argument(
        "--openai-workers",
        "--api-server-count",
        type=_count,
        default=1,
        metavar="N",
        help="The number of processes that serve the OpenAI API. Default: %(default)s",
    )
    _add_keys(server, "A key that inference requests must send. Repeat it for more; each key is a tenant")
    server.add_argument(
        "--allow-anonymous", action="store_true", help="Serve without API keys on an address other than loopback"
    )
    server.add_argument("--log-format", choices=FORMATS, help="The format of the log. Default: text")
    server.add_argument(
        "--log-level", type=str.lower, choices=LEVELS, help="The lowest level that is logged. Default: info"
    )
    return server


def _add_engine_options(parser: argparse.ArgumentParser, common: argparse._ArgumentGroup) -> None:
    _add_grouped_options(parser, common, SERVED_OPTIONS, ENGINE_GROUPS)
    add_vllm_flags(parser)
    parser.epilog = f"{parser.epilog or ''} {_SOURCES} vLLM's spellings of the common flags work too.".strip()


def _add_triton_models(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Triton models")
    _add_model_name(group)
    group.add_argument(
        "--dialects",
        type=_dialect_groups,
        default=DIALECT_GROUPS,
        metavar="LIST",
        help=f"The interfaces that get Triton models, separated by commas. Default: {','.join(DIALECT_GROUPS)}",
    )
    group.add_argument(
        "--decoupled",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Whether the TensorRT-LLM models stream, as by default. If not, they take HTTP /infer and unary gRPC",
    )


def _add_model_name(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--name", default=BACKEND, help="The name of the native Triton model. Default: %(default)s")


def _add_remote(
    parser: argparse.ArgumentParser, url: str = "127.0.0.1:8000", url_help: str = "Triton's HTTP address"
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("server and API key", f"The variable {KEY_VARIABLE} gives a key too.")
    group.add_argument("--url", default=url, help=f"{url_help}. Default: %(default)s")
    _add_keys(group, "The key to send. Of several, the first is sent")
    return group


def _add_keys(group: argparse._ArgumentGroup, key_help: str) -> None:
    group.add_argument(KEY_FLAG, action="append", default=[], metavar="KEY", help=key_help)
    group.add_argument(
        KEY_FILE_FLAG, action="append", default=[], metavar="FILE", help="A file with a key on each line"
    )


def _add_grouped_options(
    parser: argparse.ArgumentParser,
    common: argparse._ArgumentGroup,
    options: Sequence[Option],
    groups: Mapping[str, Sequence[str]],
) -> None:
    """The caller has made the `common` group already, so that it comes before the command's own groups."""
    remaining = {option.name: option for option in options}
    for title, names in groups.items():
        group = common if title == COMMON else parser.add_argument_group(title)
        _add_options(group, [remaining.pop(name) for name in names])
    _add_options(parser.add_argument_group("other options"), remaining.values())


def _add_options(group: argparse._ArgumentGroup, options: Iterable[Option]) -> None:
    for option in options:
        flag = flag_of(option.name)
        if isinstance(option.kind, Flag):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=_help_of(option))
        else:
            action = "append" if isinstance(option.kind, ListOf | NamedPaths | Names) else "store"
            group.add_argument(flag, action=action, metavar="VALUE", help=_help_of(option))


def _help_of(option: Option) -> str:
    sentences = [option.help.removesuffix(".")]
    if not isinstance(option.kind, Flag):
        sentences.append(f"It takes {option.kind}")
    if option.default_text:
        sentences.append(f"Default: {option.default_text}")
    return ". ".join(sentences).replace("%", "%%")  # argparse treats a help text as a format string.


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"a port is a number from 1 to 65535, not {text!r}")
    return int(text)


def _length(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"a length is a number above 0, not {text!r}")
    return int(text)


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= _MAX_COUNT):
        raise argparse.ArgumentTypeError(f"it takes a number from 1 to {_MAX_COUNT}, not {text!r}")
    return int(text)


def _dialect_groups(text: str) -> tuple[str, ...]:
    groups = tuple(group.strip() for group in text.split(","))
    if unknown := set(groups) - set(DIALECT_GROUPS):
        raise argparse.ArgumentTypeError(unknown_name("dialect", min(unknown), DIALECT_GROUPS))
    return groups
