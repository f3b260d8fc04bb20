"""The `headrace` command. `commands.arguments` declares its flags."""

import argparse
import logging
import os
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from headrace.api.config import ExecutorConfig
from headrace.api.operations import OPERATIONS
from headrace.api.request import SamplingConfig
from headrace.base.errors import HeadraceError, RequestError, StartupError
from headrace.base.logs import FORMAT_VARIABLE, LEVEL_VARIABLE, log_for_command, log_to_stderr
from headrace.integration import Launch, find_supported_config, run_follower_rank
from headrace_triton.api_keys import ApiKeys
from headrace_triton.commands.arguments import GATEWAY_OPTIONS, flag_of, parse_arguments
from headrace_triton.commands.chat import run_chat
from headrace_triton.commands.client import HttpClient
from headrace_triton.commands.status import status_text
from headrace_triton.configs.deployment import DEPLOYMENT_NAMES, SERVED_OPTIONS, Deployment
from headrace_triton.control import TOKEN_VARIABLE, check_exposure, listening_addresses
from headrace_triton.gateway.settings import DEFAULT_PORT, GatewaySettings
from headrace_triton.launch.access import check_anonymous
from headrace_triton.launch.endpoints import DEFAULT_PORTS, Endpoints, triton_option
from headrace_triton.launch.gateway import GatewayOptions, run_gateway
from headrace_triton.launch.installation import find_installation
from headrace_triton.launch.keys import KEY_FILE_FLAG, KEY_FLAG, hide_keys, read_keys
from headrace_triton.launch.serve import Launcher
from headrace_triton.repository import Layout, ServedModels, is_repository, write_backends, write_models

logger = logging.getLogger(__name__)

_USER_ERRORS = (HeadraceError, OSError, UnicodeError)
"""These errors are reported in one line, without a traceback."""


def _serve(args: argparse.Namespace) -> None:
    for flag in (KEY_FLAG, KEY_FILE_FLAG):
        if triton_option(args.triton_arguments, flag) is not None:
            raise StartupError(f"{flag} cannot follow `--`; put it before")
    keys = ApiKeys.of(read_keys(args.api_key, args.api_key_file))
    deployment = _deployment(args)
    served_names = args.served_model_name or [args.model]
    models = ServedModels(args.name, args.dialects, args.decoupled, replace_backends=True, served_names=served_names)
    serves_repository = is_repository(Path(deployment.model))
    launch = Launch.of_any_size() if serves_repository else Launch.of(deployment.config.parallel_config)
    _log_as_server(args, None if serves_repository else deployment.model)
    # Under a launcher such as mpirun, only rank 0 runs Triton.
    if launch.rank != 0:
        run_follower_rank(launch, deployment.config.drain_timeout)
        return
    if args.openai is False and args.openai_port is not None:
        raise StartupError("--openai-port cannot be combined with --no-openai")
    endpoints = _choose_endpoints(args, deployment, keys)
    gateway = GatewayOptions(args.openai_port, args.openai_workers, args.openai)
    launcher = Launcher(find_installation(), endpoints, args.triton_arguments, args.verbose, keys, gateway)
    endpoints.check_free()
    if serves_repository:
        _refuse_model_flags(args)
        launcher.serve_repository(Path(deployment.model))
    else:
        launcher.serve_model(deployment, models)


def _openai(args: argparse.Namespace) -> None:
    keys = ApiKeys.of(read_keys(args.api_key, args.api_key_file))
    config = ExecutorConfig.from_mapping({name: getattr(args, name) for name in GATEWAY_OPTIONS})
    address = Endpoints.choose(args.host, {}, []).address
    if not keys and not args.allow_anonymous:
        check_anonymous([address])
    if args.triton.startswith(("https://", "grpcs://")):
        raise StartupError("--triton takes a gRPC address without TLS, such as 127.0.0.1:8001")
    target = args.triton.removeprefix("http://").removeprefix("grpc://").rstrip("/")
    settings = GatewaySettings(target, config.max_request_bytes, config.drain_timeout, config.log_requests, args.name)
    listener = GatewayOptions(args.openai_port or DEFAULT_PORT).listen(address)
    _log_as_server(args, None)
    run_gateway(listener, settings, args.openai_workers, keys)


def _log_as_server(args: argparse.Namespace, model: str | None) -> None:
    for variable, value in ((FORMAT_VARIABLE, args.log_format), (LEVEL_VARIABLE, args.log_level)):
        if value is not None:
            os.environ[variable] = value
    log_to_stderr(model)


def _choose_endpoints(args: argparse.Namespace, deployment: Deployment, keys: ApiKeys) -> Endpoints:
    """vLLM's users put the OpenAI API on port 8000. A service of Triton's with that default then takes 9000."""
    ports = {}
    for service, default in DEFAULT_PORTS.items():
        ports[service] = getattr(args, f"{service}_port") or (DEFAULT_PORT if default == args.openai_port else default)
    endpoints = Endpoints.choose(args.host, ports, args.triton_arguments)
    if deployment.config.enable_control:
        check_exposure([endpoints.address])
    if not keys and not args.allow_anonymous:
        check_anonymous([endpoints.address, *listening_addresses([*endpoints.arguments(), *args.triton_arguments])])
    return endpoints


def _refuse_model_flags(args: argparse.Namespace) -> None:
    for name in ("name", "dialects", "decoupled", "served_model_name", *(option.name for option in SERVED_OPTIONS)):
        if getattr(args, name) != args.parser.get_default(name):
            raise StartupError(f"{flag_of(name)} does not apply to a model repository, whose configs decide")


def _init(args: argparse.Namespace) -> None:
    deployment = _deployment(args)
    layout = Layout.under(Path(args.directory).absolute())
    wanted = ServedModels(args.name, args.dialects, args.decoupled, args.replace_backends, args.served_model_name)
    models = wanted.beside_others(layout.models, deployment, args.force)
    configs = models.configs(deployment)
    find_supported_config(deployment.model, deployment.config.revision)
    write_models(layout.models, configs, args.force)
    write_backends(layout.backends, args.replace_backends)
    print(f"Wrote {layout.models} and {layout.backends}.")
    if models != wanted:
        print(f"The repository has another checkpoint too, so the models of this one are {', '.join(sorted(configs))}.")
    try:
        installation = find_installation()
    except StartupError:
        print(f"Install Headrace where Triton runs, and copy what is in {layout.backends} among its backends.")
        return
    installation.add_backends(layout)
    variables = [f"{name}={value}" for name, value in installation.environment().items()]
    command = ["env", *variables, *installation.command(layout), *Endpoints("127.0.0.1", DEFAULT_PORTS).arguments()]
    print(f"To serve it on this machine:\n\n  {shlex.join(command)}\n")


def _generate(args: argparse.Namespace) -> None:
    prompt = sys.stdin.read() if args.text == "-" else args.text
    for text in _client(args).stream_text(args.name, prompt, args.chat, _request_options(args)):
        print(text, end="", flush=True)
    print()


def _chat(args: argparse.Namespace) -> None:
    run_chat(_client(args), args.name, args.system_prompt, _request_options(args))


def _request_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {option.name: getattr(args, option.name) for option in SamplingConfig.declared()}
    options = SamplingConfig.check_all(given)
    if options.get("embed"):
        raise RequestError(f"{args.command} prints text; for an embedding, use curl")
    if max(options.get("n", 1), options.get("beam_width", 1)) > 1 or options.get("return_all_generated_tokens"):
        raise RequestError(f"{args.command} prints one answer as it grows; for several, or for beams, use curl")
    return options


def _batch(args: argparse.Namespace) -> None:
    # Its libraries would slow the start of every other command.
    from headrace_triton.commands.batch import run_batch

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A run survives a kill, whereas an exit would wait for open requests.
    summary = run_batch(args.source, args.target, args.url, _key_to_send(args), args.concurrency)
    print(f"Wrote {summary.num_rows} rows to {args.target}, of which {summary.num_failed} have an error.")


def _status(args: argparse.Namespace) -> None:
    print(status_text(_client(args)))


def _check(args: argparse.Namespace) -> int:
    # These modules import torch, which no other command needs in this process.
    from headrace.checking.report import Verdict
    from headrace.checking.run import check

    try:
        deployment = _deployment(args)
        report = check(deployment.model, deployment.config, args.prompt_tokens)
    except _USER_ERRORS as error:
        logger.error("%s", error)
        return Verdict.INCONCLUSIVE.value
    print(report)
    return report.verdict.value


def _control(args: argparse.Namespace) -> None:
    given = {option.name: getattr(args, option.name) for option in OPERATIONS[args.op].declared()}
    tensors_path = given.pop("tensors", None)
    tensors = Path(tensors_path).read_bytes() if tensors_path else None
    request = {name: value for name, value in given.items() if value is not None}
    request |= {"op": args.op, "token": os.environ.get(TOKEN_VARIABLE, "")}
    print(_client(args).send_operation(args.model, request, tensors))


def _deployment(args: argparse.Namespace) -> Deployment:
    return Deployment.of({name: getattr(args, name) for name in DEPLOYMENT_NAMES}, Path.cwd())


def _client(args: argparse.Namespace) -> HttpClient:
    return HttpClient(args.url, _key_to_send(args))


def _key_to_send(args: argparse.Namespace) -> str | None:
    keys = read_keys(args.api_key, args.api_key_file)
    return keys[0] if keys else None


_COMMANDS: dict[str, Callable[[argparse.Namespace], int | None]] = {
    "serve": _serve,
    "init": _init,
    "openai": _openai,
    "generate": _generate,
    "chat": _chat,
    "batch": _batch,
    "status": _status,
    "check": _check,
    "control": _control,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. Without `arguments`, it takes the process's own."""
    log_for_command()
    try:
        if arguments is None:
            hide_keys()
            arguments = sys.argv[1:]
        args = parse_arguments(list(arguments))
        status = _COMMANDS[args.command](args)
    except BrokenPipeError:
        # The reader has left, as under `| head`. Python's last flush of stdout must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except _USER_ERRORS as error:
        logger.error("%s", error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status or 0
