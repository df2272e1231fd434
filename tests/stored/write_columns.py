"""Writes a model with inferred fields, and what it makes of raw values: `python write_columns.py
FOLDER`, with the release on the path. A folder never changes once it is written."""

import sys
from pathlib import Path

import torch

from gatekern import models

LOG = {
    "user": [i % 45 for i in range(120)],
    "zip": ["007", "012", "x", " a", "a", "1.50"] * 20,
    "price": [i / 8 for i in range(120)],
    "time": [1.7e9 + i / 2 for i in range(120)],
    "tags": [["a", "b"], [], ["c"]] * 40,
    "title": [[0.5, i] for i in range(120)],
}
REQUEST = {
    "user": [3, "4", "5.0", "007", 99, None, True],
    "zip": [7, "7", "012", " a", "a", 1.5, ""],
    "price": [0.5, "2.25", None, 14, 3, -1, "nan"],
    "time": [1.7e9 + 7 * i for i in range(7)],
    "tags": [["a"], [], None, ["z", "c"], ["b"] * 70, ("a",), {"c"}],
    "title": [[1, 2], None, [0.5, 300], [0, 0], [1, None], [], [3, 4]],
}

if __name__ == "__main__":
    torch.manual_seed(0)
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    model = models.FiBiNET(models.infer_fields(LOG), 2, [3], activation="tanh").eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save(folder / "columns.bin")
    inputs = model.encode(REQUEST)
    sample = {"inputs": inputs, "results": model(inputs).detach(), "state": model.state_dict()}
    torch.save(sample, folder / "columns-results.bin")
