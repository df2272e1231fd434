"""From a DataFrame's raw values to fields and tensors."""

import io
import pickle
import subprocess
import sys
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from model_cases import scrambled
from support import assert_identical
from torch.testing import assert_close

from gatekern import models
from gatekern.models import Categorical, Dense, MultiValued, Numeric, infer_fields

FRAME = pd.DataFrame(
    {
        "user": [7, 7, 30, 30, 5, 2**60 + 1, 2**60 + 1],
        "city": ["Oslo", "Lima", "Oslo", None, "Lima", "Köln", "Oslo"],
        "price": [1.5, 2.5, None, 3.5, 0.5, 2.0, 2.0],
        "tags": [["a", "b"], [], ["b"], None, ["a", "c", "b"], ["a"], ["b"]],
        "title": [[0.5, 1.0]] * 6 + [None],
    }
)
GATED = FRAME.drop(columns="title")
NUMERIC = {"price": Numeric}


def encoded(column, fields):
    return models.FieldEmbedding(fields, 2).encode({"x": column})["x"].tolist()


def test_each_kind_is_inferred_and_encoded():
    fields = city, price, tags, title, user = infer_fields(FRAME, kinds=NUMERIC)
    assert list(map(type, fields)) == [Categorical, Numeric, MultiValued, Dense, Categorical]
    assert (city.values, tags.values) == (("Lima", "Oslo"), (None, "a", "b"))
    assert (user.values, title.dim) == ((7, 30, 2**60 + 1), 2)
    assert (price.center, price.scale) == pytest.approx((2, (5 / 6) ** 0.5))
    got = {k: t.tolist() for k, t in models.FieldEmbedding(fields, 2).encode(FRAME).items()}
    assert got == {
        "city": [1, 0, 1, 2, 0, 2, 1],
        "price": [1.5, 2.5, 2, 3.5, 0.5, 2, 2],
        "tags": [[1, 2, 0], [0, 0, 0], [2, 0, 0], [0, 0, 0], [1, 3, 2], [1, 0, 0], [2, 0, 0]],
        "title": [[0.5, 1]] * 6 + [[0, 0]],
        "user": [0, 0, 1, 1, 3, 2, 2],
    }


def test_the_order_of_rows_and_columns_does_not_matter():
    assert infer_fields(FRAME.iloc[::-1, ::-1]) == infer_fields(FRAME)


def test_a_column_can_be_overruled():
    own = Categorical("city", 1, values=["Köln"], unknown="row")
    fields = infer_fields(FRAME[["user", "city"]][:5], kinds={"user": Numeric, "city": own})
    assert (fields[0], fields[1].center) == (own, pytest.approx(15.8))
    assert infer_fields(FRAME[["city"]], min_count=1)[0].num_values == 3


def test_the_unknown_row_is_trained_even_if_no_value_is_rare():
    common, rare = infer_fields({"a": [1, 1, 2, 2], "b": [1, 1, 1, 2]})
    assert (common.unknown_rate, rare.unknown_rate) == (0.02, 0)


IDS = [3, 10, 3, None, 10, 4]
SPELLINGS = {
    "list": IDS,
    "floats": pd.Series(IDS),
    "float32": np.array(IDS, np.float32),
    "tensor": torch.tensor(np.array(IDS, float)),
    "nullable": pd.Series(IDS, dtype="Int64"),
    "nullable floats": pd.Series(IDS, dtype="Float64"),
    "categories": pd.Series(IDS, dtype="category"),
    "strings": pd.Series(["3", "10", "3", None, "10", "4"], dtype="string"),
    "categories of strings": pd.Series(["3", "10", "3", None, "10", "4"], dtype="category"),
    "printed floats": np.array(["3.0", "10.0", "3.0", "nan", "10.0", "4.0"]),
    "mixed": pd.Series([3, "10", 3.0, "", np.int8(10), 4], index=range(6, 0, -1)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_columns_type_does_not_matter(spelling):
    fields = infer_fields({"x": SPELLINGS[spelling]})
    assert fields == [Categorical("x", 2, unknown="row", unknown_rate=0, values=[3, 10])]
    assert encoded(SPELLINGS[spelling], fields) == [0, 1, 0, 2, 1, 2]
    assert encoded(SPELLINGS[spelling], [Numeric("x", center=5)]) == [3, 10, 3, 5, 10, 4]


@pytest.mark.parametrize(
    "column", [[True, False, None], [1.0, 0.0, np.nan], ["True", "0", ""], ["true", "FALSE", None]]
)
def test_flags(column):
    assert encoded(column, infer_fields({"x": np.array([True, False] * 2)})) == [1, 0, 2]


def test_numbers_as_strings_are_numbers():
    assert infer_fields({"x": ["1.50", "2.5", None]}) == infer_fields({"x": [1.5, 2.5, None]})


def test_leading_zeros_survive_a_reader_of_numbers():
    codes = infer_fields({"x": ["007", "012", "12", "x"]}, min_count=1)
    assert codes[0].values == (12, "007", "012", "x")
    assert encoded(["007", "7", "12", "012", 7, 7.0], codes) == [1, 4, 0, 2, 1, 1]
    assert encoded(["007", "7", "x"], infer_fields({"x": [7, 7]})) == [0, 0, 1]
    assert encoded([1e-5, "1e-05"], [Categorical("x", 1, values=["1e-05"])]) == [0, 0]
    with pytest.raises(ValueError, match=r"column 'x': 12 is ambiguous.*'012' or '12'"):
        encoded([12], codes)


@pytest.mark.parametrize(
    ("field", "column", "message"),
    [
        (Categorical("x", 1, values=[2**60]), pd.Series([2**60, None]), "ambiguous.*float"),
        (Categorical("x", 1, values=[2**25]), np.array([2**25], np.float32), "ambiguous.*float"),
        (Categorical("x", 1, values=["a"]), ["a", "b"], "holds 'b', and the field has no unknown"),
        (Categorical("x", 3), [1, None], "holds a missing value"),
        (Categorical("x", 3), ["a"], "takes ids; got 'a'"),
        (Categorical("x", 1, values=["a"]), [1j], "a string, a number or a time"),
        (Numeric("x"), [1, float("inf")], "infinite"),
        (Numeric("x"), ["1,5"], "1,5"),
        (Numeric("x"), [1, "high"], "'high' is neither"),
        (MultiValued("x", 3), ["1,2"], "must be a list; got '1,2'"),
        (MultiValued("x", 3, padding_idx=None), [[1], [1, 2]], "no padding_idx"),
        (Dense("x", 2), [[1, 2, 3]], "2 numbers; got 3"),
    ],
)
def test_a_bad_value_is_named(field, column, message):
    with pytest.raises(ValueError, match=f"column 'x': .*{message}"):
        encoded(column, [field])


def test_a_bad_frame_is_named():
    model = models.FieldEmbedding(infer_fields(FRAME), 2)
    with pytest.raises(ValueError, match="missing: city, user"):
        model.encode(FRAME.drop(columns=["user", "city"]))
    with pytest.raises(ValueError, match="more than one column named 'city'"):
        model.encode(pd.concat([FRAME, FRAME.city], axis=1))
    with pytest.raises(ValueError, match="kinds names 'prize'"):
        infer_fields(FRAME, kinds={"prize": Numeric})
    with pytest.raises(ValueError, match="has 1 twice"):
        Categorical("x", 2, values=[1, "1"])
    assert list(model.encode(FRAME[["user"]], only=["user"])) == ["user"]


def test_fields_without_values_take_ids_and_shared_ones_their_owners():
    assert encoded([2.0, None], [Categorical("x", 5, unknown="row")]) == [2, 5]
    fields = [Categorical("item", 3, values=[None, "p", "q"]), MultiValued("x", 3, shares="item")]
    batch = models.FiBiNET(fields, 2).encode({"item": "q", "x": [["q", "p"], ["p"]]})
    assert (batch["item"].tolist(), batch["x"].tolist()) == ([2], [[2, 1], [1, 0]])


def compact(fields):
    model = scrambled(models.MultiFS(fields, 4, 2, hidden_dims=[5]))
    model.select(keep=1.0)
    return model.compact(0)


BUILD = {
    "FiBiNET": lambda fields: scrambled(models.FiBiNET(fields, 4, [5])),
    "FiBiNETPlus": lambda fields: scrambled(models.FiBiNETPlus(fields, 4, [5])),
    "POSO": lambda fields: scrambled(models.POSO(fields, 4, ["city", "price"], [5])),
    "Ranker": lambda fields: scrambled(models.FiBiNET(fields, 4, [5])).ranker([]),
    "compact": compact,
}


@pytest.mark.parametrize("name", BUILD)
def test_values_and_scales_go_with_the_file(name):
    model = BUILD[name](infer_fields(GATED)).eval()
    expected = model(batch := model.encode(FRAME))
    assert expected.isfinite().all()
    model.save(file := io.BytesIO())
    loaded = models.load(io.BytesIO(file.getvalue()))
    assert_identical(loaded.encode(FRAME), batch)
    assert torch.equal(loaded(batch), expected)
    assert b"pandas" not in pickle.dumps(model)
    assert model(model.encode(FRAME[:0])).shape == (0,)


@pytest.mark.parametrize("name", BUILD)
def test_the_model_standardises_its_numbers(name):
    fields = infer_fields(GATED, kinds=NUMERIC)
    plain = [Numeric(f.name) if isinstance(f, Numeric) else f for f in fields]
    scaled, other = (
        (torch.manual_seed(0), BUILD[name](each).eval())[1] for each in (fields, plain)
    )
    batch = scaled.encode(FRAME)
    standard = batch | {"price": (batch["price"] - 2) / (5 / 6) ** 0.5}
    assert_close(scaled(batch), other(standard))


def test_a_request_gives_single_values():
    model = BUILD["FiBiNET"](infer_fields(GATED)).eval()
    request = {"user": 30, "city": "Oslo", "price": [1.0, 2.0], "tags": [["a"], ["b"]]}
    ranker = model.ranker(["user", "city"])
    assert_close(ranker(ranker.encode(request)), model(model.encode(pd.DataFrame(request))))


@pytest.mark.parametrize("name", ["FiBiNET", "FiBiNETPlus", "POSO"])
def test_a_warm_start_matches_rows_by_value(name):
    news = pd.DataFrame({"user": [1] * 2, "city": "Bern", "price": 90.5, "tags": [["A"]] * 2})
    tomorrow = pd.concat([news, GATED])
    old, new = (BUILD[name](infer_fields(f, kinds=NUMERIC)).eval() for f in (GATED, tomorrow))
    batch = new.encode(tomorrow.dropna(subset="price"))
    with pytest.raises(RuntimeError, match="field 'city' has other values"):
        new.load_state_dict(old.state_dict())
    new.warm_start(old.state_dict())
    assert_close(new(batch), old(old.encode(tomorrow.dropna(subset="price"))))


def test_a_checkpoint_with_as_many_values_in_another_order_is_refused():
    field = Categorical("x", 2, values="ab")
    saved = models.FieldEmbedding([field], 2).state_dict()
    with pytest.raises(RuntimeError, match="other values"):
        models.FieldEmbedding([replace(field, values="ba")], 2).load_state_dict(saved)
    saved = models.FieldEmbedding([Numeric("x")], 2).state_dict()
    with pytest.raises(RuntimeError, match="a center and a scale"):
        models.FieldEmbedding([Numeric("x", scale=2)], 2).load_state_dict(saved)


def test_a_request_needs_no_library_of_frames_and_loading_no_compiler():
    code = """
import io, sys
from gatekern.models import FiBiNET, infer_fields, load
FiBiNET(infer_fields({"a": ["x", "x"], "b": [1.5, 2.5]}), 2, [2]).save(file := io.BytesIO())
load(io.BytesIO(file.getvalue())).encode({"a": "x", "b": [2, 3]})
assert not {"pandas", "narwhals", "torch._dynamo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("column", "other"),
    [
        ([0.1, 2, 4.5], np.float32([0.1, 2, 4.5])),
        ([0.1, 2, 4.5], [Decimal("0.10"), Decimal("2.00"), Decimal("4.5")]),
        (["a", "b", "c"], [b"a", b"b", b"c"]),
        (["(0, 1]", "(1, 2]", "(2, 3]"], pd.cut([1, 2, 3], [0, 1, 2, 3])),
    ],
)
def test_other_types_of_value(column, other):
    fields = infer_fields({"x": column}, min_count=1, kinds={"x": Categorical})
    assert encoded(other, fields) == [0, 1, 2]


def test_columns_that_only_look_like_another_kind():
    assert infer_fields({"x": [[0.1, 0.2], [], [0.3, -0.5]]}) == [Dense("x", 2, limit=0.5)]
    assert infer_fields({"x": ["1.1", "1.10"] * 2})[0].values == (1.1, "1.10")
    assert encoded([{"a"}], infer_fields({"x": [{"a"}, {"a", "b"}]})) == [[1, 0]]
    with pytest.warns(UserWarning, match="column 'x': no value comes 2 times"):
        infer_fields({"x": ["a", "b"]})


@pytest.mark.parametrize("name", ["FiBiNET", "FiBiNETPlus", "POSO"])
def test_times_keep_their_differences(name):
    frame = {"price": 1.7e9 + 10 * np.arange(6), "city": ["a"] * 6}
    model = BUILD[name](infer_fields(frame, kinds={"price": Numeric})).eval()
    logits = model(model.encode(frame))
    assert (logits.dtype, len(logits.unique()) > 3) == (torch.float32, True)  # a ReLU may be flat


def test_a_warm_start_matches_what_was_read_as_numbers_and_refuses_to_guess():
    frames = {"x": ["01234", "90210"]}, {"x": [1234, 90210]}
    for order in (frames, frames[::-1]):
        old, new = (models.FieldEmbedding(infer_fields(f, min_count=1), 2) for f in order)
        new.warm_start(old.state_dict())
        assert torch.equal(new.eval()(new.encode(order[1])), old.eval()(old.encode(order[0])))
    ids = models.FieldEmbedding([Categorical("x", 5)], 2)
    for model, other, where in ((new, ids, "model"), (ids, new, "checkpoint")):
        with pytest.raises(ValueError, match=f"raw values only in the {where}"):
            model.warm_start(other.state_dict())


@pytest.mark.parametrize("scales", [(1, 1), (2, 5)])
def test_a_warm_start_takes_each_towers_own_scale(scales):
    def towers(*scales):
        sides = [[Numeric("n", center=s - 1, scale=s), Categorical("c", 3)] for s in scales]
        return models.TwoTower(*sides, 4, [3])

    old, new = scrambled(towers(*scales)), towers(7, 7)
    report = new.warm_start(old.state_dict() | {"gone": torch.ones(1)})
    batch = {"n": torch.randn(5), "c": torch.randint(3, (5,))}
    assert_close(new(batch, batch), old(batch, batch))
    assert report.unused == ["gone"]


def test_an_older_models_lists_are_padded_with_what_it_reads_as_padding():
    embed = models.FieldEmbedding([MultiValued("m", 4, padding_idx=-1, unknown="row")], 2).eval()
    embed.layout.take([entry | {"rule": 1} for entry in embed.layout.description])
    expected = embed.rows("m", [1])
    assert_close(embed(embed.encode({"m": [[1], [0, 1, 2]]}))[0], expected)


def test_odd_but_right_columns():
    frame = {
        "same": [0.3, 0.1 + 0.2] * 2,
        "pairs": [[1, 2], [2, 1]] * 2,
        "signed": [-1, "-1", 3, 3],
    }
    pairs, same, signed = infer_fields(frame, kinds={"same": Numeric})
    assert (type(pairs), same.scale, signed.values) == (MultiValued, 1, (-1, 3))
    big = [Categorical("x", 2, values=[2**60, 2**60 + 1], unknown="row")]
    assert encoded([2**60 + 1, None], big) == [1, 2]
    assert encoded([[0.5, np.nan]], [Dense("x", 2)]) == [[0.5, 0]]
    assert encoded([[1], [0, 1]], [MultiValued("x", 4, padding_idx=3)]) == [[1, 3], [0, 1]]


def test_numbers_stay_float32_for_a_half_precision_model():
    embed = models.FieldEmbedding([Numeric("x", center=1e5, scale=1e3)], 2, dtype=torch.float16)
    assert embed.encode({"x": [100_001.0]})["x"].tolist() == [100_001]
    with pytest.raises(ValueError, match="too large for float32"):
        embed.encode({"x": [1e39]})


def test_one_name_cannot_have_two_vocabularies():
    sides = [[Categorical("x", 2, values=values)] for values in (["a", "b"], ["b", "a"])]
    with pytest.raises(ValueError, match="two fields named 'x' have different values"):
        models.TwoTower(*sides, 2, [2]).encode({"x": ["a"]})
    with pytest.raises(ValueError, match="cannot have values"):
        Categorical("x", 2, values=["a", "b"], shares="y")


def test_values_and_scales_come_with_their_table_alone():
    fields = [Categorical("c", 2, values=["a", "b"]), Numeric("n", center=1, scale=2)]
    state = models.FiBiNET(fields, 2, [2]).state_dict()
    warm, partial = (models.FiBiNET([Categorical("c", 2), Numeric("n")], 2, [2]) for _ in range(2))
    warm.warm_start(state)
    assert list(warm.embedding.layout.fields) == fields
    tables = "embedding.weight", "linear.weight"
    partial.load_state_dict({k: t for k, t in state.items() if k not in tables}, strict=False)
    assert partial.embedding.layout.fields[1].scale == 1
