"""Raw columns with default settings: numbers, growing vocabularies, text, tables and serving."""

import copy
import io
import json
import pickle
import unicodedata
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from model_cases import scrambled
from raw_values import encode as encode_without_gatekern
from sklearn.metrics import roc_auc_score
from support import assert_identical
from torch.testing import assert_close

from gatekern import models
from gatekern.fields.values import Vocabulary
from gatekern.models import Categorical, Dense, MultiValued, Numeric, encoding_rules, infer_fields

pytestmark = pytest.mark.filterwarnings("error:gatekern. (column|every cell)")


def encoded(column, fields):
    return models.FieldEmbedding(fields, 2).encode({"x": column}, ["x"])["x"].tolist()


def field_of(column, **options):
    return infer_fields({"x": column}, **options)[0]


def log(rows=400, seed=0, first=0):
    rng = np.random.default_rng(seed)
    return {
        "user": rng.integers(first, first + 100, size=rows),
        "city": rng.choice(["Oslo", "Lima", f"town {seed}"], rows).tolist(),
        "price": rng.lognormal(seed, 1, rows),
        "tags": rng.choice(["a|b", "b", "", f"c|a|{seed}"], rows).tolist(),
    }


def column_and_signal(name, rows):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=rows)
    if name == "ids":
        ids = rng.integers(rows // 20, size=rows)
        return ids, signal[ids]
    price = np.exp(3 + signal)
    return {
        "price": price,
        "cents": np.round(100 * price),
        "one outlier": np.append(2**31 - 1, np.floor(price[1:])),
        "times": np.datetime64("2024-01-01", "s") + (1e4 * price).astype("m8[s]"),
    }[name], signal


@pytest.mark.parametrize("name", ["price", "cents", "one outlier", "times", "ids"])
def test_amounts_score_as_their_signal_does_and_ids_as_categories(name):
    column, signal = column_and_signal(name, 24_000)
    labels = torch.tensor(np.random.default_rng(1).logistic(size=len(column)) < signal).float()

    def score(**kinds):
        fields = infer_fields({"x": column[:16_000]}, kinds=kinds)
        model = models.FieldEmbedding(fields, 1)
        ids, optimizer = (
            model.encode({"x": column})["x"],
            torch.optim.Adam(model.parameters(), 0.03),
        )
        for batch in torch.arange(16_000).repeat(3).split(1000):
            optimizer.zero_grad()
            logits = model(ids[batch, None]).flatten()
            F.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
            optimizer.step()
        return roc_auc_score(labels[16_000:], model.eval()(ids[16_000:, None]).flatten().detach())

    best = (
        score(x=Categorical) if name == "ids" else roc_auc_score(labels[16_000:], signal[16_000:])
    )
    assert score() > best - 0.007 > 0.65


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.integers(5000, size=30_000),
        lambda rng: rng.zipf(1.2, 30_000) % 5000,
        lambda rng: rng.permutation(5000)[rng.zipf(1.2, 30_000) % 5000],
        lambda rng: (5000 * rng.random(30_000) ** 2).astype(int),
        lambda rng: rng.integers(2**63, size=5000)[rng.integers(5000, size=30_000)],
        lambda rng: 1_500_000_000 + rng.integers(5000, size=30_000),
        lambda rng: rng.integers(2000, size=30_000) + 10**6 * rng.integers(3, size=30_000),
        lambda rng: rng.integers(5000, size=30_000) * (rng.random(30_000) < 0.6),
        lambda rng: 10**15 + rng.integers(45, size=200),
    ],
    ids=["level", "ranked", "shuffled", "gentle", "hashed", "as times", "blocks", "guests", "few"],
)
def test_ids_keep_every_row_that_they_have_as_categories(draw):
    ids = draw(np.random.default_rng(0))
    assert field_of(ids).values == field_of(ids, kinds={"x": Categorical}).values


def test_a_name_settles_what_level_counts_cannot():
    names = "user_id", "itemId", "paid", "country", "account", "price_cents", "viewCount"
    fields = infer_fields(dict.fromkeys(names, [*range(50)] * 2) | {"tab": [1, 2] * 50})
    assert [f.name for f in fields if not f.edges] == ["itemId", "tab", "user_id"]
    assert [f.name for f in fields if not f.values] == ["price_cents", "viewCount"]


PAIRED = Categorical("x", 6, unknown="row", values=[1, 2, 30], edges=[5, 10])


def test_a_value_reads_its_own_row_and_its_buckets():
    embed = models.FieldEmbedding([PAIRED], 3).eval()
    ids = embed.encode({"x": [1, "2", 30, 3, 5, 7.5, 1e30, None, "?"]})
    assert ids["x"].tolist() == [0, 1, 2, 3, 4, 4, 5, 6, 6]
    rows, second = embed.weight, [3, 3, 5, 6, 6, 6, 6]
    assert_close(embed(ids)[:, 0], (rows + rows[second])[ids["x"]])
    assert embed.layout.places[0].second_ids().tolist() == second


@pytest.mark.parametrize("others", [[], [Numeric("n"), MultiValued("m", 4)]])
def test_second_rows_beside_other_fields(others):
    wide = Categorical("y", 7, unknown="row", values=[0, 9], edges=[1, 2, 3, 4])
    fields = [Categorical("c", 3), PAIRED, *others, wide]
    batch = {name: torch.arange(9) % n for name, n in (("c", 3), ("x", 8), ("y", 9))}
    batch |= {"n": torch.randn(9), "m": torch.randint(4, (9, 3))}
    embed = scrambled(models.FieldEmbedding(fields, 3)).eval()
    alone = torch.cat([embed(batch, [field.name]) for field in fields], 1)
    assert_close(embed(batch), alone)
    assert_close(torch.export.export(embed, (batch,)).module()(batch), alone)


def compact(fields):
    model = scrambled(models.MultiFS(fields, 4, 2, hidden_dims=[5]))
    model.select(keep=1.0)
    return model.compact(0)


BUILD = {
    "FiBiNET": lambda fields: scrambled(models.FiBiNET(fields, 4, [5])),
    "FiBiNETPlus": lambda fields: scrambled(models.FiBiNETPlus(fields, 4, [5])),
    "POSO": lambda fields: scrambled(models.POSO(fields, 4, ["user"], [5])),
    "Ranker": lambda fields: scrambled(models.FiBiNET(fields, 4, [5])).ranker(["city"]),
    "compact": compact,
}


@pytest.mark.parametrize("name", BUILD)
def test_every_model_keeps_its_fields_and_bounds_its_logits(name):
    fields, frame = infer_fields(log()), log() | {"city": "Oslo"}
    assert fields[-1].values
    assert fields[-1].edges
    model = BUILD[name](fields).eval()
    model.save(file := io.BytesIO())
    loaded = models.load(io.BytesIO(file.getvalue()))
    assert loaded.fields == model.fields == copy.deepcopy(model).fields == fields
    assert pickle.loads(pickle.dumps(model)).fields == fields
    assert torch.equal(loaded(loaded.encode(frame)), model(model.encode(frame)))
    few = {"city": "Oslo", "tags": "a", "user": [1000, 999_999], "price": [1000, 1e300]}
    assert_close(*model(model.encode(few)))


@pytest.mark.parametrize("name", ["FiBiNET", "POSO"])
def test_skipping_repeated_ids_gives_the_gradients_of_every_sample(name):
    frame = {key: column for key, column in log(4096).items() if key != "tags"}
    frame["user"] %= 40
    fields = [replace(field, unknown_rate=0) for field in infer_fields(frame)]
    model = (
        scrambled(models.FiBiNET(fields, 16, [64])) if name == "FiBiNET" else BUILD[name](fields)
    )
    batch, plain = model.encode(frame), copy.deepcopy(model).double()
    for each in (plain.embedding, getattr(plain, "codes", plain.embedding)):
        each.register_forward_hook(lambda *_: None)  # nothing may be skipped past a hook
    for each in (model, plain):
        each(batch).mean().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm()


def test_multifs_gates_a_values_row_and_its_buckets_apart():
    model = models.MultiFS(
        [replace(PAIRED, unknown_rate=0), MultiValued("m", 3)], 4, 1, hidden_dims=[3]
    )
    batch = {"x": torch.tensor([2]), "m": torch.tensor([[1, 0]])}
    model(batch, torch.tensor([0]), torch.tensor([1.0])).total.backward()
    assert model.embedding.seen.value.nonzero().flatten().tolist() == [2, 5, 8]


def test_a_vector_cannot_exceed_what_training_saw():
    assert encoded([[999_999, 0.5]], [field_of([[0.5, -2.0], [1.5, 1.0]])]) == [[2, 0.5]]


def test_a_frequent_amount_has_a_bucket_to_itself_in_any_precision():
    prices = np.append(np.linspace(0.01, 1, 500), [0.1] * 100)
    for served in (np.float32, np.float64):
        below, own, above = encoded(served([0.098, 0.1, 0.102]), [field_of(np.float32(prices))])
        assert below < own < above
    assert field_of([0.3, 0.1 + 0.2] * 9).edges == ()


@pytest.mark.parametrize("name", ["FiBiNET", "FiBiNETPlus", "POSO"])
def test_a_grown_model_predicts_every_row_as_it_did(name):
    old, today = BUILD[name](infer_fields(log())).eval(), log(seed=1, first=70)
    today["price"] = today["price"].round()
    fields = infer_fields(today, known=old.fields)
    for before, after in zip(old.fields, fields, strict=True):
        assert set(before.values) < set(after.values) or before == after
        assert getattr(before, "edges", None) == getattr(after, "edges", None)
    assert fields[0].values == ("Lima", "Oslo", "town 0", "town 1")
    (new := BUILD[name](fields).eval()).warm_start(old.state_dict())
    for frame in (log(), today):
        assert_close(new(new.encode(frame)), old(old.encode(frame)))


@pytest.mark.parametrize(
    ("column", "kind", "lost"),
    [
        (["a", "a", "c", "c"], Categorical, "1 trained values, such as 'b'"),
        ([1.5, 2.5], Numeric, "its kind, as it was Categorical and is now Numeric"),
    ],
)
def test_a_warm_start_forgets_only_when_told_to(column, kind, lost):
    old = models.FieldEmbedding([field_of([*"aabb"])], 2)
    new = models.FieldEmbedding([field_of(column, kinds={"x": kind})], 2)
    before = new.weight.clone()
    with pytest.raises(ValueError, match=f"field 'x' would lose {lost}"):
        new.warm_start(old.state_dict())
    assert torch.equal(new.weight, before)
    assert new.warm_start(old.state_dict(), forget=True).forgotten == {"x": lost}
    assert torch.equal(new.weight[0], old.weight[0]) == (kind is Categorical)


def test_other_buckets_are_refused_or_start_from_the_old_ones():
    old, new = (models.FieldEmbedding([field_of(x)], 2) for x in ([0.5, 1.5, 2.5], [1.25, 2.5, 9]))
    with pytest.raises(RuntimeError, match="other values"):
        new.load_state_dict(old.state_dict())
    with pytest.raises(ValueError, match="would lose its buckets"):
        new.warm_start(old.state_dict())
    new.warm_start(old.state_dict(), forget=True)
    assert torch.equal(new.weight, old.weight[[0, 1, 2, 3]])
    bare = models.FieldEmbedding([Categorical("x", 3, unknown="row")], 2)
    bare.load_state_dict(old.state_dict())
    assert bare.fields[0].edges == (1, 2)


def test_fractions_in_a_field_of_a_few_whole_numbers_are_named():
    with pytest.warns(UserWarning, match=r"column 'x': it now holds 1\.5"):
        field_of([1.5, 2], known=[field_of([1, 2, 2, 1])])


def test_known_fields_keep_their_order_and_settings():
    known = [
        Numeric("z", center=3),
        Categorical("absent", 2, values="ab"),
        Categorical("hashed", 9, unknown="hash"),
        MultiValued("m", 2, values=["a", None], padding_idx=-1, dim=3),
        Categorical("zip", 1, values=[1234], unknown="row"),
    ]
    frame = {"z": [7, 9], "hashed": [1, 1], "m": [["b"], []], "new": [1, 1]}
    fields = infer_fields(frame | {"zip": ["01234", "01234", "K1A", "K1A"]}, known=known)
    assert fields[:3] == known[:3]
    assert fields[3] == replace(known[3], num_values=3, values=["a", "b", None])
    assert (fields[4].values, fields[5].name) == ((1234, "01234", "K1A"), "new")


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(["8.1", "10.3"] * 2, dtype="category"),
        pd.Series([8.1, 10.3] * 2, dtype="category"),
        pl.Series(["8.1", "10.3"] * 2, dtype=pl.Categorical),
        pa.array(["8.1", "10.3"] * 2).dictionary_encode(),
    ],
)
def test_a_category_type_is_categorical(column):
    assert (field_of(column).values, field_of(column).edges) == ((8.1, 10.3), None)


TIMES = [datetime(2024, 1, 1, 12) + timedelta(hours=7 * i) for i in range(40)]


@pytest.mark.parametrize(
    "column",
    [
        TIMES,
        [str(t) for t in TIMES],
        [t.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=8))).isoformat() for t in TIMES],
        np.array(TIMES, "M8[ns]"),
        pd.Series(TIMES).dt.tz_localize("UTC").dt.tz_convert("Etc/GMT-8"),
        pl.Series(TIMES),
        pa.array(TIMES, pa.timestamp("ms", "+08:00")),
    ],
)
def test_times_are_the_same_in_every_type(column):
    field = field_of(np.array(TIMES, "M8[s]"))
    assert field_of(column) == field
    assert field_of(column).edges == field.edges
    assert encoded(column, [field]) == sorted(encoded(TIMES, [field]))
    assert encoded([pd.NaT, date(2030, 1, 1), np.datetime64("NaT")], [field]) == [16, 15, 16]


BIG = [2**64 - 1, 2**64 - 2, None]


@pytest.mark.parametrize(
    "column",
    [
        BIG,
        [str(BIG[0]), f" {BIG[1]}", ""],
        [Decimal(BIG[0]), Decimal(BIG[1]), Decimal("NaN")],
        pd.Series(BIG, dtype="UInt64"),
        pd.Series(BIG, dtype="uint64[pyarrow]"),
        pl.Series(BIG, dtype=pl.UInt64),
        pa.array(BIG, pa.uint64()),
    ],
)
def test_long_ids_stay_exact_and_hash_alike(column):
    assert encoded(column, [field_of(column, min_count=1)]) == [1, 0, 2]
    hashed = [Categorical("x", 10, unknown="hash")]
    assert encoded(column, hashed) == [*encoded(np.array(BIG[:2], np.uint64), hashed), 10]
    assert len(set(encoded(column, hashed))) == 3


def test_text_hashes_to_the_same_id_in_every_release():
    assert encoded(["a", " a", "7"], [Categorical("x", 9, unknown="hash")]) == [8199323203] * 2 + [
        7
    ]


def test_ids_longer_than_any_number_type_stay_exact():
    ids = [10**40, 10**40 + 1]
    assert encoded(list(map(str, ids)), [field_of(ids * 2)]) == [0, 1]


PRICES = [f"{i}.25" for i in range(50)]


@pytest.mark.parametrize("mark", ["?", "\\N", "NULL", "n/a", "-", " "])
@pytest.mark.parametrize("prices", [PRICES, [str(i) for i in range(50)]])
def test_a_mark_among_numbers_is_a_missing_number(prices, mark):
    field = field_of([*prices, mark])
    assert field == field_of([*prices, None])
    assert encoded([mark], [field]) == [field.num_values]


@pytest.mark.parametrize("cell", ["1,200.50", "$12.50", "12,5", "1 200", "12.5%", "12..5"])
def test_a_formatted_number_is_named(cell):
    with pytest.raises(ValueError, match="column 'x'") as caught:
        field_of([*PRICES, cell])
    assert repr(cell) in str(caught.value)
    with pytest.raises(ValueError, match=r"column 'x'.* neither a plain number"):
        encoded([cell], [field_of(PRICES)])


def test_what_may_be_a_number_or_a_list_is_named():
    with pytest.warns(UserWarning, match="column 'x': it is taken as categories, as '39,68'"):
        field_of(["39", "39,68"] * 2)
    with pytest.raises(ValueError, match=r"column 'x': '1,000\.50'"):
        field_of([f"1,{i:03}.50" for i in range(50)])


@pytest.mark.parametrize(
    ("column", "kinds"),
    [
        (["1|2", "2", "3 | 1|2", None], {}),
        (["1,2", "2", "3,1,2", ""], {}),
        (["1,2", 2, "3,1,2", float("nan")], {"x": MultiValued}),
    ],
)
def test_tags_in_text(column, kinds):
    field = field_of(column, kinds=kinds)
    assert encoded(column, [field]) == [[1, 2, 0], [2, 0, 0], [3, 1, 2], [0, 0, 0]]
    assert encoded([[2, 1]], [field]) == [[2, 1]]


SHOWN = {"item": ["p", "q", "p", "q"], "x": [["p", "r"], ["r"], [], ["q", "p"]]}


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_history_shares_an_inferred_items_rows(by_hand):
    item, history = infer_fields(SHOWN, shares={"x": "item"})
    assert item.values == ("p", "q", "r")
    if by_hand:
        history = MultiValued("x", item.num_values, shares="item", unknown="row")
    model = scrambled(models.FiBiNET([item, history], 3, [2])).eval()
    batch, (p, q, r) = model.encode(SHOWN), model.rows("item")
    assert_close(model.embedding(batch)[:, 1], torch.stack([(p + r) / 2, r, 0 * p, (q + p) / 2]))
    assert_close(model.linear(batch)[0, 1], model.linear.rows("x", [0, 2]).mean(0))
    fields = infer_fields({"item": ["a"], "x": [["a"]]}, known=model.fields)
    assert [field.num_values for field in fields] == [4, 4]
    (grown := models.FiBiNET(fields, 3, [2]).eval()).warm_start(model.state_dict())
    assert_close(grown(grown.encode(SHOWN)), model(batch))


def test_the_fields_of_two_towers_still_share():
    item, history = infer_fields(SHOWN, shares={"x": "item"})
    model = models.TwoTower([history], [item], 3, [2])
    assert model.fields == [history, item]
    assert model.encode(SHOWN)["x"][3, 0] == 1


def test_a_history_of_items_with_buckets_reads_their_own_rows():
    fields = [replace(PAIRED, name="item"), MultiValued("x", 6, shares="item", unknown="row")]
    model = scrambled(models.FiBiNET(fields, 3, [2])).eval()
    batch = model.encode({"item": 1, "x": [[1, 7]]})
    assert_close(model.embedding(batch)[0, 1], model.rows("item", [0, 6]).mean(0))


def test_spaces_and_normal_forms_do_not_matter_and_an_exact_match_comes_first():
    composed, apart = "Köln", unicodedata.normalize("NFD", "Köln")
    assert field_of([composed, f" {apart}\n", "7 ", "\uff17"]).values == (7, composed)
    stored = [Categorical("x", 4, values=[" a", "a", apart, " b"], unknown="row")]
    assert encoded([" a", "a", "a ", composed, "b", "b\u00a0", "c"], stored) == [
        0,
        1,
        1,
        2,
        3,
        3,
        4,
    ]


@pytest.mark.parametrize("size", [50, 5000])
def test_a_vocabulary_of_any_size_finds_its_values(size):
    values = [None, " odd", *range(size), *(f"u{i}" for i in range(size))]
    field = Categorical("x", len(values), values=values, unknown="row")
    for cells in (values[1:], [str(value) for value in values[1:]]):
        assert encoded(cells, [field]) == list(range(1, len(values)))
    assert encoded(np.arange(size + 1), [field]) == [*range(2, size + 2), len(values)]
    cells = ["odd", "3.0", True, "\u3175", None, "None"]  # in memory, U+3175 is "u1"
    assert encoded(cells, [field]) == [1, 5, 3, *[len(values)] * 3]
    assert [encoded(cell, [field])[0] for cell in cells] == encoded(cells, [field])
    assert Vocabulary(values).lookup.get_all([f"v{i}" for i in range(size)]).max() == -1


def test_a_column_that_is_unknown_throughout_is_named():
    days = [field_of(["2024-01-01", "2024-01-02"] * 2)]
    with pytest.warns(UserWarning, match="every cell of column 'x'.*'2024-01-01'") as caught:
        encoded(["01/02/2024"] * 500, days)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="every cell of column 'x'"):
        encoded([None] * 500, days)
    encoded(["01/02/2024"] * 499 + [date(2024, 1, 2)], days)
    encoded(["01/02/2024"] * 20, days)
    with pytest.warns(UserWarning, match="every cell of column 'x' is far outside") as caught:
        encoded([1.7e12] * 500, [field_of(TIMES)])
    assert caught[0].filename == __file__
    encoded([datetime(2040, 1, 1)] * 500, [field_of(TIMES)])
    encoded([None] * 500, [field_of(["a", "a", None])])


def with_lists(rows=60):
    frame = log(rows) | {"seen": [[2**60 + i % 3, 1][: i % 3] for i in range(rows)]}
    return frame | {"title": [[0.5 + i, 1.5] if i else None for i in range(rows)]}


@pytest.mark.parametrize(
    "table", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch], ids=lambda f: f.__name__
)
def test_any_table_whole_or_in_parts(table):
    fields = infer_fields(frame := with_lists())
    assert infer_fields(table(frame)) == fields
    parts = ({key: column[i : i + 25] for key, column in frame.items()} for i in (0, 25, 50))
    assert infer_fields(map(table, parts)) == fields
    model = models.FieldEmbedding(fields, 2)
    assert_identical(model.encode(table(frame)), model.encode(frame))


def test_a_long_log_of_amounts_is_summed_up_in_bounded_memory():
    parts = [{"x": np.random.default_rng(i).random(50_000) + i} for i in range(4)]
    assert_close(
        field_of(np.concatenate([p["x"] for p in parts])).edges,
        infer_fields(iter(parts))[0].edges,
        rtol=0,
        atol=1e-3,
    )
    (field,) = infer_fields(iter(parts), kinds={"x": Numeric})
    assert (field.center, field.scale) == pytest.approx((2, 4 / 12**0.5), abs=1e-2)


def test_one_long_list_does_not_pad_the_others():
    lists = [[1, 2]] * 200 + [[3] * 2000 + [1]]
    ids = torch.tensor(encoded(lists, [field := field_of(lists)]))
    assert (field.max_length, ids.shape, ids[-1, -2:].tolist()) == (64, (201, 64), [3, 1])
    assert field_of([[1] * 100] * 5).max_length == 100


def test_a_file_holds_each_vocabulary_once():
    model = models.FiBiNET(infer_fields(SHOWN, shares={"x": "item"}), 2, [2])
    model.save(file := io.BytesIO())
    tensors = safetensors.torch.load(file.getvalue())
    assert [bytes(t) for key, t in tensors.items() if ".values." in key] == [b'["p","q","r"]']
    loaded = models.load(io.BytesIO(file.getvalue()))
    assert loaded.linear.fields[1].values is loaded.fields[0].values
    assert "lookup" in vars(loaded.fields[0].values)  # no request waits for the index


def test_encode_follows_a_checkpoint_that_is_loaded_later():
    model = models.FieldEmbedding([Categorical("x", 2)], 2)
    assert model.encode({"x": 1})["x"] == 1
    model.load_state_dict(
        models.FieldEmbedding([Categorical("x", 2, values=[1, 0])], 2).state_dict()
    )
    assert model.encode({"x": 1})["x"] == 0


def test_a_subclass_of_a_field_has_the_kind_of_its_base_in_the_rules():
    class City(Categorical):
        pass

    assert encoding_rules([City("city", 2)])["city"]["kind"] == "Categorical"


def test_a_server_without_gatekern_encodes_alike():
    frame = with_lists() | {"time": TIMES + TIMES[:20], "flag": [True, False] * 30}
    frame |= {"n": list(range(60)), "hashed": ["a"] * 60, "item": [1] * 60}
    kinds = {"n": Numeric, "hashed": Categorical("hashed", 5, unknown="hash")}
    fields = infer_fields(frame, kinds=kinds, shares={"seen": "item"})
    rules = json.loads(json.dumps(encoding_rules(fields)))
    request = {
        "user": ["39", 39, "39.0", " 7", 1e6, None, "guest"],
        "city": ["Oslo", " Lima ", "Bern", "", None],
        "price": ["1.5", 0.2, None, "?", 1e30],
        "tags": ["a|b", "c", "", None, ["b", "z"]],
        "seen": [[1, 2**60 + 1], [], list(range(100))],
        "title": [[1e9, None], None],
        "time": ["2024-01-05 10:00", "2024-01-05T10:00:00+08:00", 1.7044e9, None],
        "flag": [True, "False", 0],
        "n": [3, "4.5"],
        "hashed": ["a", 3, 2**64 - 1, None],
        "item": [1, 5],
    }
    got = {k: torch.from_numpy(v) for k, v in encode_without_gatekern(rules, request).items()}
    assert_close(
        got, models.FieldEmbedding(fields, 2).encode(request), equal_nan=False, atol=0, rtol=0
    )


ODD_NAMES = ["user id", "class", "价格", "2nd", "it's", "torch", "input", "model"]


def exported_case():
    fields = [replace(PAIRED, name=name) for name in ODD_NAMES]
    fields += [Numeric("time", center=1.7e9 + 0.3, scale=10), Dense("title", 2)]
    model = scrambled(models.FiBiNET(fields, 2, [3], activation="tanh")).eval()
    frame = dict.fromkeys(ODD_NAMES, (1, 30, 7)) | {"time": [1.7e9 + 5, None, 1.7e9 - 7]}
    batch = model.encode(frame | {"title": [[0.5, 1], None, [1, 2]]})
    with_nan = batch | {"time": batch["time"].clone(), "title": batch["title"].clone()}
    with_nan["time"][1] = with_nan["title"][1] = torch.nan
    return model, models.export(model, batch), with_nan, model(batch).detach()


def test_any_name_exports_and_nan_is_a_missing_number():
    model, program, batch, expected = exported_case()
    assert_close(program.module()(**batch), expected)
    torch.export.save(program, file := io.BytesIO())
    rules = encoding_rules(model.fields)
    by_keyword = {rules[name]["keyword"]: t for name, t in batch.items()}
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(**by_keyword), expected)


@pytest.mark.integration
def test_onnx_keeps_a_times_digits(tmp_path):
    import onnxruntime

    _, program, batch, expected = exported_case()
    torch.onnx.export(program, f=tmp_path / "model.onnx", input_names=list(batch), verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(None, {name: t.numpy() for name, t in batch.items()})
    assert_close(torch.from_numpy(logits), expected)


@pytest.mark.parametrize("as_matrix", [False, True])
def test_a_categorical_padding_reads_zeros_and_learns_nothing(as_matrix):
    field = Categorical("x", 3, padding_idx=0, unknown="row", unknown_rate=0.9)
    embed, ids = models.FieldEmbedding([field], 2), torch.tensor([0, 0, 0, 0, 1])
    vectors = embed(ids[:, None] if as_matrix else {"x": ids})
    vectors.sum().backward()
    assert vectors.abs().sum((1, 2)).nonzero().tolist() == [[4]]
    assert (embed.weight.grad[0].tolist(), embed.weight.grad.sum()) == ([0, 0], 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replace(PAIRED, unknown="raise"), 'needs unknown="row"'),
        (lambda: replace(PAIRED, edges=[5, 5]), "ascending order"),
        (lambda: replace(PAIRED, values=[2, 1, 30]), "sorted integers"),
        (lambda: replace(PAIRED, num_values=3), "less its 3 buckets"),
        (lambda: field_of([1], kinds={"x": int}), "column 'x': its kind must be"),
        (lambda: field_of([1], shares={"x": "y"}), "shares names 'y'"),
        (lambda: field_of(["u1"], known=[PAIRED]), "column 'x': 'u1' is neither"),
        (lambda: field_of([[1], "a"]), "must be a list; got 'a'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", ["FiBiNET", "FiBiNETPlus", "POSO", "compact"])
@pytest.mark.parametrize("request_fields", [["user", "tags"], ["city", "price"]])
def test_a_ranker_reads_second_rows_and_shared_lists(name, request_fields):
    frame = log() | {"seen": [["Lima", "Oslo"], ["Lima"], [], ["Bern"]] * 100}
    fields = infer_fields(frame, shares={"seen": "city"})
    model = BUILD[name]([*fields, Categorical("padded", 3, padding_idx=1)]).eval()
    batch = model.encode(frame | {"user": frame["user"] + 20, "padded": np.arange(400) % 3})
    batch |= {key: batch[key][:1] for key in request_fields}
    assert_close(model.ranker(request_fields)(batch), model(batch), rtol=1e-4, atol=1e-4)
