"""Reads KuaiRand-Pure (https://kuairand.com) into fields and their tensors."""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from gzip import BadGzipFile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gatekern.models import Categorical, FieldEmbedding, infer_fields

TABS = (0, 1, 2, 4, 6)  # the scenarios that hold 98.5% of the rows
VALIDATION_FROM, TEST_FROM = 20220503, 20220505
COLD_USER_ROWS = 2  # a cold user has at most this many training rows
VIEW_BUCKETS = 8
HISTORY = 20

# The other feedback columns of the log would leak the labels.
LABELS = ["is_click", "long_view", "is_like"]
LOG_COLUMNS = ["user_id", "video_id", "date", "hourmin", "time_ms", "duration_ms", "tab", *LABELS]
USER_FIELDS = [
    "user_active_degree",
    "is_live_streamer",
    "is_video_author",
    *(
        f"{name}_range"
        for name in ("follow_user_num", "fans_user_num", "friend_user_num", "register_days")
    ),
    *(f"onehot_feat{i}" for i in range(18)),
]
VIDEO_FIELDS = ["author_id", "video_type", "upload_type", "music_type", "tag"]
FIELDS = ["user_id", "video_id", "tab", "hour", "duration", *USER_FIELDS, *VIDEO_FIELDS]
ITEM_FIELDS = ["video_id", "duration", *VIDEO_FIELDS]
ROUNDED = "a spreadsheet rounds long numbers: use the original file"


class DataError(Exception):
    """The folder does not hold usable KuaiRand files."""


@dataclass(frozen=True)
class Rows:
    # By name: each of FIELDS; "views", a log bucket of the user's earlier impressions; "new_user",
    # 1 if those are fewer than 3; and "history", [N, HISTORY], the videos of the latest, or -1.
    inputs: dict[str, Tensor]
    scenario: Tensor  # the tab's place in TABS
    cold: Tensor
    duration: Tensor  # of the video, in ms
    labels: Tensor  # [N, 3], as in LABELS

    @property
    def click(self) -> Tensor:
        return self.labels[:, 0]

    def __len__(self) -> int:
        return len(self.labels)

    def _each(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        inputs, *others = vars(self).values()
        return Rows({name: change(t) for name, t in inputs.items()}, *map(change, others))

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        return self._each(lambda column: column[index])

    def to(self, device: str) -> "Rows":
        return self._each(lambda column: column.to(device))


class Data(NamedTuple):
    train: Rows
    validation: Rows
    test: Rows
    fields: list[Any]  # in the order of FIELDS
    raw_test: Any = None  # a DataFrame of the test rows' FIELDS, before they were encoded


def _whole(text: str) -> int:
    """The number that a cell spells, or -1."""
    if len(text) < 19 and text.isdecimal():
        return int(text)
    if re.fullmatch(r"\+?\d+(\.\d*)?([eE]\+?\d\d?)?", text):
        number = Decimal(text)
        return int(number) if number < 2**63 and number % 1 == 0 else -1
    return {"false": 0, "true": 1}.get(text.lower(), -1)


def _is_rounded(text: str) -> bool:
    """Whether an exponent stands in for the last digits, as in a spreadsheet's 1.65082E+12."""
    match = None if text.isdecimal() else re.fullmatch(r"\d[.,]?(\d*)[eE]\+?(\d+)", text)
    return match is not None and len(match[1]) < int(match[2])


def _read(path: Path, whole_numbers: list[str], others: list[str]) -> pd.DataFrame:
    try:
        # With no header, a row that is too long is an error, and never shifts the columns.
        cells = pd.read_csv(path, dtype=str, header=None, skipinitialspace=True)
    except (zlib.error, BadGzipFile, EOFError) as error:
        raise DataError(f"{path} is damaged or cut short ({error}); download it again") from error
    except (OSError, ValueError) as error:
        cause = str(error).strip()
        raise DataError(f"cannot read {path} as comma-separated UTF-8: {cause}") from error
    header = cells.iloc[0].fillna("").str.strip().str.lower()
    frame = cells.set_axis(header, axis=1).iloc[1:].dropna(how="all")
    if missing := [name for name in whole_numbers + others if name not in frame]:
        raise DataError(
            f"{path} must be comma-separated with a header; it lacks {', '.join(missing)}"
        )
    for name in whole_numbers + others:
        if (header == name).sum() > 1:
            raise DataError(f"{path} has more than one column named {name}")
        codes, spellings = pd.factorize(frame[name].fillna(""))
        texts = [text.strip() for text in spellings.tolist()]
        exact = np.array([not _is_rounded(text) for text in texts], bool)[codes]
        _require(path, frame, name, exact, f"written with all its digits ({ROUNDED})")
        if name in whole_numbers:
            values = np.array([_whole(text) for text in texts], np.int64)[codes]
            _require(path, frame, name, values >= 0, "a whole number, 0 or more")
        else:
            values = np.array(texts, object)[codes]
        frame[name] = values
    return frame.loc[:, ~frame.columns.duplicated()].drop_duplicates()


def _require(path: Path, frame: pd.DataFrame, name: str, good: ArrayLike, expected: str) -> None:
    if not np.all(good):
        row = frame.index[np.argmin(good)]
        got = "an empty cell" if pd.isna(value := frame[name][row]) else value
        raise DataError(f"{path}, row {row}: {name} must be {expected}; got {got}")


def _read_log(folder: Path) -> pd.DataFrame:
    # A file that lies there both packed and unpacked counts once.
    patterns = "log_standard_*_pure.csv.gz", "log_standard_*_pure.csv"
    paths = {
        p.name.removesuffix(".gz"): p for pattern in patterns for p in sorted(folder.glob(pattern))
    }
    if not paths:
        raise DataError(f"{folder} holds no log_standard_*_pure.csv or .csv.gz file")
    logs = []
    for path in paths.values():
        log = _read(path, LOG_COLUMNS, [])
        if log.empty:
            raise DataError(f"{path} has a header and no rows")
        for label in LABELS:
            _require(path, log, label, log[label] <= 1, "0 or 1")
        days = pd.to_datetime(log.date.astype(str), format="%Y%m%d", errors="coerce")
        _require(path, log, "date", days.notna() & (log.date > 10**7), "a day such as 20220425")
        clock = (log.hourmin < 2400) & (log.hourmin % 100 < 60)
        _require(path, log, "hourmin", clock, "a time of day such as 1830")
        if log.time_ms.any() and not (log.time_ms % 10**6).any():
            raise DataError(f"{path}: every time_ms ends in 000000 ({ROUNDED})")
        logs.append(log)
    log = pd.concat(logs).drop_duplicates()[LOG_COLUMNS]
    return log.sort_values("time_ms", kind="stable", ignore_index=True)


def _join(log: pd.DataFrame, path: Path, key: str, fields: list[str]) -> pd.DataFrame:
    features = _read(path, [key], fields)
    _require(path, features, key, ~features[key].duplicated(), "unique")
    if len(log) and not log[key].isin(features[key]).any():
        raise DataError(f"{path} has no row for any {key} in the log")
    return log.merge(features[[key, *fields]], on=key, how="left")


def _history(log: pd.DataFrame, videos: Tensor) -> Tensor:
    """Impressions with the same time stamp are not in each other's history. The log is by time."""
    users, by_user = torch.tensor(log.user_id.to_numpy()).sort(stable=True)
    first = torch.searchsorted(users, torch.tensor(log.user_id.to_numpy())).unsqueeze(1)
    earlier = torch.tensor(log.groupby("user_id").time_ms.rank(method="min").to_numpy()).long() - 1
    places = earlier.unsqueeze(1) - torch.arange(1, HISTORY + 1)
    return videos[by_user][first + places.clamp(min=0)].masked_fill(places < 0, -1)


def load(folder: Path) -> Data:
    if (folder / "data").is_dir():  # the official archive keeps its files one level down
        folder = folder / "data"
    log = _read_log(folder)
    log["views"] = log.groupby("user_id").time_ms.rank(method="min") - 1  # strictly earlier ones
    log = log[log.tab.isin(TABS)]
    log = _join(log, folder / "user_features_pure.csv", "user_id", USER_FIELDS)
    log = _join(log, folder / "video_features_basic_pure.csv", "video_id", VIDEO_FIELDS)
    log["hour"] = log.hourmin // 100
    log["duration"] = np.floor(2 * np.log2(1 + log.duration_ms / 1000))

    periods = {
        f"before {VALIDATION_FROM}, for training": log.date < VALIDATION_FROM,
        f"from {VALIDATION_FROM} to {TEST_FROM - 1}, for validation": log.date.between(
            VALIDATION_FROM, TEST_FROM - 1
        ),
        f"from {TEST_FROM}, for testing": log.date >= TEST_FROM,
    }
    for name, period in periods.items():
        if log.is_click[period].nunique() < 2:
            raise DataError(f"the log in {folder} needs both clicks and non-clicks dated {name}")
    in_training = log.date < VALIDATION_FROM
    fields = infer_fields(log.loc[in_training, FIELDS], kinds=dict.fromkeys(FIELDS, Categorical))
    fields.sort(key=lambda field: FIELDS.index(field.name))
    inputs = FieldEmbedding(fields, 1).encode(log)
    views = torch.tensor(log.views.to_numpy()).add(1).log2().long().clamp(max=VIEW_BUCKETS - 1)
    inputs["new_user"] = torch.tensor((log.views < 3).to_numpy()).long()
    training_rows = in_training.groupby(log.user_id).transform("sum")
    rows = Rows(
        inputs=inputs | {"views": views, "history": _history(log, inputs["video_id"])},
        scenario=torch.tensor(log.tab.map(TABS.index).to_numpy()),
        cold=torch.tensor((training_rows <= COLD_USER_ROWS).to_numpy()),
        duration=torch.tensor(log.duration_ms.to_numpy()),
        labels=torch.tensor(log[LABELS].to_numpy()).float(),
    )
    train, validation, test = (rows[torch.tensor(period.to_numpy())] for period in periods.values())
    return Data(train, validation, test, fields, log.loc[log.date >= TEST_FROM, FIELDS])
