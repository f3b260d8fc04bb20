"""Reports through Triton's metrics API.

A `Family` declares a metric and where its values come from. `families` has Headrace's own, and `borrowed` has those
of NVIDIA's backends. Each model has a `MetricsReporter`, which collects events and passes them to Triton on a timer.
"""
