"""Bad input raises an error that names the argument, what came and what was expected."""

import numpy as np
import pytest
import torch
from support import ON_THE_HOST, on
from tables import SMALL

import gatekern

SE, GATE, GROUPS, LOOKUP = (
    "squeeze_excite-d10",  # x [18, 22, 10], R 7
    "gate_multiply-relu",  # h [5, 37]
    "gate_multiply-groups",  # h [70, 136], 3 groups
    "masked_embedding-both",  # ids [13, 11], V 50, D 16, K 3
)
PAIRS = "bilinear_linear-interaction"  # x [9, 5, 10], H 7
MIXTURE = "gated_mixture-tasks"  # experts [6, 8, 136], T 3
PLUS, DOTS = "squeeze_excite_plus-d10", "bilinear_dot-d10"  # x [53, 11, 10], R 14; x [9, 22, 10]
LAYER = "dense_layer-groups"  # x [11, 6], H 8, 3 groups
zeros = torch.zeros


@pytest.mark.parametrize(
    ("name", "argument", "value", "error", "message"),
    [
        (SE, "x", zeros(18, 22), ValueError, r"\[B, F, D\].*got \[18, 22\]"),
        (SE, "x", zeros(18, 22, 0), ValueError, r"at least 1; got \[18, 22, 0\]"),
        (SE, "x", zeros(18, 22, 10).long(), TypeError, "float32.*got torch.int64"),
        (SE, "x", [[1.0]], TypeError, "a tensor; got list"),
        (SE, "w1", zeros(22, 7), ValueError, r"F = 22; got \[22, 7\]"),
        (SE, "w2", zeros(7, 22), ValueError, r"\[22, 7\]; got \[7, 22\]"),
        (SE, "w2", zeros(22, 7, device="meta"), ValueError, "device cpu.*got meta"),
        (SE, "b1", zeros(22), ValueError, r"\[7\]; got \[22\]"),
        (SE, "b2", zeros(1, 22), ValueError, r"\[22\]; got \[1, 22\]"),
        (SE, "squeeze", "avg", ValueError, "mean, sum, max; got 'avg'"),
        (SE, "activation", "tanh", ValueError, "relu, sigmoid, identity; got 'tanh'"),
        (PLUS, "groups", 3, ValueError, "divisor of D = 10; got 3"),
        (PLUS, "groups", 0, ValueError, "positive divisor of D = 10; got 0"),
        (PLUS, "groups", 2.0, TypeError, "an integer; got 2.0"),
        (PLUS, "w1", zeros(14, 22), ValueError, r"2\*groups\*F = 44; got \[14, 22\]"),
        (PLUS, "w2", zeros(11, 14), ValueError, r"\[110, 14\]; got \[11, 14\]"),
        (PLUS, "norm_weight", zeros(11, 10), ValueError, r"\[10\]; got \[11, 10\]"),
        (PLUS, "norm_bias", zeros(10).long(), TypeError, "got torch.int64"),
        (PLUS, "eps", -1e-6, ValueError, "0 or more; got -1e-06"),
        (DOTS, "weight", zeros(21, 10, 10), ValueError, r"\[D, D\].*got \[21, 10, 10\]"),
        ("bilinear_dot-plain", "kind", "every", ValueError, "interaction; got 'every'"),
        ("bilinear_dot-plain", "x", zeros(3, 19), ValueError, r"\[B, F, D\].*got \[3, 19\]"),
        (PAIRS, "weight", zeros(4, 10, 10), ValueError, r"\[10, 10, 10\].*got \[4, 10, 10\]"),
        (PAIRS, "kind", "field_all", ValueError, "all, each, interaction; got 'field_all'"),
        (PAIRS, "dense", zeros(100, 7), ValueError, r"P\*D = 100; got \[100, 7\]"),
        (PAIRS, "bias", zeros(8), ValueError, r"\[7\]; got \[8\]"),
        ("bilinear_interaction-all", "weight", zeros(1, 19, 19), ValueError, r"\[D, D\]"),
        ("bilinear_interaction-each", "weight", zeros(2, 10, 10), ValueError, r"\[3, 10, 10\]"),
        (LAYER, "x", zeros(11, 2, 6), ValueError, r"\[B, inputs\].*got \[11, 2, 6\]"),
        (LAYER, "weight", zeros(6, 8), ValueError, r"inputs = 6\]; got \[6, 8\]"),
        (LAYER, "bias", zeros(6), ValueError, r"\[8\]; got \[6\]"),
        (LAYER, "z", zeros(3, 1), ValueError, r"H = 8\]; got \[3, 1\]"),
        (LAYER, "group", zeros(11), TypeError, "got torch.float32"),
        (LAYER, "activation", "prelu", ValueError, "silu; got 'prelu'"),
        ("dense_layer-gated", "z", zeros(3, 8), ValueError, r"pass group; got \[3, 8\]"),
        ("dense_layer-relu", "group", zeros(9).long(), ValueError, "z must be given too"),
        (MIXTURE, "experts", zeros(6, 0, 136), ValueError, "E at least 1"),
        (MIXTURE, "z", zeros(6, 1), ValueError, r"\[6, 8\]; got \[6, 1\]"),
        (MIXTURE, "task_logits", zeros(6, 8, 3), ValueError, r"\[6, T, 8\]; got \[6, 8, 3\]"),
        (GATE, "z", zeros(5, 36), ValueError, r"\[5, 37\]; got \[5, 36\]"),
        (GATE, "z", zeros(2, 5, 37), ValueError, r"\[5, 37\]; got \[2, 5, 37\]"),
        (GATE, "z", zeros(5, 37).to_sparse(), TypeError, "dense tensor; got torch.sparse_coo"),
        (GATE, "h", zeros(5, 37, dtype=torch.complex64), TypeError, "got torch.complex64"),
        (GATE, "scale", torch.tensor(2.0), TypeError, "number; got Tensor"),
        (GATE, "activation", None, ValueError, "silu; got None"),
        (GATE, "activation", np.array("relu"), ValueError, r"silu; got array\('relu'"),
        (SE, "squeeze", np.array(["max"]), ValueError, "max; got array"),
        (PAIRS, "kind", np.array("interaction"), ValueError, "interaction; got array"),
        (GROUPS, "group", zeros(70), TypeError, "int64.*got torch.float32"),
        (GROUPS, "group", zeros(69).long(), ValueError, r"\[70\]; got \[69\]"),
        (GROUPS, "z", zeros(136), ValueError, r"2 dimensions.*got \[136\]"),
        (GROUPS, "z", zeros(3, 5), ValueError, r"after its first dimension; got \[3, 5\]"),
        ("mask_rows-both", "rows", zeros(13, 5, 16), ValueError, r"\[13, 6\], then D; got \[13, 5"),
        ("mask_rows-both", "rows", None, TypeError, "a tensor; got NoneType"),
        ("gate_penalties-k2", "gates", zeros(70), ValueError, r"K at least 1; got \[70\]"),
        ("gate_penalties-k2", "gates", zeros(7, 2).long(), TypeError, "got torch.int64"),
        (LOOKUP, "ids", zeros(13, 11), TypeError, "int64.*got torch.float32"),
        (LOOKUP, "ids", torch.tensor(1), ValueError, r"\[B, ...\]; got \[\]"),
        (LOOKUP, "scenario", zeros(13, 1).long(), ValueError, r"\[13\]; got \[13, 1\]"),
        (LOOKUP, "weight", zeros(50), ValueError, r"\[V, D\]; got \[50\]"),
        (LOOKUP, "gates", zeros(49, 4), ValueError, r"V = 50.*got \[49, 4\]"),
        (LOOKUP, "gates", zeros(50, 1), ValueError, r"K at least 1; got \[50, 1\]"),
        (LOOKUP, "threshold", 0.5, TypeError, "a tensor; got float"),
        (LOOKUP, "threshold", zeros(2), ValueError, r"one element; got shape \[2\]"),
        (LOOKUP, "temperature", zeros(2), ValueError, r"one element; got shape \[2\]"),
        (LOOKUP, "temperature", "hot", TypeError, "number; got str"),
        (LOOKUP, "padding_idx", 50, ValueError, r"\[-50, 50\); got 50"),
        (LOOKUP, "padding_idx", 1.0, TypeError, "integer or None; got 1.0"),
    ],
)
def test_the_error_names_the_cause(name, argument, value, error, message):
    case = SMALL[name]()
    with pytest.raises(error, match=f"^{argument} must .*{message}"):
        case.op(**case.tensors | case.options | {argument: value})


@pytest.mark.parametrize(
    ("name", "argument", "limit"),
    [
        (GROUPS, "group", 3),
        (LAYER, "group", 3),
        (LOOKUP, "ids", 50),
        (LOOKUP, "scenario", 3),
        ("mask_rows-both", "ids", 20),
    ],
)
@pytest.mark.parametrize("past", [0, 2**32, -(2**63), None])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@on(ON_THE_HOST, "device")  # a device assertion ends the process: see test_gpu.py
def test_an_index_out_of_range(device, name, argument, limit, past, dtype):
    value = (
        -1
        if past is None
        else max(min(limit + past, torch.iinfo(dtype).max), torch.iinfo(dtype).min)
    )
    case = SMALL[name]()
    case.tensors[argument] = case.tensors[argument].to(dtype)
    case.tensors[argument].view(-1)[-1] = value
    with pytest.raises(
        IndexError, match=rf"^{argument} holds {value}, outside the range \[0, {limit}\)"
    ):
        case()


def test_an_id_changed_behind_autograds_back_is_caught_in_backward():
    case = SMALL[LOOKUP]().learning()
    out = case()[0]
    case.tensors["ids"].numpy()[0, 0] = 10**9
    with pytest.raises(IndexError, match="ids holds 1000000000"):
        out.sum().backward()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("argument", ["ids", "scenario"])
def test_a_negative_index_does_not_wrap_in_a_compiled_graph(backend, argument):
    torch.compiler.reset()
    case = SMALL[LOOKUP]()
    case.tensors[argument].view(-1)[0] = -1
    compiled = torch.compile(case.op, fullgraph=True, backend="aot_eager")
    with (
        gatekern.use_backend(backend),
        pytest.raises((IndexError, RuntimeError), match=r"(?i)range|bounds"),
    ):
        compiled(**case.tensors)


def test_the_registered_op_checks_its_arguments_too():
    with pytest.raises(ValueError, match="z must broadcast"):
        torch.ops.gatekern.gate_multiply(zeros(4, 8), zeros(2, 8), None, 2.0, "relu", None)
