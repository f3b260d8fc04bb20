"""Places on a Ray cluster: a placement group for each replica, with an actor for each rank that keeps its process."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from headrace.api.config import ExecutorConfig
from headrace.base.errors import StartupError, first_line
from headrace.ipc.auth import cluster_secret
from headrace.ipc.processes import STOPPING_SECONDS
from headrace.service.replicas.placement import Place, Placer

logger = logging.getLogger(__name__)

_QUIET_SECONDS, _PLACING_SECONDS = 10, 600  # an autoscaler may first have to start a machine
_CALL_SECONDS = 2 * STOPPING_SECONDS


class NodePlace(Place):
    def __init__(self) -> None:
        import ray

        super().__init__(ray.util.get_node_ip_address())


class _Remote:
    """Has the methods of a `Place`."""

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            try:
                return self._ray.get(getattr(self._actor, method).remote(*arguments), timeout=_CALL_SECONDS)
            except self._ray.exceptions.RayError as error:
                raise StartupError(f"Ray has lost a rank's machine or actor: {first_line(error)}") from None

        return call


class RayPlacer(Placer):
    def __init__(self, config: ExecutorConfig) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        try:
            import ray
        except ImportError:
            raise StartupError("workers is ray, which needs: pip install 'headrace[ray]'") from None
        try:
            ray.init(os.environ.get("RAY_ADDRESS", "auto"), include_dashboard=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError):
            raise StartupError("workers is ray, but no cluster answers; run `ray start`, or set RAY_ADDRESS") from None
        has_gpus = "GPU" in ray.cluster_resources() and config.kernels != "cpu"
        gpus = int(has_gpus if config.device == "auto" else config.device != "cpu")
        self._ray, self._num_ranks, self._cpus, self._gpus = ray, config.num_ranks, config.threads or 1, gpus

    def secret(self, address: str) -> str:
        """The processes have it from their own machines, since Ray's channels are not encrypted."""
        return cluster_secret(address)

    @contextlib.contextmanager
    def places(self, is_wanted: Callable[[], bool]) -> Iterator[Sequence[Place]]:
        ray, bundle = self._ray, {"CPU": float(self._cpus), "GPU": float(self._gpus)}
        group = ray.util.placement_group([bundle] * self._num_ranks, strategy="PACK")
        try:
            self._await(group, is_wanted)
            kind = ray.remote(num_cpus=self._cpus, num_gpus=self._gpus)(NodePlace)
            inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
            actors = [kind.options(scheduling_strategy=inside(group, rank)).remote() for rank in range(self._num_ranks)]
            places = [cast("Place", _Remote(ray, actor)) for actor in actors]
            # Neighbouring ranks split the same layers, and so should share a machine.
            yield sorted(places, key=lambda place: place.address())
        finally:
            ray.util.remove_placement_group(group)

    def _await(self, group: Any, is_wanted: Callable[[], bool]) -> None:
        began, needs = time.monotonic(), f"{self._num_ranks} times {self._cpus} CPUs and {self._gpus} GPUs"
        is_told = False
        while not group.wait(1):
            waited = time.monotonic() - began
            if waited > _PLACING_SECONDS or not is_wanted():
                raise StartupError(f"the Ray cluster has no room for a replica, which takes {needs}")
            if waited > _QUIET_SECONDS and not is_told:
                logger.warning("a replica waits until the Ray cluster has %s free", needs)
                is_told = True
