"""Runs a rank of a sharded engine on a simulated GPU. A fault there ends the rank, and so fails its engine."""

import runpy

import simulated_gpu
from headrace.ipc.followers import FOLLOWER_MODULE
from headrace.ipc.processes import die
from simulated_gpu.shortcuts import skip_kernel_checks, skip_tuning

if __name__ == "__main__":
    simulated_gpu.install()
    simulated_gpu.monitor.on_fault = die
    with skip_kernel_checks(), skip_tuning():
        runpy.run_module(FOLLOWER_MODULE, run_name="__main__")
