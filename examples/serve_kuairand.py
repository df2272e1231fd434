"""Ranks videos from raw values with what export_kuairand.py wrote, without gatekern or PyTorch."""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import raw_values

MODELS, TOLERANCE = ("ranker", "compact"), 1e-4


def serve(path: Path, rules: dict[str, Any], requests: list[dict[str, Any]]) -> None:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names, answers, seconds = [each.name for each in session.get_inputs()], [], []
    for request in requests:
        start = time.perf_counter()
        inputs = raw_values.encode(rules, request) | {"scenario": np.array(request["scenario"])}
        (logits,) = session.run(None, {name: inputs[name] for name in names})
        seconds.append(time.perf_counter() - start)
        answers.append(logits)
    best = np.array(requests[0]["video_id"])[np.argsort(-answers[0])[:5]]
    error = np.abs(np.stack(answers) - [request[path.stem] for request in requests]).max()
    print(f"{path.name}: {len(answers)} requests of {len(logits)} videos")
    print(f"  median time per request        {1e3 * statistics.median(seconds):.1f} ms")
    print(f"  the first one's best videos    {', '.join(best)}")
    print(f"  largest difference to PyTorch  {error:.1e}")
    if not error <= TOLERANCE:
        raise SystemExit(f"error: {path} does not give the logits that PyTorch gave")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the --out of export_kuairand.py")
    folder = parser.parse_args().folder
    names = "rules.json", "requests.json", *(f"{model}.onnx" for model in MODELS)
    rules, requests, *models = paths = [folder / name for name in names]
    if missing := [path.name for path in paths if not path.is_file()]:
        parser.error(f"{folder} lacks {', '.join(missing)}: run export_kuairand.py first")
    for path in models:
        serve(path, json.loads(rules.read_text()), json.loads(requests.read_text()))


if __name__ == "__main__":
    main()
