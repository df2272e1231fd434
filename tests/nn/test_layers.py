"""Each layer against its equation, written out with plain modules."""

import copy
import io
import math

import pytest
import torch
from support import assert_same_function
from torch.testing import assert_close

from gatekern.nn import (
    POSOMLP,
    MaskedEmbedding,
    OneLayerSENet,
    POSOAttention,
    POSOGate,
    POSOMMoE,
    SENet,
)


@pytest.mark.parametrize(("ratio", "reduced"), [(3, 3), (0.5, 20), (50, 1)])
@pytest.mark.parametrize("bias", [False, True])
def test_senet(ratio, reduced, bias):
    layer, x = SENet(10, ratio, bias=bias), torch.randn(6, 10, 4)
    assert layer.reduce.weight.shape == (reduced, 10)
    gates = layer.expand(layer.reduce(x.mean(2)).relu()).sigmoid()
    assert_close(layer.importances(x), gates)
    assert_same_function(layer, layer(x), gates[..., None] * x)


def test_senet_passes_its_options_on():
    layer, x = SENet(10, squeeze="max", activation="sigmoid"), torch.randn(6, 10, 4)
    gates = layer.expand(layer.reduce(x.amax(2)).relu()).sigmoid()
    assert_close((layer.importances(x), layer(x)), (gates, gates[..., None] * x))


@pytest.mark.parametrize("training", [True, False])
def test_one_layer_senet(training):
    layer, x = OneLayerSENet(5, 4).train(training), torch.randn(16, 5, 4)
    before = copy.deepcopy(layer.state_dict())
    importances = layer.importances(x)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)
    gates = layer.norm(layer.linear(x.flatten(1))).sigmoid()
    assert_close(importances, gates)
    assert_same_function(layer, layer(x), gates[..., None] * x)


def poso_gate(gate, code):
    return 2 * gate.output(gate.hidden(code).relu()).sigmoid()


class Codes:
    """One way to drive the gates of 6 samples, and what each sample's gate should then read."""

    def __init__(self, grouped, context_dim):
        self.context_dim = context_dim
        self.group = torch.tensor([2, 0, 0, 1, 2, 2]) if grouped else None
        self.code = torch.randn(4 if grouped else 6, 3)
        self.context = torch.randn(6, context_dim, requires_grad=True) if context_dim else None
        self.read = self.code[self.group] if grouped else self.code
        if context_dim:
            self.read = torch.cat([self.read, self.context.detach()], 1)

    def call(self, layer, *inputs, **options):
        out = layer(*inputs, self.code, self.group, context=self.context, **options)
        if self.context_dim:
            assert torch.autograd.grad(
                out.sum(), self.context, retain_graph=True, allow_unused=True
            ) == (None,)
        return out


@pytest.fixture(params=[(False, 0), (True, 0), (False, 5), (True, 5)], ids=str)
def codes(request):
    return Codes(*request.param)


def test_poso_mlp(codes):
    layer, x = POSOMLP(7, [9, 5], code_dim=3, context_dim=codes.context_dim), torch.randn(6, 7)
    expected = x
    for linear, gate in zip(layer.layers, layer.gates, strict=True):
        expected = poso_gate(gate, codes.read) * linear(expected).relu()
    assert_same_function(layer, codes.call(layer, x), expected)


@pytest.mark.parametrize("widths", [[9, 5], [5]])
@pytest.mark.parametrize("training", [True, False])
def test_poso_mmoe(codes, widths, training):
    layer, x = (
        POSOMMoE(7, widths, 4, 2, code_dim=3, context_dim=codes.context_dim).train(training),
        torch.randn(6, 7),
    )
    gates, tasks = poso_gate(layer.gate, codes.read), []
    for task_weight in layer.tasks.weight.chunk(2):
        shares = (x @ task_weight.T).softmax(1)
        tasks.append(
            sum((gates * shares)[:, i, None] * expert(x) for i, expert in enumerate(layer.experts))
        )
    assert_same_function(layer, codes.call(layer, x), torch.stack(tasks, 1))


@pytest.mark.parametrize("padded", [False, True])
def test_poso_attention(codes, padded):
    heads, values, d = 2, 4, 3
    layer = POSOAttention(7, 5, heads * d, heads, code_dim=3, context_dim=codes.context_dim)
    query, history = torch.randn(6, 7), torch.randn(6, 8, 5)
    padding = torch.rand(6, 8) < (0.4 if padded else 0)
    padding[1] = padded
    history[padding] = math.nan
    key_gates = poso_gate(layer.key_gate, codes.read) / 2
    value_gates = poso_gate(layer.value_gate, codes.read).view(6, heads, values)

    def head(b, h):
        seen, own = history[b][~padding[b]], slice(h * d, (h + 1) * d)
        q, k = layer.query(query[b])[own], (key_gates[b] * layer.key(seen))[:, own]
        v = layer.value(seen).view(len(seen), heads, values, d)[:, h]
        return (k @ q / d**0.5).softmax(0) @ sum(
            value_gates[b, h, i] * v[:, i] for i in range(values)
        )

    expected = torch.stack([torch.cat([head(b, h) for h in range(heads)]) for b in range(6)])
    assert_same_function(
        layer, codes.call(layer, query, history, padding_mask=padding if padded else None), expected
    )


@pytest.mark.parametrize(("batch", "length"), [(3, 0), (0, 4)])
def test_poso_attention_over_nothing(batch, length):
    layer, padding = (
        POSOAttention(7, 5, 6, 2, code_dim=3),
        torch.zeros(batch, length, dtype=torch.bool),
    )
    out = layer(
        torch.randn(batch, 7),
        torch.randn(batch, length, 5),
        torch.randn(batch, 3),
        padding_mask=padding,
    )
    assert torch.equal(out, torch.zeros(batch, 6))
    out.sum().backward()
    assert all(p.grad is None or p.grad.isfinite().all() for p in layer.parameters())


def test_poso_mmoe_refuses_a_group_out_of_range():
    with pytest.raises(IndexError, match=r"group holds -1, outside the range \[0, 2\)"):
        POSOMMoE(4, [8], 3, 2, 2)(torch.zeros(1, 4), torch.zeros(2, 2), torch.tensor([-1]))


def test_poso_gate_is_shared_along_a_sequence():
    layer, h, code = POSOGate(3, 8), torch.randn(4, 4, 8), torch.randn(4, 3)
    assert_same_function(layer, layer(h, code), poso_gate(layer, code)[:, None] * h)


def lookup(scenarios=3, **options):
    ids, scenario = torch.randint(20, (32, 4)), torch.randint(scenarios, (32,))
    return MaskedEmbedding(20, 6, scenarios, **options), ids, scenario


@pytest.mark.parametrize("scenarios", [1, 3, 64])
def test_masked_embedding_starts_open_and_ends_selected(scenarios):
    layer, ids, scenario = lookup(scenarios, padding_idx=-1, init_logit=0.2)
    rows = layer.weight[ids]
    assert (layer.weight[19] == 0).all()
    assert_close(layer(ids, scenario), rows)

    torch.nn.init.normal_(layer.gates)
    layer.set_temperature(7)
    gates = (7 * layer.gates).sigmoid() * (1 + math.exp(-0.2))
    s, o = gates[ids, 0, None], gates[ids, 1 + scenario[:, None], None]
    assert_close(
        layer(ids, scenario, return_shared=True), (torch.where(s > 0.95, s, o) * rows, s * rows)
    )

    layer.hard = True
    kept = (layer.gates[ids, 0] > 0) | (layer.gates[ids, 1 + scenario[:, None]] > 0)
    assert torch.equal(layer(ids, scenario), kept[..., None] * rows)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gates_stay_float32_in_a_half_model(dtype):
    layer, ids, scenario = lookup(init_logit=0.123456789)
    layer(ids, scenario).sum().backward()
    gates, grad = layer.gates.detach().clone(), layer.gates.grad.clone()
    torch.nn.Sequential(layer).to(dtype)
    assert_close((layer.gates, layer.gates.grad), (gates, grad), rtol=0, atol=0)
    for half in (layer, MaskedEmbedding(20, 6, 3, dtype=dtype)):
        assert {half.gates.dtype, half.threshold.dtype, half.temperature.dtype} == {torch.float32}
        assert half(ids, scenario).dtype == dtype
    assert layer.double().gates.dtype == torch.float64


@pytest.mark.parametrize("hard", [False, True])
def test_a_checkpoint_restores_the_phase(hard):
    layer, ids, scenario = lookup(init_logit=0.1)
    torch.nn.init.normal_(layer.gates)
    layer.set_temperature(30)
    layer.hard = hard
    torch.save(layer.state_dict(), file := io.BytesIO())
    file.seek(0)
    restored = MaskedEmbedding(20, 6, 3, device="meta").to_empty(device="cpu")
    restored.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(restored(ids, scenario), layer(ids, scenario))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SENet(0), "num_fields must be positive; got 0"),
        (lambda: SENet(4, activation="gelu"), "activation must be one of"),
        (lambda: SENet(4)(torch.zeros(2, 5, 3)), r"x must have shape \[B, 4, D\]; got \[2, 5, 3\]"),
        (lambda: OneLayerSENet(4, 3)(torch.zeros(2, 3, 4)), r"x must have shape \[B, 4, 3\]"),
        (lambda: POSOMLP(4, [], 2), "hidden_dims must hold"),
        (lambda: POSOGate(2, 4)(torch.zeros(3, 4), torch.zeros(3)), "code must have shape"),
        (lambda: POSOGate(2, 4)(torch.zeros(3, 4), torch.zeros(2, 2)), "code must .* pass group"),
        (lambda: POSOGate(2, 4)(torch.zeros(3, 5), torch.zeros(3, 2)), "h must have shape"),
        (
            lambda: POSOGate(2, 4, context_dim=3)(torch.zeros(3, 4), torch.zeros(3, 2)),
            "context must be given",
        ),
        (lambda: POSOAttention(4, 4, 6, 4, 2), "multiple of num_heads = 4; got 6"),
        (
            lambda: POSOAttention(4, 5, 6, 2, 2)(
                torch.zeros(3, 4), torch.zeros(3, 7, 4), torch.zeros(3, 2)
            ),
            r"history must have shape \[3, L, 5\]",
        ),
        (lambda: MaskedEmbedding(4, 2, 0), "num_scenarios must be positive"),
        (lambda: MaskedEmbedding(4, 2, 1).set_temperature(0), "temperature must be positive"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
