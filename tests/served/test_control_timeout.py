"""A `TimeoutError` inside a control call is that call's own error, and no sign of a stalled engine."""

from support import faults, timing_out
from support.serving import Server


def test_a_control_call_that_raises_timeout_error_reports_it(tiny):
    with Server(tiny, "--enable-control", "--threads=1", *timing_out.FLAGS, environment=faults.ENVIRONMENT) as server:
        assert timing_out.MESSAGE in server.operate("flush_cache")["error"]
        assert "error" not in server.operate("health")
