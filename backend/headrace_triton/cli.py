"""The `headrace` command."""

import argparse
import importlib.metadata
import logging
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from headrace.api.operations import OPERATIONS
from headrace.api.request import SamplingConfig
from headrace.base.errors import HeadraceError, RequestError, StartupError
from headrace.base.logs import log_to_stderr
from headrace.base.option_types import Flag, NamedPaths, Names, Several, unknown_name
from headrace.base.options import Option
from headrace.integration import Launch, find_supported_config, keep_following
from headrace_triton.api_keys import KEY_VARIABLE, ApiKeys
from headrace_triton.client import send_operation, stream_text
from headrace_triton.configs.deployment import DEPLOYMENT_NAMES, SERVED_OPTIONS, Deployment
from headrace_triton.control import TOKEN_VARIABLE, addresses_of, check_exposure
from headrace_triton.launch.access import check_anonymous
from headrace_triton.launch.endpoints import DEFAULT_PORTS, Endpoints, triton_option
from headrace_triton.launch.installation import find_installation
from headrace_triton.launch.keys import KEY_FILE_FLAG, KEY_FLAG, hide_keys, read_keys
from headrace_triton.launch.serve import Launcher
from headrace_triton.repository import BACKEND, GROUPS, Layout, Offer, is_repository, write_backends, write_models

logger = logging.getLogger(__name__)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"headrace: error: {message} (see `{self.prog} --help`)\n")


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"a port is a number from 1 to 65535, not {text!r}")
    return int(text)


def _length(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"a length is a number above 0, not {text!r}")
    return int(text)


def _groups(text: str) -> tuple[str, ...]:
    groups = tuple(group.strip() for group in text.split(","))
    for group in sorted(set(groups) - set(GROUPS)):
        raise argparse.ArgumentTypeError(unknown_name("dialect", group, GROUPS))
    return groups


def _add_deployment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dialects", type=_groups, default=GROUPS, metavar="LIST", help=f"Default: {','.join(GROUPS)}")
    parser.add_argument(
        "--decoupled",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="TensorRT-LLM's models stream, as by default; or else they take HTTP /infer and unary gRPC",
    )
    _add_options(parser, "engine options", SERVED_OPTIONS)


def _add_keys(parser: argparse.ArgumentParser, key_help: str) -> None:
    group = parser.add_argument_group("API keys", f"The variable {KEY_VARIABLE} gives keys too.")
    group.add_argument(KEY_FLAG, action="append", default=[], metavar="KEY", help=key_help)
    group.add_argument(
        KEY_FILE_FLAG, action="append", default=[], metavar="FILE", help="A file with a key on each line"
    )


def _add_remote(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="127.0.0.1:8000", help="The server's HTTP address. Default: %(default)s")
    _add_keys(parser, "The key to send. Of several, the first is sent")


def _add_options(parser: argparse.ArgumentParser, title: str, options: Sequence[Option]) -> None:
    group = parser.add_argument_group(title)
    for option in options:
        flag, text = f"--{option.name.replace('_', '-')}", option.help
        if option.default not in (None, ()):
            text += f". Default: {str(option.default).lower()}"
        if isinstance(option.kind, Flag):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            action = "append" if isinstance(option.kind, Several | NamedPaths | Names) else "store"
            group.add_argument(flag, action=action, metavar="VALUE", help=f"{text} ({option.kind})")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="headrace", description="Serves language models from Triton Inference Server.")
    parser.add_argument("--version", action="version", version=f"headrace {importlib.metadata.version('headrace')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Any, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        # An abbreviation that works today would break when a flag is added.
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        command.add_argument("--name", default=BACKEND, help="The Triton model's name. Default: %(default)s")
        command.set_defaults(run=run, parser=command)
        return command

    serving = add_command("serve", _serve, "Run Triton with a model", "Arguments after -- go to tritonserver.")
    serving.add_argument("model", metavar="MODEL", help="A Hugging Face name or folder, or a model repository")
    serving.add_argument("--host", default="127.0.0.1", help="The address to listen on. Default: %(default)s")
    for service, port in DEFAULT_PORTS.items():
        serving.add_argument(f"--{service}-port", type=_port, default=port, metavar="PORT", help="Default: %(default)s")
    serving.add_argument("--verbose", action="store_true", help="Show Triton's own log")
    serving.add_argument(
        "--allow-anonymous", action="store_true", help="Serve without API keys on an address other than loopback"
    )
    _add_keys(serving, "A key that inference requests must send. Repeat it for more; each key is a tenant")
    _add_deployment(serving)

    init = add_command("init", _init, "Write a model repository and a backend directory for your own Triton")
    init.add_argument("model", metavar="MODEL", help="A Hugging Face name or a folder")
    init.add_argument("directory", metavar="DIR", type=Path, help="Gets model_repository/ and backends/")
    init.add_argument("--force", action="store_true", help="Replace a model config that differs")
    init.add_argument(
        "--replace-backends", action="store_true", help="Install the backend under the names tensorrtllm and vllm too"
    )
    _add_deployment(init)

    generate = add_command("generate", _generate, "Stream an answer from a running server")
    generate.add_argument("text", metavar="TEXT", help="The prompt, or - to read it from standard input")
    _add_remote(generate)
    generate.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="Send the text as a user's message. Default: if the model has a chat template",
    )
    _add_options(generate, "request options", SamplingConfig.declared())

    summary = "Compare a model's answers with those of its own library"
    statuses = "The exit status is 0 if they agree, 1 if they differ, and 2 if they could not be compared."
    check = commands.add_parser("check", help=summary, description=summary, epilog=statuses, allow_abbrev=False)
    check.add_argument("model", metavar="MODEL", help="A Hugging Face name or a folder")
    check.add_argument(
        "--prompt-tokens", type=_length, metavar="N", help="The long prompt's length. Default: past the model's windows"
    )
    _add_options(check, "engine options", SERVED_OPTIONS)
    check.set_defaults(run=_check, parser=check)

    control = commands.add_parser("control", help="Operate a running server", epilog=f"The token is {TOKEN_VARIABLE}.")
    operations = control.add_subparsers(required=True, metavar="OP")
    for op, kind in OPERATIONS.items():
        command = operations.add_parser(
            op, aliases={op.replace("_", "-")} - {op}, help=kind.__doc__, allow_abbrev=False
        )
        _add_remote(command)
        command.add_argument("--model", default=f"{BACKEND}_control", help="The control model. Default: %(default)s")
        _add_options(command, "arguments", kind.declared())
        command.set_defaults(run=_control, parser=command, op=op)
    return parser


def _deployment(args: argparse.Namespace) -> Deployment:
    return Deployment.of({name: getattr(args, name) for name in DEPLOYMENT_NAMES}, Path.cwd())


def _key_to_send(args: argparse.Namespace) -> str | None:
    keys = read_keys(args.api_key, args.api_key_file)
    return keys[0] if keys else None


def _serve(args: argparse.Namespace) -> None:
    for flag in (KEY_FLAG, KEY_FILE_FLAG):
        if triton_option(args.triton_arguments, flag) is not None:
            raise StartupError(f"{flag} cannot follow `--`; put it before")
    keys = ApiKeys.of(read_keys(args.api_key, args.api_key_file))
    deployment, offer = _deployment(args), Offer(args.name, args.dialects, args.decoupled, replace_backends=True)
    is_written = is_repository(Path(deployment.model))
    if (launch := Launch.of_any_size() if is_written else Launch.of(deployment.config.parallel_config)).rank != 0:
        return keep_following(launch, deployment.config.drain_timeout)
    ports = {service: getattr(args, f"{service}_port") for service in DEFAULT_PORTS}
    endpoints = Endpoints.choose(args.host, ports, args.triton_arguments)
    if deployment.config.enable_control:
        check_exposure([endpoints.address])
    if not keys and not args.allow_anonymous:
        check_anonymous([endpoints.address, *addresses_of([*endpoints.arguments(), *args.triton_arguments])])
    launcher = Launcher(find_installation(), endpoints, args.triton_arguments, args.verbose, keys)
    endpoints.check_free()
    if not is_written:
        return launcher.serve_model(deployment, offer)
    for name in ("name", "dialects", "decoupled", *(option.name for option in SERVED_OPTIONS)):
        if getattr(args, name) != args.parser.get_default(name):
            raise StartupError(f"--{name.replace('_', '-')} does not apply to a model repository, whose configs decide")
    launcher.serve_repository(Path(deployment.model))


def _init(args: argparse.Namespace) -> None:
    deployment, layout = _deployment(args), Layout.under(args.directory.absolute())
    configs = Offer(args.name, args.dialects, args.decoupled, args.replace_backends).configs(deployment)
    find_supported_config(deployment.model, deployment.config.revision)
    write_models(layout.models, configs, args.force)
    write_backends(layout.backends, args.replace_backends)
    print(f"Wrote {layout.models} and {layout.backends}.")
    try:
        installation = find_installation()
    except StartupError:
        print(f"Install Headrace where Triton runs, and copy what is in {layout.backends} among its backends.")
        return
    installation.add_backends(layout)
    variables = [f"{name}={value}" for name, value in installation.environment().items()]
    local = Endpoints("127.0.0.1", DEFAULT_PORTS).arguments()
    print(
        f"To serve it on this machine:\n\n  {shlex.join(['env', *variables, *installation.command(layout), *local])}\n"
    )


def _generate(args: argparse.Namespace) -> None:
    text = sys.stdin.read() if args.text == "-" else args.text
    given = {option.name: getattr(args, option.name) for option in SamplingConfig.declared()}
    options = SamplingConfig.check_all(given)
    if options.get("embed"):
        raise RequestError("generate prints text; for an embedding, use curl")
    if max(options.get("n", 1), options.get("beam_width", 1)) > 1 or options.get("return_all_generated_tokens"):
        raise RequestError("generate prints one answer as it grows; for several, or for beams, use curl")
    for piece in stream_text(args.url, args.name, text, args.chat, options, _key_to_send(args)):
        print(piece, end="", flush=True)
    print()


def _check(args: argparse.Namespace) -> int:
    # These import torch, which no other command needs in this process.
    from headrace.checking.report import Verdict
    from headrace.checking.run import check

    try:
        deployment = _deployment(args)
        report = check(deployment.model, deployment.config, args.prompt_tokens)
    except (HeadraceError, OSError, UnicodeError) as error:
        logger.error("%s", error)
        return Verdict.INCONCLUSIVE.value
    print(report)
    return report.verdict.value


def _control(args: argparse.Namespace) -> None:
    given = {option.name: getattr(args, option.name) for option in OPERATIONS[args.op].declared()}
    tensors = Path(file).read_bytes() if (file := given.pop("tensors", None)) else None
    request = {name: value for name, value in given.items() if value is not None}
    request |= {"op": args.op, "token": os.environ.get(TOKEN_VARIABLE, "")}
    print(send_operation(args.url, args.model, request, tensors, _key_to_send(args)))


def _parse(arguments: list[str]) -> argparse.Namespace:
    cut = arguments.index("--") if arguments[:1] == ["serve"] and "--" in arguments else len(arguments)
    args, unknown = _build_parser().parse_known_args(arguments[:cut])
    if unknown:
        flags = [flag for action in args.parser._actions for flag in action.option_strings]
        first = next((argument for argument in unknown if argument.startswith("-")), unknown[0])
        if not first.startswith("--") and (getattr(args, "api_key", None) or getattr(args, "api_key_file", None)):
            # It may be a second key, so it is not quoted.
            args.parser.error(f"there is an argument too many; each key needs a {KEY_FLAG} of its own")
        args.parser.error(unknown_name("argument", first.partition("=")[0], flags))
    args.triton_arguments = arguments[cut + 1 :]
    return args


def main(arguments: Sequence[str] | None = None) -> int:
    log_to_stderr()
    try:
        if arguments is None:
            hide_keys()
        args = _parse(list(sys.argv[1:] if arguments is None else arguments))
        status = args.run(args)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (HeadraceError, OSError, UnicodeError) as error:
        logger.error("%s", error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return int(status or 0)
