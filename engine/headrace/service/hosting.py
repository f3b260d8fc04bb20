"""An engine as the service of a process."""

import gc
from collections.abc import Sequence

from headrace.cluster.child import die
from headrace.cluster.launch import Launch
from headrace.config import ExecutorConfig
from headrace.control.methods import Report
from headrace.control.operations import Operation
from headrace.core.load import Load
from headrace.core.loop import EngineLoop
from headrace.core.protocol import Job
from headrace.errors import UnavailableError
from headrace.host import release_freed_memory
from headrace.observing.endpoint import traces_url
from headrace.service.switchboard import Deliver


class Host:
    def __init__(self, checkpoint: str, config: ExecutorConfig, launch: Launch, deliver: Deliver) -> None:
        gc.disable()  # importing torch makes many objects and no garbage
        from headrace.control.controller import Controller
        from headrace.core.startup import start_engine
        from headrace.models.loading import open_model

        gc.enable()
        engine = start_engine(open_model(checkpoint, config), config, launch, die)
        self.model, self._recorder, self._loop = engine.model, engine.recorder, EngineLoop(engine, config, deliver)
        self._controller = Controller(self._loop, config.control_folders)
        self._has_errands = config.storage or traces_url(config) or config.enable_control or config.num_ranks > 1
        release_freed_memory()
        gc.freeze()  # a full collection would otherwise walk all of torch between two steps
        gc.collect()  # or the next would wait until the garbage is a quarter of all that

    @property
    def working_since(self) -> float | None:
        return self._loop.working_since

    def submit(self, jobs: Sequence[Job]) -> dict[int, UnavailableError]:
        return self._loop.submit(jobs)

    def cancel(self, job_id: int) -> None:
        self._loop.cancel(job_id)

    def load(self) -> Load:
        return self._recorder.load()

    def perform(self, operation: Operation) -> Report:
        return self._controller.perform(operation)

    def run(self) -> None:
        if not self._loop.run():
            die(str(self._loop.closed_because))

    def close(self) -> None:
        if not self._has_errands:
            die("the engine was dismissed")
        self._loop.close()
