"""Finishes the copies that peers wait for, when the step that would make them is not going to run."""

from headrace.engine.core import EngineCore
from headrace.scheduling.step import StepInput


def copy_out_blocks(engine: EngineCore) -> None:
    """Call it between steps, before a pause or before the blocks on the device are given up."""
    if engine.preparer.kv_connector is None or not engine.has_memory:
        return
    tiers = engine.scheduler.kv.tiers
    transfers = tiers.take_reads()
    if not transfers:
        return
    try:
        engine.runner.execute_model(StepInput(transfers=transfers))
        wait = engine.runner.sample_tokens()
        wait()
    except Exception:
        tiers.cancel_transfers(transfers)
        tiers.flush()  # The host tier may refer to host blocks that were not filled.
        raise
