"""Runs Triton in the foreground for `headrace serve`, until it is told to stop."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from headrace.api.config import ExecutorConfig
from headrace.base.errors import HeadraceError
from headrace.integration import find_checkpoint, traces_url
from headrace_triton.api_keys import ApiKeys
from headrace_triton.configs.deployment import Deployment
from headrace_triton.control import PUBLIC_ADDRESS_VARIABLE
from headrace_triton.launch.access import forwarding_arguments, restricting_arguments
from headrace_triton.launch.endpoints import Endpoints, triton_option
from headrace_triton.launch.installation import Installation
from headrace_triton.launch.links import ModelLinks
from headrace_triton.launch.process import ServerProcess
from headrace_triton.launch.proxy.policy import Policy
from headrace_triton.launch.proxy.server import Proxy
from headrace_triton.launch.proxy.upstream import Upstream
from headrace_triton.launch.ready import ready_message, sample_request
from headrace_triton.launch.scratch import ScratchFolder
from headrace_triton.repository import Layout, ServedModels, write_backends, write_models
from headrace_triton.text_files import read_text_file

_AFTER_DRAINING_SECONDS = 5


@dataclass(frozen=True)
class _Plan:
    """What differs between serving a model and serving a repository."""

    message: str
    max_request_bytes: int
    drain_timeout: float
    control_models: Collection[str]
    textless_models: Collection[str] = ()
    """The models that are known to have no output of text."""
    traces: bool = False
    arguments: Sequence[str] = ()
    configs: dict[str, str] = field(default_factory=dict)
    """The configs to write into a temporary repository, by model name."""
    repository: Path | None = None
    """The operator's own repository, which takes the place of the temporary one."""

    def layout(self, scratch: Path) -> Layout:
        layout = Layout.under(scratch)
        return Layout(self.repository or layout.models, layout.backends)


@dataclass(frozen=True)
class Launcher:
    """Its two `serve_` methods return once Triton has stopped."""

    installation: Installation
    endpoints: Endpoints
    triton_arguments: Sequence[str]
    verbose: bool
    keys: ApiKeys

    def serve_model(self, deployment: Deployment, models: ServedModels) -> None:
        config = deployment.config
        # The checkpoint is downloaded in this process, where the user can see the progress.
        checkpoint = find_checkpoint(deployment.model, config.revision, config.trust_remote_code, config.allow_pickle)
        resolved = Deployment(str(checkpoint), dataclasses.replace(config, revision=None))
        configs = models.configs(resolved)
        sample = sample_request(resolved, models)
        plan = _Plan(
            message=ready_message(deployment.model, configs, self.endpoints, sample, bool(self.keys)),
            max_request_bytes=config.max_request_bytes,
            drain_timeout=config.drain_timeout,
            control_models=[f"{models.name}_control"] if config.enable_control else [],
            traces=traces_url(config.observability_config) is not None,
            arguments=self._loading_arguments(configs),
            configs=configs,
        )
        self._run(plan)

    def serve_repository(self, repository: Path) -> None:
        # Triton parses the configs itself, and takes comments in any encoding.
        texts = {
            path.parent.name: read_text_file(path, replace_errors=True) for path in repository.glob("*/config.pbtxt")
        }
        plan = _Plan(
            message=ready_message(str(repository), texts, self.endpoints, None, bool(self.keys)),
            max_request_bytes=int(_largest_setting(texts.values(), "max_request_bytes")),
            drain_timeout=_largest_setting(texts.values(), "drain_timeout"),
            control_models=[name for name, text in texts.items() if _parameter(text, "dialect") == "control"],
            textless_models=[name for name, text in texts.items() if _has_no_text(text)],
            repository=repository,
        )
        self._run(plan)

    def _option(self, name: str) -> str | None:
        return triton_option(self.triton_arguments, name)

    def _loading_arguments(self, model_names: Collection[str]) -> list[str]:
        # All models wait for one engine, so all load at once.
        arguments = [f"--model-load-thread-count={len(model_names)}"]
        has_other_models = self._option("--model-repository") is not None or self._option("--model-store") is not None
        if not has_other_models:
            arguments.append("--disable-auto-complete-config")  # Completion would start every model's process twice.
            if not any("thread-pool-size" in argument for argument in self.triton_arguments):
                # Responses would visit Triton's 32 threads in turn, each with cold caches. The models send from two.
                arguments.append("--backend-config=python,thread-pool-size=2")
        if self._option("--model-control-mode") == "explicit" and self._option("--load-model") != "*":
            arguments += [f"--load-model={name}" for name in model_names]
        return arguments

    def _write(self, plan: _Plan, folder: Path) -> None:
        layout = plan.layout(folder)
        write_models(layout.models, plan.configs, overwrite=True)
        write_backends(layout.backends, replace=True)
        self.installation.add_backends(layout)

    def _command(self, plan: _Plan, folder: Path, upstreams: Mapping[str, Upstream]) -> list[str]:
        command = [
            *self.installation.command(plan.layout(folder)),
            *self.endpoints.arguments({service: upstream.address for service, upstream in upstreams.items()}),
            *plan.arguments,
            f"--exit-timeout-secs={math.ceil(plan.drain_timeout) + _AFTER_DRAINING_SECONDS}",
            *self.triton_arguments,
        ]
        # Port reuse applies to the public port, and not to Triton's private socket.
        command += [f"--reuse-{service}-port=false" for service in self.endpoints.shared if service in upstreams]
        for service in ("http", "grpc"):
            if service in self.endpoints.ports:
                command += forwarding_arguments(service, self.triton_arguments, bool(self.keys), plan.traces)
                if self.keys:
                    command += restricting_arguments(service, self.triton_arguments)
        return command

    def _run(self, plan: _Plan) -> None:
        with contextlib.ExitStack() as cleanup:
            scratch = ScratchFolder(lambda folder: self._write(plan, folder))
            cleanup.callback(scratch.close)
            scratch.fill()
            upstreams = {
                service: Upstream(scratch.descriptor, service, port) for service, port in self.endpoints.proxied.items()
            }
            links = ModelLinks()
            policy = Policy(
                self.keys, plan.max_request_bytes, plan.control_models, plan.textless_models, scratch.repair
            )
            proxy = Proxy(upstreams, policy, links)
            command = self._command(plan, scratch.path, upstreams)
            environment = os.environ | self.installation.environment() | self.keys.environment() | links.environment
            environment[PUBLIC_ADDRESS_VARIABLE] = self.endpoints.address
            server = ServerProcess(command, environment, self.verbose, inherited=[scratch.descriptor])
            # Callbacks run in reverse: Triton goes first, and the proxy then tells the clients that still wait.
            proxy.start()
            cleanup.callback(proxy.close)
            cleanup.callback(server.clean_up)

            def is_listening() -> bool:
                are_private_open = all(upstream.is_listening() for upstream in upstreams.values())
                return are_private_open and self.endpoints.is_direct_grpc_listening()

            if server.await_ready(is_listening):
                for service in upstreams:
                    proxy.open(service, self.endpoints.listen(service))
                print(plan.message, flush=True)
                if server.await_signal(lambda: links.has_lost_a_model, scratch.check):
                    proxy.drain()
                    server.stop(timeout=float(triton_option(command, "--exit-timeout-secs") or 0))
        server.raise_if_failed()


def _parameter(config_text: str, name: str) -> str | None:
    """Returns the value of a parameter in the text of a `config.pbtxt`."""
    pattern = rf"""key\s*:\s*["']{name}["'][\s,;]*value\s*:?\s*{{\s*string_value\s*:\s*["']([^"']*)"""
    match = re.search(pattern, config_text)
    return match[1] if match else None


def _has_no_text(config_text: str) -> bool:
    """A config that leaves its outputs out may get some of text when the model loads."""
    return bool(re.search(r"^\s*output\b", config_text, re.MULTILINE)) and "TYPE_STRING" not in config_text


def _largest_setting(config_texts: Collection[str], name: str) -> float:
    """Returns the largest value of an engine option among the configs. One that leaves it out has the default."""
    default = getattr(ExecutorConfig(), name)
    values = []
    for text in config_texts:
        # The model reports a wrong value when it loads.
        with contextlib.suppress(HeadraceError):
            values.append(ExecutorConfig.check_all({name: _parameter(text, name)}).get(name, default))
    return float(max(values, default=default))
