"""Build the table of ``docs/papers.md``: each paper's claims beside the recorded results."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.papers.accuracy import DATA, PUBLISHED_FIDELITY
from benchmarks.papers.rationales import BIASES, PUBLISHED_F1
from benchmarks.papers.settings import SETTINGS
from benchmarks.papers.words import SOFT_AIM
from benchmarks.results import read_runs
from benchmarks.tables import table, with_range


@dataclass(frozen=True)
class Claim:
    """A published figure, and ours for each seed that has been measured.

    Attributes:
        text: What the figure is.
        published: The paper's figure.
        ours: Our figures.
        better: 1 if a higher figure supports the claim, and -1 if a lower one does.
        tolerance: By how much our mean may be worse, and still reproduce the claim.
        no_effect: For a claim that compares two methods, the figure if they were equal.
        style: The format of our figures.
    """

    text: str
    published: float
    ours: list[float]
    better: int = 1
    tolerance: float = 3.0
    no_effect: float | None = None
    style: str = ".1f"

    @property
    def verdict(self) -> str:
        if not self.ours:
            return "Not measured"
        mean = statistics.mean(self.ours)
        if self.better * (mean - self.published) >= -self.tolerance:
            return "Reproduced"
        if self.no_effect is None:
            return "Falls short"
        return "Weaker" if self.better * (mean - self.no_effect) > self.tolerance else "No effect"


def _each(results: str, row: str, figure: Callable[..., float]) -> list[float]:
    return [figure(run) for run in read_runs(results).get(row, [])]


def _share(title: str, row: str, way: str = "selected") -> list[float]:
    return _each(f"accuracy/{title}", row, lambda run: 100 * run[way] / run["n"])


def _minus(first: list[float], second: list[float]) -> list[float]:
    """Return the differences for the seeds that both rows have."""
    return [a - b for a, b in zip(first, second, strict=False)]


def _accuracy(text: str, title: str, row: str, tolerance: float = 3.0) -> Claim:
    setting = SETTINGS[title]
    ours = _share(title, row, "packed" if setting.packed else "selected")
    return Claim(text, setting.published[row], ours, tolerance=tolerance)


def _gain(text: str, title: str, row: str, other: str) -> Claim:
    published, ours = SETTINGS[title].published, _minus(_share(title, row), _share(title, other))
    return Claim(text, round(published[row] - published[other], 1), ours, no_effect=0)


def _aim() -> Iterator[Claim]:
    for title, data in {
        "imdb-gru": "IMDB",
        "hatexplain": "HateXplain",
        "ag-news": "AG News",
        "mnist-patches": "MNIST patches",
        "mnist-pixels": "MNIST pixels",
        "fashion-pixels": "Fashion-MNIST pixels",
        "adult": "Adult",
        "admission": "Admission",
    }.items():
        yield _accuracy(f"Post-hoc accuracy on {data}", title, "AIM")
    words = partial(_each, "words/imdb-gru", figure=lambda run: 100 * run["faithfulness"])
    for other, published in {"L2X": 14.8, "VIBI": 42.8, "Lime": 20.6}.items():
        leads = [ours - statistics.mean(words(other)) for ours in words("AIM")]
        yield Claim(f"Its lead over {other} on IMDB", published, leads, no_effect=0)
    yield _gain("The gain from its selector's masks", "imdb-gru", "AIM", "AIM on random masks")
    purity = _each("words/imdb-gru", "AIM", lambda run: 100 * run["purity"])
    yield Claim("Stop words among IMDB's top words ↓", 8.2, purity, -1)
    for text, title, row, published in [
        ("Faithfulness for any class on IMDB", "imdb-gru", "AIM", 98.5),
        ("Faithfulness for any class on AG News", "ag-news", "AIM", 73.1),
        ("The same with our objective", "ag-news", SOFT_AIM, 73.1),
    ]:
        ours = _each(f"words/{title}", row, lambda run: 100 * statistics.mean(run["per_class"]))
        yield Claim(text, published, ours)


def _through_model(name: str, row: str) -> Claim:
    ours = _share("fashion", f"{row} through the model")
    return Claim(
        f"{name}'s task there, through the model", SETTINGS["fashion"].published[name], ours
    )


def _meed() -> Iterator[Claim]:
    for title in ("imdb", "mnist"):
        yield _accuracy(f"Post-hoc accuracy on {DATA[title]}", title, "MEED")
    for name in ("MEED", "L2X", "VIBI"):
        yield _accuracy(f"{name} on Fashion-MNIST", "fashion", name)
    yield from (_through_model(name, name) for name in ("MEED", "VIBI"))
    yield Claim("Unselected accuracy on IMDB ↓", 59.1, _share("imdb", "MEED", "unselected"), -1)
    yield _gain("Its lead over VIBI on IMDB", "imdb", "MEED", "VIBI")
    for part in ("output", "adversary"):
        yield _gain(f"The gain from the {part}", "imdb", "MEED", f"MEED without the {part}")
    for text, title, key, i, better in [
        ("FS-A on IMDB", "imdb", "fs_a", 0, 1),
        ("FU-A on IMDB ↓", "imdb", "fu_a", 1, -1),
        ("SEN on MNIST, on logits as in the authors' code ↓", "mnist", "sen_last", 2, -1),
    ]:
        ours = [100 * run[key] for run in read_runs(f"accuracy/{title}")["MEED"] if key in run]
        yield Claim(text, PUBLISHED_FIDELITY[title]["MEED"][i], ours, better)


def _shortcuts() -> Iterator[Claim]:
    def attention(remedy: str) -> list[float]:
        return _each("shortcuts", remedy, lambda by_class: 100 * max(map(sum, by_class)))

    yield Claim(
        "Attention on constant tokens, with no remedy", 93.4, attention("none"), no_effect=44
    )
    yield Claim("The same with Pretraining ↓", 20.6, attention("pretraining"), -1, 0)
    yield Claim("The same with Weighting ↓", 20.8, attention("weighting"), -1, 0)
    for title in ("imdb", "yelp"):
        text = f"What L2X loses on {DATA[title]} when given the prediction"
        yield _gain(text, title, "L2X", "L2X given the prediction")
    yield _accuracy("Pretraining's post-hoc accuracy on IMDB", "imdb", "Pretraining", 1.5)
    for title in ("yelp", "fashion"):
        yield _accuracy(f"Pretraining on {DATA[title]}", title, "Pretraining")
    for title, data in DATA.items():
        yield _accuracy(f"Weighting on {data}", title, "Weighting")
    yield _through_model("Weighting", "L2X")


def _a2r() -> Iterator[Claim]:
    def first(row: str) -> list[float]:
        return _each("rationales/interlocking", row, lambda run: 100 * run["first"])

    for name, published in PUBLISHED_F1.items():
        ours = _each("rationales/movies", name, lambda run: 100 * statistics.mean(run["f1"]))
        yield Claim(f"{name}'s token F1 on Movies", published, ours, tolerance=1)
    # The published figures are the means of RNP's column less A2R's, in each half of Table 2.
    gaps = _minus(first("skew 20 RNP"), first("skew 20 A2R"))
    yield Claim("How much more often RNP interlocks, after a skewed start", 17.2, gaps, no_effect=0)
    planted = (
        _minus(first(f"planted {x} RNP"), first(f"planted {x} A2R")) for x in BIASES["planted"]
    )
    gaps = list(map(statistics.mean, zip(*planted, strict=False)))
    yield Claim("The same with a misleading token", 38.1, gaps, no_effect=0)
    yield Claim("A2R's token F1 on BeerAdvocate's aroma, which is withdrawn", 70.0, [])


def _seat() -> Iterator[Claim]:
    """The published figures are ratios of those in Tables 1 and 2, for the BiLSTM on SST."""
    rows = read_runs("stability/sst2")
    for name, label in [("SEAT, the paper's objective", "Its objective"), ("SEAT", "Our default")]:
        for text, key, other, published, better in [
            ("attention change over vanilla's ↓", "noise_jsd", "Vanilla", 0.0, -1),
            ("prediction change over vanilla's ↓", "noise_tvd", "Vanilla", 0.04, -1),
            ("prediction change over Word-AT's ↓", "noise_tvd", "Word-AT", 0.96, -1),
            ("comprehensiveness over vanilla's", "comprehensiveness", "Vanilla", 1.05, 1),
        ]:
            ours = [x[key] / y[key] for x, y in zip(rows[name], rows[other], strict=False)]
            yield Claim(f"{label}: {text}", published, ours, better, 0.03, 1, ".2f")
        ours = _minus(*([100 * run["f1"] for run in rows[x]] for x in (name, "Vanilla")))
        yield Claim(f"{label}: F1 less vanilla's", -0.7, ours, tolerance=1)


_PAPERS = {
    "[AIM](papers/aim.md)": _aim,
    "[MEED](papers/meed.md)": _meed,
    "[Shortcuts](papers/meed.md#combinatorial-shortcuts)": _shortcuts,
    "[A2R](papers/a2r.md)": _a2r,
    "[SEAT](papers/seat.md)": _seat,
}


def _table() -> str:
    headings, lines = ("Paper", "Ours", "Seeds", "Verdict"), []
    for paper, claims in _PAPERS.items():
        lines.append((f"**{paper}**", dict.fromkeys(headings, "")))
        for x in claims():
            ours = (with_range(x.ours, x.style), len(x.ours)) if x.ours else ("", "")
            cells = f"{x.published:{x.style}}", *ours, x.verdict
            lines.append((x.text, dict(zip(headings, cells, strict=True))))
    return table("Claim", lines)


TABLES = {"claims": _table}
