"""Runs Triton in the foreground for `headrace serve`, until it is told to stop."""

import contextlib
import dataclasses
import logging
import math
import os
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from headrace.api.config import ExecutorConfig
from headrace.base.errors import HeadraceError, StartupError
from headrace.integration import find_checkpoint, traces_url
from headrace_triton.api_keys import ApiKeys
from headrace_triton.configs.deployment import Deployment
from headrace_triton.control import PUBLIC_ADDRESS_VARIABLE
from headrace_triton.gateway.settings import GatewaySettings
from headrace_triton.gateway.supervisor import Gateway
from headrace_triton.launch.access import forwarding_arguments, restricting_arguments
from headrace_triton.launch.endpoints import Endpoints, triton_option
from headrace_triton.launch.gateway import GatewayOptions
from headrace_triton.launch.installation import Installation
from headrace_triton.launch.links import ModelLinks
from headrace_triton.launch.process import ServerProcess
from headrace_triton.launch.proxy.policy import Policy
from headrace_triton.launch.proxy.server import Proxy
from headrace_triton.launch.proxy.upstream import Upstream
from headrace_triton.launch.ready import Samples, announce, ready_message, sample_requests
from headrace_triton.launch.scratch import ScratchFolder
from headrace_triton.repository import BACKEND, Layout, ServedModels, write_backends, write_models
from headrace_triton.text_files import read_text_file

logger = logging.getLogger(__name__)

_AFTER_DRAINING_SECONDS = 5
_GATEWAY_FLUSH_SECONDS = 2


@dataclass(frozen=True)
class _Plan:
    """What differs between serving a model and serving a repository."""

    subject: str
    models: Collection[str]
    has_native_model: bool
    log_requests: bool
    max_request_bytes: int
    drain_timeout: float
    control_models: Collection[str]
    textless_models: Collection[str] = ()
    """The models that are known to have no output of text."""
    samples: Samples = field(default_factory=Samples)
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
    gateway: GatewayOptions

    def serve_model(self, deployment: Deployment, models: ServedModels) -> None:
        config = deployment.config
        self._check_gateway("native" in models.dialect_groups)
        # The checkpoint is downloaded in this process, where the user can see the progress.
        checkpoint = find_checkpoint(deployment.model, config.revision, config.trust_remote_code, config.allow_pickle)
        resolved = Deployment(str(checkpoint), dataclasses.replace(config, revision=None))
        configs = models.configs(resolved)
        plan = _Plan(
            subject=models.served_names[0],
            models=list(configs),
            has_native_model="native" in models.dialect_groups,
            log_requests=config.log_requests,
            samples=sample_requests(resolved, models),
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
            subject=str(repository),
            models=list(texts),
            has_native_model=any(map(_may_be_native, texts.values())),
            log_requests=bool(_largest_setting(texts.values(), "log_requests")),
            max_request_bytes=int(_largest_setting(texts.values(), "max_request_bytes")),
            drain_timeout=_largest_setting(texts.values(), "drain_timeout"),
            control_models=[name for name, text in texts.items() if _parameter(text, "dialect") == "control"],
            textless_models=[name for name, text in texts.items() if _has_no_text(text)],
            repository=repository,
        )
        self._check_gateway(plan.has_native_model)
        self._run(plan)

    def _gateway_obstacle(self, has_native_model: bool) -> str | None:
        if not has_native_model:
            return "it needs a model of the native dialect"
        if "grpc" not in self.endpoints.proxied:
            return "it needs Triton's gRPC port, without TLS"
        return None

    def _check_gateway(self, has_native_model: bool) -> None:
        obstacle = self._gateway_obstacle(has_native_model)
        if obstacle is None or self.gateway.is_enabled is False:
            return
        if self.gateway.is_demanded:
            raise StartupError(f"the OpenAI API cannot be served, since {obstacle}")
        logger.info("the OpenAI API is off, since %s", obstacle)

    def _open_gateway(self, plan: _Plan, guard: str) -> tuple[Gateway, int] | tuple[None, None]:
        """Returns the gateway and its port, if there is to be one. `guard` names the abstract socket that it uses."""
        if self.gateway.is_enabled is False or self._gateway_obstacle(plan.has_native_model):
            return None, None
        listener = self.gateway.listen(self.endpoints.address, self.endpoints.ports.values())
        settings = GatewaySettings(
            f"unix-abstract:{guard}", plan.max_request_bytes, plan.drain_timeout, plan.log_requests
        )
        return Gateway(listener, settings, self.gateway.num_workers, self.keys.environment()), listener.getsockname()[1]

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
            guard = f"headrace-{secrets.token_hex(16)}"
            gateway, openai_port = self._open_gateway(plan, guard)
            if gateway is not None:
                cleanup.callback(gateway.close, _GATEWAY_FLUSH_SECONDS)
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
            if gateway is not None:
                gateway.start()

            def is_listening() -> bool:
                are_private_open = all(upstream.is_listening() for upstream in upstreams.values())
                is_gateway_ready = gateway is None or gateway.is_ready()
                return are_private_open and is_gateway_ready and self.endpoints.is_direct_grpc_listening()

            if server.await_ready(is_listening, plan.models):
                for service in upstreams:
                    proxy.open(service, self.endpoints.listen(service))
                if gateway is not None:
                    proxy.open_for_gateway(guard)
                announce(
                    ready_message(plan.subject, plan.models, self.endpoints, plan.samples, openai_port, bool(self.keys))
                )
                if server.await_signal(lambda: links.has_lost_a_model, scratch.check):
                    if gateway is not None:
                        gateway.drain()
                    proxy.drain()
                    server.stop(timeout=float(triton_option(command, "--exit-timeout-secs") or 0))
        server.raise_if_failed()


def _parameter(config_text: str, name: str) -> str | None:
    """Returns the value of a parameter in the text of a `config.pbtxt`."""
    pattern = rf"""key\s*:\s*["']{name}["'][\s,;]*value\s*:?\s*{{\s*string_value\s*:\s*["']([^"']*)"""
    match = re.search(pattern, config_text)
    return match[1] if match else None


def _may_be_native(config_text: str) -> bool:
    """A config of this backend that names no dialect is native, unless its inputs or files show another."""
    dialect = _parameter(config_text, "dialect")
    return dialect == "native" or (not dialect and bool(re.search(rf"backend\s*:\s*.{BACKEND}", config_text)))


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
