"""Writes further samples with gatekern 0.2.0 on the path: `python write_again.py FOLDER`.

They are `torch.distributed.checkpoint` folders of the states in 0.2.0/, the pickles of 0765a3e/
after `load` and another `torch.save`, and pickles of other kinds of ranker.
"""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import write

from gatekern.models import Categorical, Dense, FiBiNET, load

HERE = Path(__file__).parent


def rankers():
    """Each with its inputs. Request and item fields alternate, so every kind of pair occurs."""
    fields = [Categorical(name, 5, unknown="hash") for name in "abcd"] + [Dense("e", 3)]
    ids = {name: torch.randint(1 << 40, (1 if name in "bd" else 6,)) for name in "abcd"}
    for kind in ("each", "interaction"):
        model = FiBiNET(fields, 2, [3], kind=kind, activation="tanh", batch_norm=True)
        yield kind, model, ["b", "d"], ids | {"e": torch.randn(6, 3)}
    ready = [torch.randn(6 if i % 2 else 1, 2) for i in range(4)]
    yield "ready", FiBiNET(4, 2, [], kind="all"), [0, 2], ready


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    (folder := Path(sys.argv[1])).mkdir()
    samples, results = torch.load(HERE / "0.2.0/checkpoints.bin"), {}
    for name in ("FiBiNET", "MultiFS-retrain"):
        dcp.save(samples[name]["state"], checkpoint_id=folder / name)
    for name in ("Ranker", "Ranker-quantised", "CompactMultiFS-edited"):
        with torch.serialization.safe_globals([write.doubled]):
            torch.save(load(HERE / f"0765a3e/{name}.bin"), folder / f"{name}.bin")
    for name, model, request, inputs in rankers():
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.7)
        torch.save(ranker := model.ranker(request), folder / f"Ranker-{name}.bin")
        results[f"Ranker-{name}"] = {"inputs": inputs, "results": ranker(inputs)}
    torch.save(results, folder / "results.bin")
