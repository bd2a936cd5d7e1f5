"""Load public data sets from the folder named by ``CAPTUM_AMORTIZED_DATA``, or download them.

Either way, a warning says if the rows or their order differ from those of the recorded figures.
"""

import json
import os
import random
import re
import tarfile
import urllib.request
import zipfile
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from benchmarks import checksums

CACHE = Path(__file__).parent / ".cache"

_HUB = {
    "sst2": "SetFit/sst2",
    "imdb": "stanfordnlp/imdb",
    "banking77": "legacy-datasets/banking77",
    "rotten_tomatoes": "cornell-movie-review-data/rotten_tomatoes",
    "tweeteval_emotion": "cardiffnlp/tweet_eval emotion",
    "tweeteval_hate": "cardiffnlp/tweet_eval hate",
    "mnist": "ylecun/mnist",
    "fashion_mnist": "zalando-datasets/fashion_mnist",
}
_HATEXPLAIN = "https://raw.githubusercontent.com/hate-alert/HateXplain/master/Data"
_AG_NEWS = "https://raw.githubusercontent.com/mhjabreel/CharCnn_Keras/master/data/ag_news_csv"
_YELP = (
    "https://raw.githubusercontent.com/AI-secure/aug-pe/"
    "c4faa406256a8e367cf6a11b3306e4d370ea3ca5/data/yelp"
)
_ADULT = "https://archive.ics.uci.edu/static/public/2/adult.zip"
_ADMISSION = (
    "https://raw.githubusercontent.com/dannyzhang1020/Admission-Correlations/"
    "508acaf1e07b2457b4d6454a26243b4fa7980539/Admission_Predict_Ver1.1.csv"
)
_MOVIES = "https://www.eraserbenchmark.com/zipped/movies.tar.gz"
_IMAGENETTE = "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-160.tgz"
_VOWELS = "https://archive.ics.uci.edu/static/public/128/japanese+vowels.zip"
_ADULT_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation"),
    *("relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week"),
    *("native_country", "label"),
)
# The columns that the benchmarks read, where they are not the text and the label.
_COLUMNS = {
    "adult": _ADULT_COLUMNS,
    "eraser_movies": ("tokens", "rationale", "label"),
    "snli": ("text", "text_pair"),
}
# What is left of HTML's escapes in AG News, and the backslashes that stand for its line breaks.
_AG_NEWS_ESCAPES = {
    "\\": " ",
    " #39;": "'",
    "#36;": "$",
    "quot;": '"',
    "&lt;": "<",
    "&gt;": ">",
    " amp;": "&",
}
# The classes of Fashion-MNIST that the papers use.
_GARMENTS = (0, 1, 2, 6)


def table(name: str, split: str) -> pd.DataFrame:
    """Return a split with an integer ``label`` column, and a ``text`` column for text data."""
    if folder := os.environ.get("CAPTUM_AMORTIZED_DATA"):
        frame = pd.read_parquet(Path(folder, name, f"{split}.parquet"))
    else:
        frame = _download(name, split).to_pandas() if name in _HUB else _DOWNLOADS[name](split)
    checksums.check(f"{name}/{split}", *(frame[x] for x in _COLUMNS.get(name, ("text", "label"))))
    return frame


def images(name: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a split's ``uint8`` images and their labels."""
    if folder := os.environ.get("CAPTUM_AMORTIZED_DATA"):
        with np.load(Path(folder, name, f"{split}.npz")) as arrays:
            pixels, labels = arrays["images"], arrays["labels"]
    elif name == "imagenette":
        pixels, labels = _download_imagenette(split)
    else:
        columns = _download(name, split).with_format("numpy")[:]
        used = np.isin(columns["label"], _GARMENTS if name == "fashion_mnist" else range(10))
        pixels, labels = columns["image"][used], columns["label"][used]
    checksums.check(f"{name}/{split}", pixels, labels)
    return pixels, labels


def imagenette(split: str) -> np.ndarray:
    """Return 600 training or 200 test images of Imagenette (Howard, 2019), as 128 x 128 bytes."""
    return images("imagenette", split)[0]


def vowels(split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Japanese Vowels (Kudo et al., 1999): series padded to 29 steps, lengths, speakers."""
    if folder := os.environ.get("CAPTUM_AMORTIZED_DATA"):
        with np.load(Path(folder, "japanese_vowels", f"{split}.npz")) as arrays:
            columns = arrays["series"], arrays["lengths"], arrays["labels"]
    else:
        columns = _download_vowels(split)
    checksums.check(f"japanese_vowels/{split}", *columns)
    return columns


def sst2(split: str) -> list[str]:
    """Return the sentences of an official SST-2 split (Socher et al., 2013)."""
    return list(table("sst2", split)["text"])


def snli(split: str) -> list[tuple[str, str]]:
    """Return SNLI's premises and hypotheses (Bowman et al., 2015). Its development set trains."""
    frame = table("snli", split)
    return list(zip(frame["text"], frame["text_pair"], strict=True))


def admission() -> pd.DataFrame:
    """Return the 500 applicants of Graduate Admission (Acharya et al., 2019)."""
    folder = os.environ.get("CAPTUM_AMORTIZED_DATA")
    path = Path(folder, "graduate_admission", "admission.csv") if folder else fetch(_ADMISSION)
    names = ["serial", "gre", "toefl", "rating", "sop", "lor", "cgpa", "research", "chance"]
    return pd.read_csv(path, header=0, names=names, index_col="serial")


def glove() -> dict[str, np.ndarray]:
    """Return 50-dimensional GloVe 6B vectors of the top 100,000 words (Pennington et al., 2014)."""
    if folder := os.environ.get("CAPTUM_AMORTIZED_DATA"):
        with np.load(Path(folder, "glove", "glove_6b_50d_top100k.npz")) as arrays:
            return dict(zip(arrays["words"].tolist(), arrays["vectors"], strict=True))
    archive = zipfile.ZipFile(hf_hub_download("stanfordnlp/glove", "glove.6B.zip"))
    lines = (x.decode().split(" ") for x in islice(archive.open("glove.6B.50d.txt"), 100_000))
    return {word: np.array(values, dtype=np.float16) for word, *values in lines}


def stopwords() -> list[str]:
    """Return NLTK's English stop words."""
    if folder := os.environ.get("CAPTUM_AMORTIZED_DATA"):
        return Path(folder, "stopwords", "english.txt").read_text().split()
    import nltk

    nltk.download("stopwords", quiet=True)
    return nltk.corpus.stopwords.words("english")


def fetch(url: str) -> Path:
    """Return the path of a downloaded file. It is downloaded only once."""
    if not (path := CACHE / url.rpartition("/")[2]).exists():
        CACHE.mkdir(exist_ok=True)
        with urllib.request.urlopen(url) as response:
            path.write_bytes(response.read())
    return path


def _download(name: str, split: str):
    from datasets import load_dataset

    return load_dataset(*_HUB[name].split(), split=split)


def _download_adult(split: str) -> pd.DataFrame:
    """Read the official files. The test file starts with a comment, and its labels end in dots."""
    name = "adult.data" if split == "train" else "adult.test"
    with zipfile.ZipFile(fetch(_ADULT)) as archive, archive.open(name) as file:
        frame = pd.read_csv(
            file, names=_ADULT_COLUMNS, skipinitialspace=True, na_values="?", comment="|"
        )
    return frame.assign(label=frame["label"].str.startswith(">50K").astype(int))


def _download_ag_news(split: str) -> pd.DataFrame:
    """The text is the description alone, in lower case and without its final full stop."""
    columns = ["label", "title", "description"]
    frame = pd.read_csv(f"{_AG_NEWS}/{split}.csv", names=columns, keep_default_na=False)
    texts = frame["description"]
    for escape, meaning in _AG_NEWS_ESCAPES.items():
        texts = texts.str.replace(escape, meaning)
    texts = [" ".join(text.lower().split()).rstrip(". ") for text in texts]
    return frame.assign(text=texts, label=frame["label"] - 1)


def _download_yelp(split: str) -> pd.DataFrame:
    """Read the sample of Xie et al. (2024), without three-star reviews. Its dev file trains."""
    frame = pd.read_csv(f"{_YELP}/{split.replace('train', 'dev')}.csv", keep_default_na=False)
    stars = frame["label2"].str.removeprefix("Review Stars: ").astype(float)
    reviews = pd.DataFrame({"text": frame["text"], "label": (stars > 3).astype(int)})
    return reviews[stars != 3].reset_index(drop=True)


def _download_snli(split: str) -> pd.DataFrame:
    """Read the pairs on whose label the annotators agreed."""
    name = f"plain_text/{split.replace('train', 'validation')}-00000-of-00001.parquet"
    frame = pd.read_parquet(hf_hub_download("stanfordnlp/snli", name, repo_type="dataset"))
    return frame[frame["label"] >= 0].rename(columns={"premise": "text", "hypothesis": "text_pair"})


def _download_imagenette(split: str) -> tuple[np.ndarray, np.ndarray]:
    part, count = ("train", 600) if split == "train" else ("val", 200)
    with tarfile.open(fetch(_IMAGENETTE)) as archive:
        files = sorted(
            (x for x in archive if x.isfile() and f"/{part}/" in x.name), key=lambda x: x.name
        )
        drawn = sorted(random.Random(0).sample(files, count), key=lambda x: x.offset)
        opened = (Image.open(archive.extractfile(x)).convert("RGB") for x in drawn)
        pixels = np.stack([ImageOps.fit(picture, (128, 128)) for picture in opened])
    return pixels, np.unique([Path(x.name).parent.name for x in drawn], return_inverse=True)[1]


def _download_vowels(split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    with zipfile.ZipFile(fetch(_VOWELS)) as archive:
        blocks = re.split(r"\n\s*\n", archive.read(f"ae.{split}").decode().strip())
        counts = list(map(int, archive.read(f"size_ae.{split}").split()))
    series = [np.loadtxt(block.splitlines(), dtype=np.float32) for block in blocks]
    padded = np.stack([np.pad(x, ((0, 29 - len(x)), (0, 0))) for x in series])
    return padded, np.array(list(map(len, series))), np.repeat(range(len(counts)), counts)


def _download_hatexplain(split: str) -> pd.DataFrame:
    ids = pd.read_json(f"{_HATEXPLAIN}/post_id_divisions.json", typ="series")[split]
    posts = pd.read_json(f"{_HATEXPLAIN}/dataset.json", orient="index", convert_axes=False).loc[ids]
    votes = ([vote["label"] for vote in annotators] for annotators in posts["annotators"])
    labels = [["hatespeech", "normal", "offensive"].index(max(x, key=x.count)) for x in votes]
    return pd.DataFrame({"text": posts["post_tokens"].str.join(" "), "label": labels})


def _download_movies(split: str) -> pd.DataFrame:
    with tarfile.open(fetch(_MOVIES)) as archive:
        files = {x.name: archive.extractfile(x).read().decode() for x in archive if x.isfile()}
    rows = []
    listed = files[f"movies/{split.replace('validation', 'val')}.jsonl"]
    for review in map(json.loads, listed.splitlines()):
        tokens = files[f"movies/docs/{review['annotation_id']}"].split()
        rationale = np.zeros(len(tokens), dtype=int)
        for span in (span for group in review["evidences"] for span in group):
            rationale[span["start_token"] : span["end_token"]] = 1
        label = int(review["classification"] == "POS")
        rows.append({"tokens": tokens, "rationale": rationale, "label": label})
    return pd.DataFrame(rows)


_DOWNLOADS = {
    "adult": _download_adult,
    "ag_news": _download_ag_news,
    "eraser_movies": _download_movies,
    "hatexplain": _download_hatexplain,
    "snli": _download_snli,
    "yelp_reviews": _download_yelp,
}
