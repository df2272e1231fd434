"""Trains on KuaiRand-Pure, and exports a FiBiNET ranker and a compact MultiFS model as ONNX.

For serve_kuairand.py it also saves the rules that encode raw values, and some raw requests with
PyTorch's logits.
"""

import json
from pathlib import Path
from typing import Any

import command_line
import feature_search
import pandas as pd
import torch
import training
from click_models import MODELS
from command_line import count
from kuairand import FIELDS, ITEM_FIELDS, TABS, Data
from torch import Tensor, nn

from gatekern.models import FiBiNET, MultiFS, encoding_rules, export

REQUEST_FIELDS = [name for name in FIELDS if name not in ITEM_FIELDS]  # the user, tab and hour
REQUESTS, CANDIDATES = 50, 500
Batch = dict[str, Tensor]


def train(data: Data, epochs: int, batch_size: int) -> tuple[FiBiNET, MultiFS]:
    fibinet, multifs = MODELS["fibinet"](data.fields), MODELS["multifs"](data.fields)
    training.fit(fibinet, data, epochs, batch_size)
    feature_search.search(multifs, data, batch_size, training.LR)
    feature_search.keep_best(multifs, data, feature_search.KEEP)
    training.fit(multifs, data, epochs, batch_size)
    return fibinet, multifs


def requests(raw: pd.DataFrame) -> list[dict[str, Any]]:
    """Each has one impression's user and context, and the same candidates, all as text."""
    raw = raw.astype("string").fillna("")
    videos = raw[ITEM_FIELDS].drop_duplicates().sample(frac=1, random_state=0)[:CANDIDATES]
    users = raw[REQUEST_FIELDS].sample(frac=1, random_state=0)[:REQUESTS].to_dict("records")
    items = videos.to_dict("list")
    return [{name: [cell] for name, cell in user.items()} | items for user in users]


def write_onnx(module: nn.Module, path: Path, batch: Batch, **others: Tensor) -> None:
    """The graph's inputs have the fields' names, and it takes any number of items."""
    torch.onnx.export(
        export(module, batch, **others),
        f=path,
        input_names=[*batch, *others],
        output_names=["logits"],
        external_data=False,
        verbose=False,
    )
    print(f"wrote {path}: {path.stat().st_size / 1e6:.1f} MB")


def main() -> None:
    parser = command_line.parser(__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="where the four files go")
    add("--epochs", type=count, default=training.EPOCHS, help="validation AUC may stop it sooner")
    add("--batch-size", type=count, default=training.BATCH_SIZE)
    arguments = parser.parse_args()
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder: {error}")
    data = command_line.load(arguments.data)
    torch.manual_seed(arguments.seed)
    fibinet, multifs = train(data, arguments.epochs, arguments.batch_size)

    model, compact, test = fibinet.eval(), multifs.compact(dtype=torch.int8), data.test
    scores = {
        "FiBiNET": training.predict(model, test),
        "compact": compact(test.inputs, test.scenario),
    }
    for name, logits in scores.items():
        print(f"{name}: test AUC {training.auc(test.click, logits.flatten()):.4f}")

    made, out = requests(data.raw_test), arguments.out
    with torch.no_grad():  # the ranker's answers must be the whole model's
        for request in made:
            batch, scenario = (
                model.encode(request),
                torch.tensor([TABS.index(int(request["tab"][0]))]),
            )
            request["scenario"] = scenario.tolist()
            request |= {
                "ranker": model(batch).tolist(),
                "compact": compact(batch, scenario).tolist(),
            }
    write_onnx(model.ranker(REQUEST_FIELDS), out / "ranker.onnx", batch)
    write_onnx(compact, out / "compact.onnx", batch, scenario=scenario)
    (out / "rules.json").write_text(json.dumps(encoding_rules(model.fields)))
    (out / "requests.json").write_text(json.dumps(made))


if __name__ == "__main__":
    main()
