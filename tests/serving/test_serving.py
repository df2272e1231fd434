"""Exported rankers and the serving example, in a process with neither gatekern nor PyTorch."""

import json
import re
import sys

import export_kuairand
import onnxruntime
import pytest
import torch
from click_logs import generate
from model_cases import scrambled
from rankers import REQUEST, assert_ranks, build, draw
from support import REAL, ROOT, output_of, python

from gatekern.models import Categorical, FiBiNET, export

SERVE = f"""
import runpy, sys; sys.modules["gatekern"] = sys.modules["torch"] = None
sys.path.append({str(ROOT / "examples")!r})
runpy.run_path({str(ROOT / "examples/serve_kuairand.py")!r}, run_name="__main__")
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_a_ranker_as_onnx_takes_any_number_of_items(dynamo, tmp_path):
    model, (batch, _) = build(batch_norm=True), draw(23)
    axes = {name: None if name in REQUEST else {0: "items"} for name in batch}
    options = {"input_names": list(batch), "dynamo": dynamo}
    if dynamo:
        options["dynamic_shapes"] = (axes,)
    else:
        options["dynamic_axes"] = {name: axis for name, axis in axes.items() if axis}
    torch.onnx.export(model.ranker(REQUEST), (batch, {}), path := tmp_path / "r.onnx", **options)
    session = onnxruntime.InferenceSession(path)

    def run(batch):
        return torch.from_numpy(session.run(None, {k: t.numpy() for k, t in batch.items()})[0])

    for count in (0, 1, 40):
        assert_ranks(run, model, count)


@pytest.mark.filterwarnings("ignore")
def test_aotinductor_and_onnx_take_the_fields_by_name(tmp_path):
    model = scrambled(FiBiNET([Categorical(name, 9) for name in "ab"], 2, [2]))
    program = export(model, {"a": torch.arange(2), "b": torch.arange(2)})
    package = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/m.pt2")
    batch = {"b": torch.arange(5), "a": torch.arange(5) + 4}
    torch.testing.assert_close(torch._inductor.aoti_load_package(package)(**batch), model(batch))
    torch.onnx.export(program, f=(path := tmp_path / "m.onnx"), input_names=["a", "b"])
    (got,) = onnxruntime.InferenceSession(path).run(None, {k: t.numpy() for k, t in batch.items()})
    torch.testing.assert_close(torch.from_numpy(got), model(batch))


def test_the_example_trains_exports_and_serves(tmp_path, monkeypatch, capsys):
    """On the real logs where they are at hand."""
    real, out = REAL.is_dir(), tmp_path / "served"
    data = [REAL] if real else [generate(tmp_path, rows=15_000), "--batch-size", 128]
    arguments = "export", "--out", out, "--epochs", 1, "--data", *data
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    export_kuairand.main()
    aucs = re.findall(r"test AUC (\S+)", capsys.readouterr().out)
    assert [float(auc) > 0.7 for auc in aucs] == [True, True]

    errors = re.findall(r"to PyTorch +(\S+)", output_of(python("-c", SERVE, out)))
    assert [float(error) < 1e-4 for error in errors] == [True, True]

    requests = json.loads((out / "requests.json").read_text())
    (out / "requests.json").write_text(json.dumps([r | {"user_id": ["new"]} for r in requests]))
    assert "does not give the logits" in python("-c", SERVE, out).stderr
    assert "run export_kuairand.py first" in python("-c", SERVE, tmp_path).stderr
