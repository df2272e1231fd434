"""A kernel's arguments keep their names from the op down to the kernel."""

import ast
from typing import NamedTuple

import pytest
from support import ROOT
from tables import BENCH, op_of
from torch import Tensor

import gatekern
from gatekern._diagnostics.selfcheck import samples
from gatekern.ops import masked_embedding
from gatekern.runtime import backends, records, selection
from gatekern.runtime.backends import launcher_of
from gatekern.runtime.op import OPS


def like(record, **changes):
    fields = (record.__annotations__ | changes).items()
    return NamedTuple(record.__name__, [(name, kind) for name, kind in fields if kind])


def swapped(record, a, b):
    names = [{a: b, b: a}.get(name, name) for name in record._fields]
    return NamedTuple(record.__name__, [(name, record.__annotations__[name]) for name in names])


FORWARD, CALL = masked_embedding.op.Forward, masked_embedding.MaskedEmbedding


@pytest.mark.parametrize(
    "record",
    [
        swapped(FORWARD, "out", "shared"),
        like(FORWARD, call=swapped(CALL, "threshold", "temperature")),
        like(FORWARD, shared=None),
        like(FORWARD, call=like(CALL, padding=float)),
        NamedTuple("Unbuilt", [("out", Tensor)]),
    ],
    ids=["swapped", "swapped inside", "missing", "another type", "no such kernel"],
)
def test_a_record_that_differs_from_its_struct_fails_where_it_is_defined(record, monkeypatch):
    monkeypatch.setitem(records.KERNELS, "cpu", {})
    records.kernel("cpu")(like(FORWARD))
    with pytest.raises(ImportError, match=f"does not match the Python code.*{record.__name__}"):
        records.kernel("cpu")(record)


def test_an_ops_records_follow_from_its_call():
    op = OPS["masked_embedding"]
    assert op.Forward._fields == ("call", "out", "shared")
    assert op.Backward._fields == ("call", "grad", "grad_shared", "dweight", "dgates", "dthreshold")


def test_an_op_whose_call_is_out_of_order_fails_where_it_is_defined(monkeypatch):
    monkeypatch.setitem(records.KERNELS, "cpu", {})
    op = OPS["gate_multiply"]
    with pytest.raises(TypeError, match="must have its tensors first"):
        type(op)("misordered", swapped(op.Call, "z", "scale"))
    with pytest.raises(ImportError, match="does not match the Python code"):
        type(op)("misordered", swapped(op.Call, "h", "z"))


def test_each_language_has_every_kernel():
    assert backends.load_native("_cpu", "").records.keys() == records.KERNELS["cpu"].keys()
    if not isinstance(selection.load("cuda"), str):
        assert backends.load_native("_cuda", "").records.keys() == records.KERNELS["gpu"].keys()
    assert all(callable(launcher_of(record)) for record in records.KERNELS["gpu"].values())


def test_records_are_built_by_keyword():
    names = {*records.KERNELS["cpu"], *records.KERNELS["gpu"]}
    names |= {r.__name__ for op in OPS.values() for r in (op.Call, op.Forward, op.Backward)}
    names |= {"Forward", "Backward"}
    built = [
        (path.name, node.lineno, node.args)
        for path in (ROOT / "gatekern").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in names
        if path.parent.name not in ("nn", "models", "multifs")  # a layer may share an op's name
    ]
    assert len(built) > len(OPS)
    assert [place for place in built if place[2]] == []


def test_every_op_is_public_and_has_cases():
    public = OPS.keys() - {"distinct_pairs", "number_ids", "field_gates", "batch_norm"}
    assert public <= set(gatekern.__all__)
    assert public == dict(samples(1)).keys()
    assert public - {"bilinear_linear", "dense_layer"} <= set(map(op_of, BENCH))
