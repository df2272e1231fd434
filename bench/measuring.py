"""Clocks, peak memory and the allocator."""

import ctypes
import re
import statistics
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

Step = Callable[[], object]
SAMPLE_SECONDS = 0.02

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


class Sampler:
    """Repeats a step for long enough that one sample outweighs the clock's noise."""

    def __init__(self, step: Step, device: str, graphed: bool = False) -> None:
        self.step, self.device, self.calls = step, device, 1
        self._timed = captured(step) if graphed else step
        self.run()
        self.calls = max(1, round(SAMPLE_SECONDS / self.seconds()))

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


class PlainBenchmark:
    """As much of pytest-benchmark's fixture as the suite uses."""

    def __init__(self) -> None:
        self.extra_info: dict[str, object] = {}
        self.stats = SimpleNamespace(stats=SimpleNamespace(data=[]))

    def pedantic(self, target: Step, setup: Step, rounds: int) -> None:
        for _ in range(rounds):
            setup()
            self.stats.stats.data.append(timeit.timeit(target, number=1))


def fastest(samplers: list[Sampler]) -> Sampler:
    if len(samplers) == 1:
        return samplers[0]
    rounds = [[sampler.seconds() for sampler in samplers] for _ in range(5)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return samplers[medians.index(min(medians))]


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
        "peak_bytes": {
            name: peak_bytes(s.step, s.device) for name, s in (rivals | {"ours": ours}).items()
        },
    }


def race(benchmark: Any, name: str, steps: dict[str, Step], config: Any, most_rounds: int) -> None:
    """Times whole steps against the one named "gatekern"."""
    device, graphed = config.option.device, config.option.cuda_graphs
    rivals = {label: Sampler(step, device, graphed) for label, step in steps.items()}
    rounds = min(most_rounds, config.option.rounds)
    figures = alternate(benchmark, rivals.pop("gatekern"), rivals, rounds)
    benchmark.extra_info.update(model=name, **figures)
