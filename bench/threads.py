"""A step's lead over eager by thread count:  ./run bench steps.py --threads 1,8,32

A thread count that the machine has cores for is timed by the clock. A larger one is simulated: the
threads take turns on the cores that there are, and the user time of the busiest thread stands for
the step's time. That leaves out memory bandwidth and the wait at barriers, and it adds the cache
misses of threads that share a core, for the rival as for us.

A waiting thread must sleep, or its waiting would count as work. libgomp sees to that once threads
outnumber cores: it then spins a hundred times at most. OMP_WAIT_POLICY=PASSIVE makes that none.
"""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from measuring import Step

from gatekern.ops.dense_layer import routes
from gatekern.runtime.backends import CpuBackend

ROUNDS = 3
REST = "PyTorch and Python"
Times = dict[int, float]  # seconds so far, by thread
Clock = Callable[[], Times]


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _by_thread(read: Callable[[int], float]) -> Times:
    """libgomp ends and starts threads whenever a library asks for another number of them."""
    times = {}
    for thread in map(int, os.listdir("/proc/self/task")):
        with suppress(OSError):
            times[thread] = read(thread)
    return times


def wall_clock() -> Times:
    return {0: time.perf_counter()}


def user_clock() -> Times:
    """Each thread's time outside the operating system, in ticks of about 10 ms."""

    def read(thread: int) -> float:
        fields = Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) / os.sysconf("SC_CLK_TCK")

    return _by_thread(read)


def cpu_clock() -> Times:
    """Each thread's time on a core. It is exact, but it includes waking the other threads."""
    return _by_thread(lambda thread: time.clock_gettime(~thread << 3 | 6))  # pthread_getcpuclockid


def _most_since(before: Times, now: Times) -> float:
    return max(seconds - before.get(thread, 0) for thread, seconds in now.items())


def busiest(step: Step, clock: Clock, seconds: float) -> float:
    """Repeats the step for so many seconds, and returns the busiest thread's time for one."""
    before, calls, deadline = clock(), 0, time.perf_counter() + seconds
    while not calls or time.perf_counter() < deadline:
        step()
        calls += 1
    return _most_since(before, clock()) / calls


def shares(step: Step, calls: int = 3) -> dict[str, float]:
    """Each kernel's share of the step, where a kernel takes as long as its busiest thread."""
    launch, last, spent = CpuBackend.launch, cpu_clock(), defaultdict[str, float](float)

    def charge(name: str) -> None:
        spent[name] += _most_since(last, cpu_clock())
        last.update(cpu_clock())

    def timed(backend: CpuBackend, record: Any) -> None:
        charge(REST)
        launch(backend, record)
        charge(" + ".join(routes.routines(record)) or type(record).__name__)

    with mock.patch.object(CpuBackend, "launch", timed):
        for _ in range(calls):
            step()
    charge(REST)
    return {
        name: spent[name] / sum(spent.values()) for name in sorted(spent, key=lambda n: -spent[n])
    }


def lead(ours: Step, spellings: Sequence[Step], threads: int, seconds: float) -> dict[str, Any]:
    """Our step against the rival's fastest spelling, in alternating rounds of so many seconds."""
    simulated, before = threads > cores(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        ours()  # starts the threads
        rival = min(spellings, key=lambda step: busiest(step, cpu_clock, seconds / 4))
        clock = user_clock if simulated else wall_clock
        rounds = [[busiest(step, clock, seconds) for step in (ours, rival)] for _ in range(ROUNDS)]
        times = dict(zip(("ours", "eager"), zip(*rounds, strict=True), strict=True))
        # A round has few ticks, so the mean says more than the median would.
        means = {who: statistics.fmean(samples) for who, samples in times.items()}
        return {
            "threads": threads,
            "simulated": simulated,
            "lead": means["eager"] / means["ours"],
            "seconds": means,
            "shares": shares(ours),
            "rounds": times,
        }
    finally:
        torch.set_num_threads(before)
