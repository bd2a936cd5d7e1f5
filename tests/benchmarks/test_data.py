"""The download code, run on local files in the sources' formats, and the recorded checksums."""

import json
import zipfile

import pandas as pd
import pytest

from benchmarks import checksums, data
from benchmarks.checksums import DifferentData

pytestmark = pytest.mark.filterwarnings("error::benchmarks.checksums.DifferentData")


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A folder that stands in for the hosts of Adult, AG News and Yelp."""
    monkeypatch.delenv("CAPTUM_AMORTIZED_DATA", raising=False)
    monkeypatch.setattr(data, "fetch", lambda url: tmp_path / url.rpartition("/")[2])
    monkeypatch.setattr(data, "_AG_NEWS", str(tmp_path))
    monkeypatch.setattr(data, "_YELP", str(tmp_path))
    return tmp_path


def write_adult(folder, name, lines):
    with zipfile.ZipFile(folder / "adult.zip", "a") as archive:
        archive.writestr(name, "\n".join(lines) + "\n\n")


def test_adult_is_read_from_its_official_files(sources):
    row = "30, {}, 1000, Masters, 14, Divorced, Sales, Unmarried, Other, Female, 0, 5, 40, Peru, {}"
    write_adult(sources, "adult.data", [row.format("Private", ">50K")])
    lines = ["|1x3 Cross validator", row.format("?", "<=50K."), row.format("Private", ">50K.")]
    write_adult(sources, "adult.test", lines)
    with pytest.warns(DifferentData):
        train, test = data.table("adult", "train"), data.table("adult", "test")
    assert (list(train["label"]), list(test["label"])) == ([1], [0, 1])
    assert list(test["workclass"].fillna("missing")) == ["missing", "Private"]
    assert (list(test["age"]), list(test["capital_loss"])) == ([30, 30], [5, 5])


def test_an_ag_news_text_is_the_description_without_escapes(sources):
    story = r"Bolt  amp; Nut #39;s  quot;best\year quot; earns  #36;5 &lt;b&gt;more..."
    (sources / "test.csv").write_text(f'"3","A title","{story}"\n')
    with pytest.warns(DifferentData, match="ag_news/test has 1 rows that differ from the 7,600"):
        frame = data.table("ag_news", "test")
    assert list(frame["text"]) == ['bolt & nut\'s "best year " earns $5 <b>more']
    assert list(frame["label"]) == [2]


def test_yelp_leaves_out_three_star_reviews(sources):
    lines = [f'"Soup, {n}",Business Category: Bars,Review Stars: {n}.0' for n in (5, 3, 2, 4, 1)]
    (sources / "dev.csv").write_text("\n".join(["text,label1,label2", *lines]))
    with pytest.warns(DifferentData):
        frame = data.table("yelp_reviews", "train")
    assert frame.to_numpy().tolist() == [[f"Soup, {n}", int(n > 3)] for n in (5, 2, 4, 1)]


def test_snli_trains_on_the_development_pairs_that_have_a_label(sources, monkeypatch):
    monkeypatch.setattr(data, "hf_hub_download", lambda _, name, **__: sources / name.split("/")[1])
    frame = pd.DataFrame({"premise": ["a", "b"], "hypothesis": ["c", "d"], "label": [-1, 0]})
    frame.to_parquet(sources / "validation-00000-of-00001.parquet")
    with pytest.warns(DifferentData):
        assert data.snli("train") == [("b", "d")]


def test_the_warning_tells_other_rows_from_another_order(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "RECORDED", tmp_path / "checksums.json")
    checksums.RECORDED.write_text(json.dumps({"x": checksums.describe(["a", None], [0, 1])}))
    checksums.check("x", pd.Series(["a", None], dtype="category"), pd.Series([0, 1], dtype="int8"))
    with pytest.warns(DifferentData, match="same rows as the published figures used, but in anoth"):
        checksums.check("x", [None, "a"], [1, 0])
    with pytest.warns(DifferentData, match="2 rows that differ from the 2"):
        checksums.check("x", ["a", None], [1, 0])


@pytest.mark.parametrize("key", json.loads(checksums.RECORDED.read_text()))
def test_the_data_folder_holds_the_recorded_rows(key, data_folder):
    name, split = key.split("/")
    if name == "japanese_vowels":
        loaded = data.vowels(split)[0]
    elif (data_folder / f"{key}.npz").exists():
        loaded = data.images(name, split)[0]
    else:
        loaded = data.table(name, split)
    assert len(loaded) == json.loads(checksums.RECORDED.read_text())[key]["count"]


def test_the_official_ag_news_test_file_gives_the_recorded_rows(data_folder, sources):
    recorded = pd.read_parquet(data_folder / "ag_news" / "test.parquet")
    official = recorded[["label", "title", "description"]].assign(label=recorded["label"] + 1)
    official.to_csv(sources / "test.csv", header=False, index=False)
    assert list(data.table("ag_news", "test")["text"]) == list(recorded["text"])


def test_adults_test_file_gives_the_recorded_rows(data_folder, sources):
    recorded = pd.read_parquet(data_folder / "adult" / "test.parquet")
    cells = recorded.fillna("?").assign(label=recorded["label"].map({0: "<=50K.", 1: ">50K."}))
    write_adult(sources, "adult.test", [", ".join(map(str, x)) for x in cells.to_numpy()])
    pd.testing.assert_frame_equal(data.table("adult", "test"), recorded)
