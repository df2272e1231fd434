"""Rounds that alternate between contestants, peak memory and the allocator.

pytest-benchmark times one function to the end before the next, and a machine's speed drifts.
"""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from gatekern.ops.blas import uses_onednn

Step = Callable[[], object]
SAMPLE_SECONDS = 0.02
MOST_ROUNDS = 25

_libc = ctypes.CDLL(None)


def keep_heap_warm() -> None:
    """Has glibc keep freed memory. Otherwise page faults outweigh the arithmetic, and most of all
    for the baselines, which allocate more."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    _libc.mallopt(mmap_max, 0)
    _libc.mallopt(trim_threshold, 2**31 - 1)


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def captured(step: Step) -> Step:
    """Runs the step three times, and captures it in a CUDA graph that the result replays.

    The caller keeps the step's inputs alive. Each replay returns the same tensors, overwritten.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # compiling, and whatever is set up once, cannot be captured
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        results = step()

    def replay() -> object:
        graph.replay()
        return results

    return replay


def takes_onednn(device: str) -> bool:
    """Whether our large float32 products do, on this machine."""
    return device == "cpu" and uses_onednn(torch.empty(0), 1024)


def without_onednn(step: Step) -> Step:
    """Our float32 products then go to MKL, as the rivals' do."""

    def run() -> object:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return step()

    return run


class Sampler:
    """Repeats a step for long enough that one sample outweighs the clock's noise."""

    def __init__(self, step: Step, device: str, graphed: bool = False) -> None:
        self.step, self.device, self.calls = step, device, 1
        self._timed = captured(step) if graphed else step
        self.run()
        self.estimate = self.seconds()
        self.calls = max(1, round(SAMPLE_SECONDS / self.estimate))

    def run(self) -> None:
        for _ in range(self.calls):
            self._timed()
        synchronize(self.device)

    def seconds(self) -> float:
        """One sample, per call."""
        synchronize(self.device)
        start = time.perf_counter()
        self.run()
        return (time.perf_counter() - start) / self.calls


def fastest(samplers: Sequence[Sampler]) -> Sampler:
    """By each one's best sample. After each round, those far behind drop out."""
    best, deadline = {sampler: sampler.estimate for sampler in samplers}, time.perf_counter() + 2
    for _ in range(5):
        if len(best) == 1 or time.perf_counter() > deadline:
            break
        best = {sampler: min(seconds, sampler.seconds()) for sampler, seconds in best.items()}
        best = {sampler: s for sampler, s in best.items() if s <= 1.3 * min(best.values())}
    return min(best, key=best.__getitem__)


def _resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def peak_bytes(step: Step, device: str) -> int:
    """The most memory that one step holds above the resting process, scratch space included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - resting
    _libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    resting = _resident("VmRSS")
    step()
    return _resident("VmHWM") - resting


def count_rounds(samplers: Sequence[Sampler], option: Any, most: int = MOST_ROUNDS) -> int:
    """As many as --rounds says, or else as fit in --benchmark-max-time."""
    if option.rounds:
        return option.rounds
    one = sum(sampler.calls * sampler.estimate for sampler in samplers)
    fitting = min(most, int(float(option.benchmark_max_time) / one))
    return max(option.benchmark_min_rounds, fitting)


def alternate(
    benchmark: Any, ours: Sampler, rivals: dict[str, Sampler], rounds: int
) -> dict[str, Any]:
    """Times ours as the benchmark's target, and the rivals between its rounds."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    order = list(rivals)

    def time_rivals() -> None:
        for name in order:
            times[name].append(rivals[name].seconds())
        order.reverse()

    benchmark.pedantic(ours.run, setup=time_rivals, rounds=rounds)
    times["ours"] = [seconds / ours.calls for seconds in benchmark.stats.stats.data]
    return {
        "calls_per_round": ours.calls,
        "seconds": {name: statistics.median(samples) for name, samples in times.items()},
        "speed_up": {
            name: statistics.median(a / b for a, b in zip(samples, times["ours"], strict=True))
            for name, samples in times.items()
        },
        "rounds": times,
    }


def peaks(ours: Sampler, rivals: dict[str, Sampler]) -> dict[str, int]:
    return {name: peak_bytes(s.step, s.device) for name, s in (rivals | {"ours": ours}).items()}


def race(
    benchmark: Any,
    name: str,
    steps: dict[str, Step | list[Step]],
    config: Any,
    most_rounds: int = MOST_ROUNDS,
    **about: str,
) -> None:
    """Times whole steps against the one named "gatekern". A list holds a contestant's spellings,
    of which the fastest runs."""
    if benchmark.disabled:
        benchmark(steps["gatekern"])
        return
    device, graphed = config.option.device, config.option.cuda_graphs
    rivals = {
        label: fastest([Sampler(s, device, graphed) for s in ([ways] if callable(ways) else ways)])
        for label, ways in steps.items()
    }
    rounds = count_rounds(list(rivals.values()), config.option, most_rounds)
    ours = rivals.pop("gatekern")
    figures = alternate(benchmark, ours, rivals, rounds)
    benchmark.extra_info.update(model=name, **about, **figures, peak_bytes=peaks(ours, rivals))
