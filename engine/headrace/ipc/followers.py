"""What a process of torchrun or mpirun does that is not the first of its engine."""

import logging
import math
import signal
import time

from headrace.ipc.auth import cluster_secret
from headrace.ipc.launch import Launch
from headrace.ipc.processes import STOPPING_SECONDS, Backoff, ChildProcess

logger = logging.getLogger(__name__)

FOLLOWER = "headrace.startup.follower"
_POLL_SECONDS = 0.05


def keep_following(launch: Launch, drain_timeout: float) -> None:
    """Restarts its rank until rank 0 dismisses it. A launcher would end all ranks if one exited."""
    if launch.rank is None:
        return logger.info("this process is none of participant_ids, and so has nothing to do")
    cluster_secret(launch.address)
    deadlines, backoff = [math.inf], Backoff()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Rank 0 gets the same signal, and needs this rank until it has drained.
        signal.signal(number, lambda *_: deadlines.append(time.monotonic() + drain_timeout + STOPPING_SECONDS))
    logger.info("rank %d follows rank 0 at %s:%d", launch.rank, launch.address, launch.port)
    while len(deadlines) == 1:
        child = ChildProcess(FOLLOWER, [launch.spelled()])
        while child.status is None and time.monotonic() < min(deadlines):
            time.sleep(_POLL_SECONDS)
        child.dismiss(0)
        if child.status == 0 or len(deadlines) > 1:
            return
        logger.warning(
            "%s; restarting it in %.1f s", child.ending(f"rank {launch.rank}"), pause := backoff.next_pause()
        )
        time.sleep(pause)
