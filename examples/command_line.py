"""What the KuaiRand scripts' command lines share."""

import argparse
from pathlib import Path

import kuairand


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument(
        "--data", type=Path, required=True, metavar="DIR", help="the folder of CSV files"
    )
    made.add_argument("--seed", type=int, default=0)
    return made


def output_file(text: str) -> Path:
    """Checked before the training, not after it."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must name a file in a folder that exists; got {text}")
    return path


def picture_file(text: str) -> Path:
    if Path(text).suffix not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"must end in .png, .svg or .pdf; got {text}")
    return output_file(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more; got {text}")
    return int(text)


def not_negative(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"must be 0 or more; got {text}")
    return float(text)


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be over 0 and at most 1; got {text}")
    return float(text)


def load(folder: Path) -> kuairand.Data:
    try:
        return kuairand.load(folder)
    except kuairand.DataError as error:
        raise SystemExit(f"error: {error}") from None
