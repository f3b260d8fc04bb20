"""Makes a flush of the cache raise `TimeoutError`. A served engine gets this by `FLAGS`."""

from headrace.scheduling.scheduler import Scheduler

FLAGS = ("--logits-processors=timing_out=support.timing_out:install",)
MESSAGE = "the store did not answer"


def _time_out(scheduler):
    raise TimeoutError(MESSAGE)


def __getattr__(name):
    if name != "install":
        raise AttributeError(name)
    Scheduler.flush = _time_out
    return print
