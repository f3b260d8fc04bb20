"""`headrace serve`: runs Triton in the foreground until it is told to stop."""

import dataclasses
import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.models.files import find_checkpoint
from headrace.observing.endpoint import traces_url
from headrace_triton.configs.deployment import Deployment
from headrace_triton.control import check_exposure
from headrace_triton.launch.endpoints import Endpoints, triton_option
from headrace_triton.launch.installation import Installation
from headrace_triton.launch.process import ServerProcess
from headrace_triton.launch.ready import ready_message, sample_request
from headrace_triton.repository import Layout, Offer, write_backends, write_models

_AFTER_DRAINING_SECONDS = 5


@dataclass(frozen=True)
class Launcher:
    installation: Installation
    endpoints: Endpoints
    triton_arguments: Sequence[str]
    verbose: bool

    def serve_model(self, deployment: Deployment, offer: Offer) -> None:
        if deployment.config.enable_control:
            check_exposure([self.endpoints.address])
        # Here, where a download's progress can be seen.
        checkpoint = find_checkpoint(deployment.model, deployment.config.revision, deployment.config)
        resolved = Deployment(str(checkpoint), dataclasses.replace(deployment.config, revision=None))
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
        for service in ("http", "grpc") if traces_url(deployment.config) else ():
            if service in self.endpoints.ports and self._option(flag := f"--{service}-header-forward-pattern") is None:
                arguments.append(f"{flag}=(?i)^trace(parent|state)$")
        if self._option("--exit-timeout-secs") is None:
            arguments.append(
                f"--exit-timeout-secs={math.ceil(deployment.config.drain_timeout) + _AFTER_DRAINING_SECONDS}"
            )
        message = ready_message(deployment.model, configs, self.endpoints, sample_request(resolved, offer))
        with tempfile.TemporaryDirectory(prefix="headrace-serve-") as folder:
            layout = Layout.under(Path(folder))
            write_models(layout.models, configs)
            self._run(layout, arguments, message)

    def serve_repository(self, models: Path) -> None:
        names = [config.parent.name for config in models.glob("*/config.pbtxt")]
        with tempfile.TemporaryDirectory(prefix="headrace-serve-") as folder:
            self._run(Layout(models, Path(folder)), [], ready_message(str(models), names, self.endpoints, None))

    def _option(self, name: str) -> str | None:
        return triton_option(self.triton_arguments, name)

    def _run(self, layout: Layout, arguments: list[str], message: str) -> None:
        write_backends(layout.backends, replace=True)
        self.installation.add_backends(layout)
        command = [*self.installation.command(layout), *self.endpoints.arguments(), *arguments, *self.triton_arguments]
        server = ServerProcess(command, os.environ | self.installation.environment(), self.verbose)
        try:
            if server.await_ready(self.endpoints):
                print(message, flush=True)
                server.await_stop(patience=float(triton_option(command, "--exit-timeout-secs") or 30))
        finally:
            server.clean_up()
        server.raise_if_failed()
