"""Ranks videos with what export_kuairand.py wrote. It needs neither gatekern nor PyTorch."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

MODELS, TOLERANCE = ("ranker", "compact"), 1e-4


def serve(path: Path, requests: dict[str, Any]) -> None:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names, expected = [each.name for each in session.get_inputs()], requests[path.stem]
    answers, seconds = [], []
    for i in range(len(expected)):
        start = time.perf_counter()
        (logits,) = session.run(None, {name: requests[name][i] for name in names})
        seconds.append(time.perf_counter() - start)
        answers.append(logits)
    best = requests["video_id"][0][np.argsort(-answers[0])[:5]]
    error = np.abs(np.stack(answers) - expected).max()
    print(f"{path.name}: {len(answers)} requests of {len(logits)} videos")
    print(f"  median time per request        {1e3 * statistics.median(seconds):.1f} ms")
    print(f"  the first one's best videos    {best}")
    print(f"  largest difference to PyTorch  {error:.1e}")
    if not error <= TOLERANCE:
        raise SystemExit(f"error: {path} does not give the logits that PyTorch gave")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the --out of export_kuairand.py")
    folder = parser.parse_args().folder
    saved, *models = paths = [folder / "requests.npz", *(folder / f"{m}.onnx" for m in MODELS)]
    if missing := [path.name for path in paths if not path.is_file()]:
        parser.error(f"{folder} lacks {', '.join(missing)}: run export_kuairand.py first")
    for path in models:
        serve(path, dict(np.load(saved)))


if __name__ == "__main__":
    main()
