"""The main loop of a process that torchrun or mpirun has started for a rank other than 0."""

import logging
import math
import signal
import time

from headrace.ipc.auth import cluster_secret
from headrace.ipc.launch import Launch
from headrace.ipc.processes import STOPPING_SECONDS, Backoff, ChildProcess

logger = logging.getLogger(__name__)

FOLLOWER_MODULE = "headrace.startup.follower"
"""The module that is run as the process of a rank other than 0."""
_POLL_SECONDS = 0.05


def run_follower_rank(launch: Launch, drain_timeout: float) -> None:
    """Runs the rank as a child process, and restarts it until rank 0 shuts it down.

    The rank cannot run in this process, because the launcher would end all ranks if one of them exited.
    """
    if launch.rank is None:
        logger.info("this process is none of participant_ids, and so has nothing to do")
        return
    cluster_secret(launch.address)  # A missing secret must fail here, and not in every restart.
    stop_deadlines: list[float] = []

    def stop_after_draining(signal_number: int, frame: object) -> None:
        # Rank 0 gets the same signal, and needs this rank until it has drained.
        stop_deadlines.append(time.monotonic() + drain_timeout + STOPPING_SECONDS)

    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, stop_after_draining)
    logger.info("rank %d follows rank 0 at %s:%d", launch.rank, launch.address, launch.port)
    backoff = Backoff()
    while not stop_deadlines:
        child = ChildProcess(FOLLOWER_MODULE, [launch.to_json()])
        while child.status is None and time.monotonic() < min(stop_deadlines, default=math.inf):
            time.sleep(_POLL_SECONDS)
        child.stop(0)
        if child.status == 0 or stop_deadlines:
            return
        pause = backoff.next_pause()
        logger.warning("%s; restarting it in %.1f s", child.exit_reason(f"rank {launch.rank}"), pause)
        time.sleep(pause)
