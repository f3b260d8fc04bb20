"""`headrace serve`: runs Triton in the foreground until it is told to stop."""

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
from headrace_triton.launch.scratch import Scratch
from headrace_triton.repository import Layout, Offer, write_backends, write_models

_AFTER_DRAINING_SECONDS = 5


@dataclass(frozen=True)
class _Plan:
    """What differs between serving a model and serving a repository."""

    message: str
    max_request_bytes: int
    drain_timeout: float
    control_models: Collection[str]
    textless_models: Collection[str] = ()
    traces: bool = False
    arguments: Sequence[str] = ()
    configs: dict[str, str] = field(default_factory=dict)
    repository: Path | None = None

    def layout(self, scratch: Path) -> Layout:
        layout = Layout.under(scratch)
        return Layout(self.repository or layout.models, layout.backends)


@dataclass(frozen=True)
class Launcher:
    installation: Installation
    endpoints: Endpoints
    triton_arguments: Sequence[str]
    verbose: bool
    keys: ApiKeys

    def serve_model(self, deployment: Deployment, offer: Offer) -> None:
        config = deployment.config
        # Here, where a download's progress can be seen.
        checkpoint = find_checkpoint(deployment.model, config.revision, config.trust_remote_code, config.allow_pickle)
        resolved = Deployment(str(checkpoint), dataclasses.replace(config, revision=None))
        configs = offer.configs(resolved)
        # All models wait for one engine, so all load at once.
        arguments = [f"--model-load-thread-count={len(configs)}"]
        if self._option("--model-repository") is None and self._option("--model-store") is None:
            arguments.append("--disable-auto-complete-config")  # it would start every model's process twice
            if not any("thread-pool-size" in argument for argument in self.triton_arguments):
                # Responses visit Triton's 32 threads in turn, each gone cold since. Our models send from two.
                arguments.append("--backend-config=python,thread-pool-size=2")
        if self._option("--model-control-mode") == "explicit" and self._option("--load-model") != "*":
            arguments += [f"--load-model={name}" for name in configs]
        sample = sample_request(resolved, offer)
        plan = _Plan(
            message=ready_message(deployment.model, configs, self.endpoints, sample, bool(self.keys)),
            max_request_bytes=config.max_request_bytes,
            drain_timeout=config.drain_timeout,
            control_models=[f"{offer.name}_control"] if config.enable_control else [],
            traces=traces_url(config.observability_config) is not None,
            arguments=arguments,
            configs=configs,
        )
        self._run(plan)

    def serve_repository(self, models: Path) -> None:
        texts = {path.parent.name: path.read_text(errors="replace") for path in models.glob("*/config.pbtxt")}
        plan = _Plan(
            message=ready_message(str(models), texts, self.endpoints, None, bool(self.keys)),
            max_request_bytes=int(_largest_setting(texts.values(), "max_request_bytes")),
            drain_timeout=_largest_setting(texts.values(), "drain_timeout"),
            control_models=[name for name, text in texts.items() if _parameter(text, "dialect") == "control"],
            textless_models=[name for name, text in texts.items() if _has_no_text(text)],
            repository=models,
        )
        self._run(plan)

    def _option(self, name: str) -> str | None:
        return triton_option(self.triton_arguments, name)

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
        # The option applies to the public port instead.
        command += [f"--reuse-{service}-port=false" for service in self.endpoints.shared if service in upstreams]
        for service in ("http", "grpc"):
            if service in self.endpoints.ports:
                command += forwarding_arguments(service, self.triton_arguments, bool(self.keys), plan.traces)
                if self.keys:
                    command += restricting_arguments(service, self.triton_arguments)
        return command

    def _run(self, plan: _Plan) -> None:
        with contextlib.ExitStack() as cleanup:
            scratch = Scratch(lambda folder: self._write(plan, folder))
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
                are_private_open = all(one.is_listening() for one in upstreams.values())
                return are_private_open and self.endpoints.is_direct_grpc_listening()

            if server.await_ready(is_listening):
                for service in upstreams:
                    proxy.open(service, self.endpoints.listen(service))
                print(plan.message, flush=True)
                if server.await_signal(lambda: links.has_lost_a_model, scratch.check):
                    proxy.drain()
                    server.stop(patience=float(triton_option(command, "--exit-timeout-secs") or 0))
        server.raise_if_failed()


def _parameter(config_text: str, name: str) -> str | None:
    pattern = rf"""key\s*:\s*["']{name}["'][\s,;]*value\s*:?\s*{{\s*string_value\s*:\s*["']([^"']*)"""
    match = re.search(pattern, config_text)
    return match[1] if match else None


def _has_no_text(config_text: str) -> bool:
    """A config that leaves its outputs out may get some of text when the model loads."""
    return bool(re.search(r"^\s*output\b", config_text, re.MULTILINE)) and "TYPE_STRING" not in config_text


def _largest_setting(config_texts: Collection[str], name: str) -> float:
    """Of an engine option among a repository's models. A model that leaves it out has the default."""
    default = getattr(ExecutorConfig(), name)
    values = []
    for text in config_texts:
        # The model reports a wrong value when it loads.
        with contextlib.suppress(HeadraceError):
            values.append(ExecutorConfig.check_all({name: _parameter(text, name)}).get(name, default))
    return float(max(values, default=default))
