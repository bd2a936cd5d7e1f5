import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from captum.attr import FeatureAblation
from polars.testing import assert_frame_equal
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline

from captum_amortized import FastAblation, FastSHAP, TableModel, compare
from tests.helpers import quick_fit, rows

POLARS = pl.DataFrame(
    {
        "x": [1.5, -2.0, 0.25, 4.0],
        "city": ["Oslo", None, "Rome", "Oslo"],
        "float": [1.0, None, float("nan"), float("inf")],
        "count": pl.Series([1, None, 3, 4], dtype=pl.Int8),
        "id": [2**60 + 1, None, 3, 4],
        "flag": [True, None, False, True],
        "size": pl.Series(["S", "L", None, "S"], dtype=pl.Enum(["S", "M", "L"])),
        "kind": pl.Series(["b", "a", None, "b"], dtype=pl.Categorical),
        "price": [Decimal("1.10"), Decimal("0.07"), None, Decimal("123456.78")],
        "day": [date(2020, 1, 1), None, date(1960, 2, 3), date(2021, 1, 1)],
        "moment": [datetime(2020, 1, 1, 1, 2, 3, 456789, UTC), None] * 2,
        "wait": [timedelta(seconds=5), None, timedelta(days=-2), timedelta(0)],
        "clock": [time(1, 2), None, time(3), time(3)],
        "tags": [["a"], [], None, ["a", "b"]],
        "point": [{"u": 1}, {"u": 2}, None, {"u": 1}],
        "nothing": [None] * 4,
    }
).with_columns(local=pl.col("moment").dt.convert_time_zone("Europe/Oslo"))
OBJECTS = pd.DataFrame(
    {
        "x": [1.5, -2.0, 0.25, 4.0],
        "number": pd.Series([1.0, None, np.nan, 2.5], dtype=object),
        "price": [Decimal("1.10"), Decimal("0.07"), None, Decimal("5")],
        "long": [Decimal("0.12345678901234567890123")] * 4,
        "day": [date(2020, 1, 1), None, date(1960, 2, 3), date(2021, 1, 1)],
        "tags": [["a"], [], None, ["a", "b"]],
        "far": [np.inf, -np.inf, np.nan, 1.0],
        "sparse": pd.arrays.SparseArray([0.0, 1.5, 0.0, 0.0], fill_value=0),
    }
)


def assert_same_arrow(first, second):
    assert first.schema == second.schema
    assert repr(first.to_pydict()) == repr(second.to_pydict())


def assert_same_pandas(first, second):
    pd.testing.assert_frame_equal(first, second, check_exact=True)
    assert first.isin([None]).equals(second.isin([None]))


class Recorder:
    def __init__(self):
        self.tables = []

    def predict(self, table):
        self.tables.append(table)
        return np.array(table["x"], dtype=float)


MANY = [0, 1, 2, 3] * 8
ARROW = POLARS[MANY].to_arrow()


@pytest.mark.parametrize(
    ("table", "assert_same"),
    [
        (POLARS[MANY], assert_frame_equal),
        (ARROW, assert_same_arrow),
        (
            ARROW.to_pandas(types_mapper=pd.ArrowDtype),
            lambda *x: assert_same_arrow(*map(pa.table, x)),
        ),
        (OBJECTS.iloc[MANY].reset_index(drop=True), assert_same_pandas),
    ],
    ids=["polars", "arrow", "pandas of arrow", "pandas of objects"],
)
def test_the_model_gets_the_type_of_table_and_the_cells_that_it_was_given(
    table, assert_same, tmp_path
):
    model = Recorder()
    fitted = quick_fit(FastSHAP(model), table, epochs=1)
    fitted.save_pretrained(tmp_path)
    assert {type(x) for x in model.tables} == {type(table)}
    for explainer in (
        fitted,
        FastSHAP.from_pretrained(tmp_path, model),
        FastSHAP.from_pretrained(tmp_path, TableModel(model, table)),
    ):
        wrapper = explainer.forward_func
        wrapper(wrapper.encode(table))
        assert_same(model.tables[-1], table)
        assert explainer.explain(table[:4]) == fitted.explain(table[:4])


def test_a_function_may_use_polars_expressions():
    def rent(frame):
        return frame.select(pl.col("x") + 10 * pl.col("city").is_null()).to_series()

    frame = POLARS[MANY].select("x", "city")
    explainer = quick_fit(FastSHAP(TableModel(rent, frame), output="regression"), frame)
    found = explainer.explain(pl.DataFrame({"x": [1.0, 1.0], "city": [None, "Bern"]}))
    assert [(one.value, one.values[1]) for one in found] == [(11, "missing"), (1, "Bern")]


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_a_sparse_matrix_stays_sparse(kind, tmp_path):
    class SparseOnly(LogisticRegression):
        def predict_proba(self, x):
            assert type(x) is kind
            return super().predict_proba(x)

    x = kind(rows(60, 4).numpy().clip(min=0))
    model = SparseOnly().fit(x, x.toarray()[:, 1] > 0)
    quick_fit(FastAblation(model), x).save_pretrained(tmp_path)
    explainer = FastAblation.from_pretrained(tmp_path, model)
    found = explainer.explain(x)
    np.testing.assert_allclose([y.probabilities for y in found], model.predict_proba(x), atol=1e-6)
    assert [y.label for y in explainer.iter_explain(iter([x, x]))] == [y.label for y in found] * 2


def test_a_pipeline_of_dictionaries_gets_dictionaries():
    records = [{"x": 1.5, "city": "Oslo"}, {"x": 0.5}, {"city": "Ayr", "tags": ["a", "b"]}] * 10
    model = make_pipeline(DictVectorizer(), LinearRegression()).fit(records, [1, 2, 4] * 10)
    found = quick_fit(FastAblation(model), records).explain(records[:3])
    assert [one.value for one in found] == pytest.approx([1, 2, 4])


@pytest.mark.parametrize("share", [0.3, 0.7])
def test_a_column_that_is_1_or_missing_leads(share):
    frame = pd.DataFrame(rows(300, 3).numpy(), columns=list("abc"))
    is_set = np.random.default_rng(0).random(300) < share
    frame["flag"] = np.where(is_set, 1.0, np.nan)
    model = HistGradientBoostingClassifier(max_iter=10, learning_rate=0.5).fit(frame, is_set)
    explainer = quick_fit(FastSHAP(model), frame, max_queries=2000, epochs=10)
    assert {one.top(1)[0][0] for one in explainer.explain(frame)} == {"flag"}


@pytest.mark.parametrize("removal", ["mode", pd.DataFrame({"a": [1, 1], "b": [1, 5]})])
def test_a_cell_that_equals_what_removal_gives_scores_zero(removal):
    frame = pd.DataFrame({"a": [1, 1, 2] * 10, "b": [5, 1, 1] * 10})
    table = TableModel(LinearRegression().fit(frame, frame["a"] + frame["b"]), frame, removal)
    [found] = quick_fit(FastAblation(table), frame).explain(frame[:1])
    assert [score == 0 for score in found.scores] == [True, False]


def test_a_huge_cell_reaches_the_model_and_is_named():
    frame = pd.DataFrame(rows(60, 2).double().numpy(), columns=["x", "other"])
    explainer = quick_fit(FastSHAP(model := Recorder()), frame)
    with pytest.warns(UserWarning, match="Values of 'other' lie far outside"):
        [found] = explainer.explain(frame[:1].assign(other=1e30))
    assert np.isfinite(found.scores).all()
    assert any((table["other"] == 1e30).any() for table in model.tables)


class NameLength:
    def predict(self, frame):
        return frame["x"].to_numpy() + np.array([len(city) for city in frame["city"]])


def towns(*cities, dtype=None):
    return pd.DataFrame({"x": np.arange(len(cities)) % 3, "city": pd.Series(cities, dtype=dtype)})


@pytest.fixture(scope="module", params=[None, "category"])
def explainer(request):
    return quick_fit(FastAblation(NameLength()), towns(*["Oslo", "Ayr"] * 20, dtype=request.param))


def saved_bytes(explainer, folder):
    explainer.save_pretrained(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_explaining_new_values_changes_nothing_in_the_explainer(explainer, tmp_path):
    table, private = explainer.forward_func, towns("12 Private Lane", "Oslo", "Paris")
    before = saved_bytes(explainer, tmp_path), pickle.dumps(vars(table))
    assert [one.value for one in explainer.explain(private, refine=2)] == [15, 5, 7]
    assert [one.value for one in explainer.iter_explain(iter(private.to_dict("records")))] == [
        15,
        5,
        7,
    ]
    explainer.evaluate(private)
    compare(table, private, [explainer, FeatureAblation], show_progress=False)
    assert (saved_bytes(explainer, tmp_path), pickle.dumps(vars(table))) == before


def test_encode_keeps_new_values_for_decode_but_not_for_saving(explainer, tmp_path):
    table, private = explainer.forward_func, towns("12 Private Lane", "Oslo", "Paris")
    before = saved_bytes(explainer, tmp_path)
    encoded = table.encode(private).clone()
    assert table.decode(encoded)["city"].tolist() == private["city"].tolist()
    expected = [one.scores for one in explainer.explain(private)]
    np.testing.assert_allclose(explainer.attribute(encoded), expected, atol=1e-5)
    assert saved_bytes(explainer, tmp_path) == before
    assert b"Private" not in pickle.dumps(table)


def test_threads_may_share_an_explainer_and_its_table(explainer):
    def value(length):
        frame, table = towns("z" * length), explainer.forward_func
        return explainer.explain(frame)[0].value, table(table.encode(frame)).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(value, range(1, 17))) == [(n, n) for n in range(1, 17)]


def test_a_fit_learns_the_categories_that_its_table_model_lacks(tmp_path):
    table = TableModel(NameLength(), towns("Oslo", "Ayr"))
    quick_fit(FastAblation(table), towns(*["Oslo", "Paris"] * 20)).save_pretrained(tmp_path)
    loaded = FastAblation.from_pretrained(tmp_path, NameLength()).forward_func
    assert loaded.encode(towns("Ayr", "Oslo", "Paris"))[:, 1].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "stream",
    [
        lambda frame: iter(frame.to_dict("records")),
        lambda frame: iter([frame[:4], frame[4:]]),
        lambda frame: frame,
        lambda frame: iter([[1, "Oslo"]] * 6 + [[1], [1, "Oslo"]]),
    ],
)
def test_an_error_gives_the_row_in_the_whole_stream(explainer, stream):
    frame = towns(*["Oslo"] * 8).assign(x=[1, 1, 1, 1, 1, 1, "many", 1])
    with pytest.raises((TypeError, ValueError), match="See row 6 "):
        list(explainer.iter_explain(stream(frame), chunk_size=4))
