"""The threads that replay recorded calls.

Each thread owns a share of a call's tasks, so that it reads weights in one run, and then takes what the others have
left, nearest first. Threads report their tasks to a group of eight, and only a group that is done reports to the team,
so no counter has many writers.

A call ends when its tasks are done, not when all threads have arrived: a thread that the system gave to another process
holds up the rest only while it is inside a task. Between programs the threads sleep.
"""

import contextlib
import os
import threading
from collections.abc import Collection, Sequence

import numpy as np
import torch
from numba import types

from headrace_kernels.batch import StepShape
from headrace_kernels.cpu.allocation import lazy_zeros
from headrace_kernels.cpu.calls import Call
from headrace_kernels.cpu.jit import entry, helper
from headrace_kernels.cpu.pointers import Record, atomic_add, atomic_load, call, longs, record_reader
from headrace_kernels.interface import Program

# Every counter has a cache line to itself.
_LINE = 64
_SPINS_BEFORE_YIELD = 2000
_GROUP_THREADS = 8

_CALL = np.dtype([(name, "i8") for name in ("function", "arguments", "rows", "task_rows", "columns")])
_JOB = np.dtype(
    [(name, "i8") for name in ("calls", "num_calls", "counters", "scratch", "scratch_stride", "threads")]
    + [("shape", "i8", (len(StepShape._fields),))]
)
_CALL_BYTES = _CALL.itemsize
_call_at = record_reader(_CALL)
_job_at = record_reader(_JOB)

# Offsets in the memory that a team shares.
_OPEN, _INSIDE, _CLOSING, _SEMAPHORE, _CURRENT_JOB = range(0, 5 * _LINE, _LINE)

_sem_init = types.ExternalFunction("sem_init", types.int32(types.int64, types.int32, types.int32))
_sem_wait = types.ExternalFunction("sem_wait", types.int32(types.int64))
_sem_post = types.ExternalFunction("sem_post", types.int32(types.int64))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


@helper
def _await_value(address: int, value: int) -> None:
    spins = 0
    while atomic_load(address) != value:
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            _sched_yield()


@helper
def _row_blocks(request: Record, recorded: Record) -> int:
    return (request.shape[recorded.rows] + recorded.task_rows - 1) // recorded.task_rows


@helper
def _num_counters(threads: int) -> int:
    """A call has a counter for the team, one for each group, and one for each thread's claims."""
    return 1 + (threads + _GROUP_THREADS - 1) // _GROUP_THREADS + threads


@helper
def _take_tasks(request: Record, recorded: Record, claimed: int, first: int, end: int, scratch: int) -> int:
    """Does what is left of one thread's tasks, and returns how many that were."""
    rows = request.shape[recorded.rows]
    row_blocks = _row_blocks(request, recorded)
    done = 0
    while first + atomic_load(claimed) < end:
        task = first + atomic_add(claimed, 1)
        if task < end:
            block, column = divmod(task, recorded.columns)
            first_row = rows * block // row_blocks
            end_row = rows * (block + 1) // row_blocks
            call(recorded.function, (recorded.arguments, first_row, end_row, column, scratch))
            done += 1
    return done


@helper
def _replay(request: Record, thread: int) -> None:
    scratch = request.scratch + thread * request.scratch_stride
    threads = request.threads
    groups = (threads + _GROUP_THREADS - 1) // _GROUP_THREADS
    for index in range(request.num_calls):
        recorded = _call_at(request.calls + index * _CALL_BYTES)
        tasks = _row_blocks(request, recorded) * recorded.columns
        finished = request.counters + index * _num_counters(threads) * _LINE
        for group_turn in range(groups):
            group = (thread // _GROUP_THREADS + group_turn) % groups
            lowest = group * _GROUP_THREADS
            size = min(_GROUP_THREADS, threads - lowest)
            group_tasks = tasks * (lowest + size) // threads - tasks * lowest // threads
            group_finished = finished + (1 + group) * _LINE if groups > 1 else finished
            if group_turn and atomic_load(group_finished) == group_tasks:
                continue
            done = 0
            for turn in range(size):
                owner = lowest + (thread + turn) % size
                claimed = finished + (1 + groups + owner) * _LINE
                first = tasks * owner // threads
                done += _take_tasks(request, recorded, claimed, first, tasks * (owner + 1) // threads, scratch)
            if done and atomic_add(group_finished, done) + done == group_tasks and groups > 1:
                atomic_add(finished, group_tasks)
        _await_value(finished, tasks)


@entry
def _lead(shared: int, address: int, tokens: int, spans: int, outputs: int) -> None:
    longs(shared + _CURRENT_JOB)[0] = address
    request = _job_at(address)
    max_tasks = 0
    request.shape[0] = tokens
    request.shape[1] = spans
    request.shape[2] = outputs
    for counter in range(request.num_calls * _num_counters(request.threads)):
        longs(request.counters + counter * _LINE)[0] = 0
    for index in range(request.num_calls):
        recorded = _call_at(request.calls + index * _CALL_BYTES)
        max_tasks = max(max_tasks, _row_blocks(request, recorded) * recorded.columns)
    atomic_add(shared + _OPEN, 1)
    for _ in range(min(request.threads, max_tasks) - 1):
        _sem_post(shared + _SEMAPHORE)
    _replay(request, np.int64(0))
    atomic_add(shared + _OPEN, -1)
    _await_value(shared + _INSIDE, np.int64(0))


@entry
def _follow(shared: int, thread: int) -> None:
    while not atomic_load(shared + _CLOSING):
        _sem_wait(shared + _SEMAPHORE)
        # A thread that wakes late finds the job closed, or joins the next one.
        atomic_add(shared + _INSIDE, 1)
        if atomic_load(shared + _OPEN):
            _replay(_job_at(atomic_load(shared + _CURRENT_JOB)), thread)
        atomic_add(shared + _INSIDE, -1)


@entry
def _convene(shared: int) -> None:
    _sem_init(shared + _SEMAPHORE, 0, 0)


@entry
def _dismiss(shared: int, followers: int) -> None:
    atomic_add(shared + _CLOSING, 1)
    for _ in range(followers):
        _sem_post(shared + _SEMAPHORE)


class Team:
    """The calling thread and `threads - 1` more. Only one thread may call it at a time."""

    def __init__(self, threads: int, cores: Sequence[Collection[int]] = ()) -> None:
        """`cores` has the CPUs to which each thread is pinned. The calling thread stays free, so the first is spare."""
        self._cores = cores
        self.threads = threads
        self._shared = lazy_zeros([_CURRENT_JOB + _LINE], torch.uint8)
        self._address = self._shared.data_ptr()
        _convene(self._address)
        self._followers = [
            threading.Thread(target=self._serve, args=(thread,), name=f"headrace-kernels-{thread}", daemon=True)
            for thread in range(1, threads)
        ]
        for follower in self._followers:
            follower.start()

    def _serve(self, thread: int) -> None:
        if self._cores:
            # A sandbox may forbid this, and the thread then runs wherever the system puts it.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, self._cores[thread])
        # As a method, this keeps the shared memory alive for as long as the thread.
        _follow(self._address, thread)

    def run(self, request: int, shape: StepShape) -> None:
        _lead(self._address, request, *shape)

    def close(self) -> None:
        _dismiss(self._address, len(self._followers))
        for follower in self._followers:
            follower.join()


class TeamProgram(Program):
    def __init__(self, team: Team, calls: Sequence[Call], keep_alive: object) -> None:
        """The calls hold bare addresses; `keep_alive` owns the memory behind them."""
        self._team = team
        self._keep_alive = calls, keep_alive
        self._table = np.array(
            [
                (recorded.function, recorded.arguments.ctypes.data, recorded.rows, recorded.task_rows, recorded.columns)
                for recorded in calls
            ],
            _CALL,
        )
        self._counters = lazy_zeros([len(calls), _num_counters.py_func(team.threads), _LINE], torch.uint8)
        scratch_lines = max(recorded.scratch_bytes for recorded in calls) // _LINE + 1
        self._scratch = lazy_zeros([team.threads, scratch_lines * _LINE], torch.uint8)
        memory = self._counters.data_ptr(), self._scratch.data_ptr(), self._scratch.stride(0)
        self._job = np.array([(self._table.ctypes.data, len(calls), *memory, team.threads, (0, 0, 0))], _JOB)
        self._address = self._job.ctypes.data

    def run(self, shape: StepShape) -> None:
        self._team.run(self._address, shape)
