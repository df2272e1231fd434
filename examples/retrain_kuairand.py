"""Retrains a model every day on KuaiRand-Pure's raw columns, and scores it on the next day.

Nothing is prepared by hand: ids, counts, durations, dates and tags go in as pandas reads them.
"""

import io
from pathlib import Path

import command_line
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from gatekern.models import POSO, infer_fields, load

BATCH_SIZE = 512
HISTORY_UNTIL = 20220502  # the first model trains on all days up to this one
CONTEXT = ["user_id", "video_id", "tab", "hourmin", "duration_ms"]  # the others leak the label


def read(folder: Path) -> pd.DataFrame:
    """Each impression, with every column of its user and its video."""
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (paths := sorted(folder.glob("log_standard_*_pure.csv*"))):
        raise FileNotFoundError(f"{folder} holds no log_standard_*_pure.csv or .csv.gz file")
    log = pd.concat(map(pd.read_csv, paths)).drop_duplicates()[["date", "is_click", *CONTEXT]]
    log = log.merge(pd.read_csv(folder / "user_features_pure.csv"), on="user_id")
    return log.merge(pd.read_csv(folder / "video_features_basic_pure.csv"), on="video_id")


def retrained(yesterday: POSO | None, frame: pd.DataFrame, clicks: pd.Series) -> POSO:
    """A model that knows yesterday's values and today's, after one pass over today's rows."""
    fields = infer_fields(frame, known=yesterday.fields if yesterday else ())
    model = POSO(fields, 16, ["tab"])
    if yesterday:
        model.warm_start(yesterday.state_dict())
    inputs, labels = model.encode(frame), torch.tensor(clicks.to_numpy()).float()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.randperm(len(labels)).split(BATCH_SIZE):
        optimizer.zero_grad()
        logits = model({name: column[batch] for name, column in inputs.items()})
        F.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
        optimizer.step()
    return model


def main() -> None:
    arguments = command_line.parser(__doc__).parse_args()
    torch.manual_seed(arguments.seed)
    try:
        log = read(arguments.data)
    except (OSError, KeyError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    model = None
    for date, day in log.groupby(log.date.clip(lower=HISTORY_UNTIL)):
        frame = day.drop(columns=["date", "is_click"])
        if model:
            with torch.no_grad():
                auc = roc_auc_score(day.is_click, model(model.encode(frame)))
            users = next(field for field in model.fields if field.name == "user_id").num_values
            print(f"{date}: AUC {auc:.4f} from the day before's model, which knows {users} users")
        retrained(model, frame, day.is_click).save(file := io.BytesIO())
        model = load(io.BytesIO(file.getvalue()))  # the file is all that one day leaves the next


if __name__ == "__main__":
    main()
