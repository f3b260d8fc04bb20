"""Runs replicas on a Ray cluster. Each has a placement group, with an actor for each rank that runs its process."""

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
from headrace.service.replicas.placement import Placement, RankHost

logger = logging.getLogger(__name__)

_WARN_AFTER_SECONDS = 10
_PLACING_SECONDS = 600  # An autoscaler may first have to start a machine.
_CALL_SECONDS = 2 * STOPPING_SECONDS


class RankHostActor(RankHost):
    """The class of the Ray actors."""

    def __init__(self) -> None:
        import ray

        super().__init__(ray.util.get_node_ip_address())


class _RemoteHost:
    """A proxy with the methods of a `RankHost`, which it calls on an actor."""

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray = ray
        self._actor = actor

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            try:
                return self._ray.get(getattr(self._actor, method).remote(*arguments), timeout=_CALL_SECONDS)
            except self._ray.exceptions.RayError as error:
                raise StartupError(f"Ray has lost a rank's machine or actor: {first_line(error)}") from None

        return call


class RayPlacement(Placement):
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
        uses_gpus = has_gpus if config.device == "auto" else config.device != "cpu"
        self._ray = ray
        self._num_ranks = config.num_ranks
        self._cpus_per_rank = config.threads or 1
        self._gpus_per_rank = 1 if uses_gpus else 0

    def secret(self, address: str) -> str:
        """Each process reads the secret from its own machine's environment, since Ray's channels are not encrypted."""
        return cluster_secret(address)

    @contextlib.contextmanager
    def reserve_hosts(self, is_wanted: Callable[[], bool]) -> Iterator[Sequence[RankHost]]:
        ray = self._ray
        bundle = {"CPU": float(self._cpus_per_rank), "GPU": float(self._gpus_per_rank)}
        group = ray.util.placement_group([bundle] * self._num_ranks, strategy="PACK")
        try:
            self._wait_until_placed(group, is_wanted)
            actor_class = ray.remote(num_cpus=self._cpus_per_rank, num_gpus=self._gpus_per_rank)(RankHostActor)
            strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
            actors = [
                actor_class.options(scheduling_strategy=strategy(group, rank)).remote()
                for rank in range(self._num_ranks)
            ]
            hosts = [cast("RankHost", _RemoteHost(ray, actor)) for actor in actors]
            # Neighboring ranks split the same layers, and so should share a machine.
            yield sorted(hosts, key=lambda host: host.address())
        finally:
            ray.util.remove_placement_group(group)

    def _wait_until_placed(self, group: Any, is_wanted: Callable[[], bool]) -> None:
        began = time.monotonic()
        needs = f"{self._num_ranks} times {self._cpus_per_rank} CPUs and {self._gpus_per_rank} GPUs"
        has_warned = False
        while not group.wait(1):
            waited = time.monotonic() - began
            if waited > _PLACING_SECONDS or not is_wanted():
                raise StartupError(f"the Ray cluster has no room for a replica, which takes {needs}")
            if waited > _WARN_AFTER_SECONDS and not has_warned:
                logger.warning("a replica waits until the Ray cluster has %s free", needs)
                has_warned = True
