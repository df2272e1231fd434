"""One request and N items on one CPU thread, against ONNX Runtime and OpenVINO:

    ./run extras && ./run bench serving.py -k headline

Without `-k headline` it also times the other cases of serving_cases.py. Each call scores another
request. The rivals run our exported graph in float32, so they too do the request's share once.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import pytest
import serving_cases as cases
import torch
from serving_cases import Batch
from serving_tables import FROM_RAW, OURS, RIVALS

import gatekern
from gatekern.models import CompactMultiFS, export

ITEMS = 20, 100, 500
ROUNDS, CALLS = 20, 10  # in a round, each contestant makes these calls in its turn
WARM_UP = 2  # calls at the start of a turn, which bring its weights back into the cache


class Request(NamedTuple):
    """One request in each contestant's own form, so that none is timed converting it."""

    ids: Batch
    others: Batch  # MultiFS's scenario
    arrays: dict[str, Any]
    raw: dict[str, Any]


Contestant = Callable[[Request], Any]
Served = tuple[
    str, cases.Log, Any, dict[str, Contestant]
]  # a name, its log, the model, who runs it


def draw(log: cases.Log, model: Any, items: int, count: int) -> list[Request]:
    drawn = []
    for ids, scenario in cases.requests(log, items, count):
        others = {"scenario": scenario} if isinstance(model, CompactMultiFS) else {}
        arrays = {name: t.numpy() for name, t in (ids | others).items()}
        drawn.append(Request(ids, others, arrays, cases.spelled(log, ids)))
    return drawn


def onnx_runtime(path: Path) -> Contestant:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda r: session.run(None, r.arrays)[0]


def open_vino(path: Path) -> Contestant:
    import openvino  # `./run extras` installs it, and quick.py does without

    # OpenVINO's default precision is bfloat16, where the processor has it.
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    inference = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda r: inference.infer(r.arrays, share_inputs=True)[0]


ENGINES = dict(zip(RIVALS, (onnx_runtime, open_vino), strict=True))


def serve(name: str, case: str, steps: int, folder: Path, rivals: Iterable[str] = RIVALS) -> Served:
    """Trains a model for `steps`, and gives its ranker to us and its ONNX graph to the rivals."""
    log = cases.LOGS[case]()
    model = cases.trained(name, log, steps)
    ranker, path, (example,) = model.ranker(log.request), folder / "r.onnx", draw(log, model, 50, 1)
    program = export(ranker, example.ids, **example.others)
    torch.onnx.export(program, f=path, input_names=list(example.arrays), verbose=False)
    ours: dict[str, Contestant] = {
        OURS: lambda r: ranker(r.ids, **r.others),
        FROM_RAW: lambda r: ranker(ranker.encode(r.raw), **r.others),
    }
    return name, log, model, ours | {rival: ENGINES[rival](path) for rival in rivals}


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def turn(run: Contestant, requests: list[Request]) -> list[float]:
    seconds = []
    for request in requests:
        start = time.perf_counter()
        run(request)
        seconds.append(time.perf_counter() - start)
    return seconds[WARM_UP:]


@pytest.fixture(scope="module", params=cases.LOGS)
def case(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(scope="module", params=cases.MODELS)
def served(
    request: pytest.FixtureRequest, case: str, tmp_path_factory: pytest.TempPathFactory
) -> Served:
    folder = tmp_path_factory.mktemp("exported")
    return serve(request.param, case, request.config.option.trained, folder)


@pytest.mark.parametrize("items", ITEMS)
def bench_request(
    benchmark: Any, case: str, served: Served, items: int, pytestconfig: pytest.Config
) -> None:
    name, log, model, runs = served
    times: dict[str, list[list[float]]] = {who: [] for who in runs}

    def take_turns() -> None:
        requests = draw(log, model, items, WARM_UP + CALLS)
        for who, run in runs.items():
            times[who].append(turn(run, requests))

    (backend,) = pytestconfig.option.backend or ["cpu"]
    with one_thread(), gatekern.use_backend(backend), torch.inference_mode():
        (sample,) = draw(log, model, items, 1)
        expected = model(sample.ids, **sample.others)
        for run in runs.values():
            torch.testing.assert_close(torch.as_tensor(run(sample)), expected, rtol=1e-4, atol=1e-4)
        benchmark.pedantic(take_turns, rounds=pytestconfig.option.rounds or ROUNDS)
    benchmark.extra_info.update(
        ranker=name,
        case=case,
        items=items,
        data=f"{log.source}, requests on one thread",
        seconds={who: np.median(t) for who, t in times.items()},
        percentile_99={who: np.percentile(t, 99) for who, t in times.items()},
        rounds={who: np.median(t, 1).tolist() for who, t in times.items()},
    )
