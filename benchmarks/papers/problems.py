"""Load each experiment's data as tensors, and train the classifier that its paper explains."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from safetensors.torch import load_model, save_model
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor, nn
from tqdm.auto import tqdm

from benchmarks import data

PAD, UNKNOWN = 0, 1

_EMBEDDING, _BATCH_SIZE = 50, 64
_N_VALIDATION, _MOST_TESTED = 1000, 2000
_WORD = re.compile(r"[a-z0-9]+(?:'[a-z]+)?")
_ADULT_NUMBERS = ["age", "education_num", "capital_gain", "capital_loss", "hours_per_week"]

Split = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Problem:
    """A model with its data.

    Attributes:
        model: The classifier to explain.
        splits: Inputs and labels for ``"train"``, ``"validation"`` and ``"test"``.
        baselines: The value that replaces a removed element.
        feature_mask: Groups elements into features. Without it, each element is a feature.
        words: For texts, the word that each id stands for.
    """

    model: nn.Module
    splits: dict[str, Split]
    baselines: float | Tensor = 0
    feature_mask: Tensor | None = None
    words: tuple[str, ...] = ()

    @property
    def is_text(self) -> bool:
        return not self.splits["train"][0].is_floating_point()

    @torch.no_grad()
    def predict(self, inputs: Tensor) -> Tensor:
        """Return the class that the model predicts for each input."""
        return torch.cat([self.model(part).argmax(dim=1) for part in inputs.split(64)])


def _embedding(n_words: int) -> nn.Embedding:
    embedding = nn.Embedding(n_words, _EMBEDDING)
    nn.init.uniform_(embedding.weight, -0.05, 0.05)
    return embedding


class TextCNN(nn.Module):
    """The word-level CNN of the L2X, MEED and shortcuts papers."""

    def __init__(self, n_words: int, n_classes: int) -> None:
        super().__init__()
        self.embedding = _embedding(n_words)
        self.convolution = nn.Conv1d(_EMBEDDING, 250, 3)
        self.head = nn.Sequential(
            nn.ReLU(), nn.Linear(250, 250), nn.ReLU(), nn.Dropout(0.2), nn.Linear(250, n_classes)
        )

    def forward(self, ids: Tensor) -> Tensor:
        maps = self.convolution(F.dropout(self.embedding(ids), 0.2, self.training).mT)
        return self.head(F.max_pool1d(maps, maps.shape[2])[..., 0])


class BiGRU(nn.Module):
    """The AIM paper's architecture for IMDB: a BiGRU with max pooling over time."""

    def __init__(self, n_words: int, n_classes: int) -> None:
        super().__init__()
        self.embedding = _embedding(n_words)
        self.gru = nn.GRU(_EMBEDDING, 32, batch_first=True, bidirectional=True)
        self.head = nn.Linear(64, n_classes)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.gru(self.embedding(ids))[0].amax(dim=1))


class TransformerOverLSTM(nn.Module):
    """The AIM paper's architecture for HateXplain: a BiLSTM, then a four-head transformer layer."""

    def __init__(self, n_words: int, n_classes: int) -> None:
        super().__init__()
        self.embedding = _embedding(n_words)
        self.lstm = nn.LSTM(_EMBEDDING, 32, batch_first=True, bidirectional=True)
        self.encoder = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
        self.head = nn.Linear(64, n_classes)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.encoder(self.lstm(self.embedding(ids))[0]).mean(dim=1))


class Forest(nn.Module):
    """The AIM paper's model for Admission: a random forest, which returns probabilities."""

    def __init__(self, rows: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.forest = RandomForestClassifier(50, min_samples_leaf=3, random_state=0)
        self.forest.fit(rows.numpy(), labels.numpy())

    def forward(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self.forest.predict_proba(rows.numpy())).float()


def pixel_cnn(n_classes: int) -> nn.Module:
    """Build the image CNN of the MEED and shortcuts papers."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(64 * 12 * 12, 128), nn.ReLU()),
        *(nn.Dropout(0.5), nn.Linear(128, n_classes)),
    )


def patch_cnn(n_classes: int) -> nn.Module:
    """Build the AIM paper's image CNN: two convolutions of width five, and two dense layers."""
    return nn.Sequential(
        *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, n_classes)),
    )


def trained(
    name: str,
    build: Callable[[], nn.Module],
    inputs: Tensor,
    labels: Tensor,
    epochs: int,
    rate: float,
) -> nn.Module:
    """Train a model, or load it from the cache, and return it in evaluation mode."""
    torch.manual_seed(0)
    model, path = build(), data.CACHE / f"{name}.safetensors"
    if not path.exists():
        batches = [x for _ in range(epochs) for x in torch.randperm(len(inputs)).split(_BATCH_SIZE)]
        optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, len(batches))
        for rows in tqdm(batches, desc=f"Training the {name} model", disable=None):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
            decay.step()
        data.CACHE.mkdir(exist_ok=True)
        save_model(model, path)
    load_model(model, path)
    return model.eval().requires_grad_(False)


def _splits(train: Split, test: Split) -> dict[str, Split]:
    """Hold out validation rows from both model and explainer, and sample the test rows."""
    generator = torch.Generator().manual_seed(0)
    rows, tested = (torch.randperm(len(x), generator=generator) for x, _ in (train, test))
    return {
        "train": tuple(x[rows[_N_VALIDATION:]] for x in train),
        "validation": tuple(x[rows[:_N_VALIDATION]] for x in train),
        "test": tuple(x[tested[:_MOST_TESTED]] for x in test),
    }


def text(
    corpus: str,
    architecture: Callable[[int, int], nn.Module],
    *,
    length: int,
    n_words: int = 5000,
    epochs: int = 2,
    rate: float = 2e-3,
    classes: Sequence[int] | None = None,
) -> Problem:
    """Build a text problem, with the ids of each text's first ``length`` words in lower case.

    ``classes`` maps each original label to a new one, which can merge classes.
    """
    frames = [data.table(corpus, split) for split in ("train", "test")]
    texts = [[_WORD.findall(x.lower().replace("<br />", " ")) for x in f["text"]] for f in frames]
    common = Counter(word for words in texts[0] for word in words).most_common(n_words - 2)
    vocabulary = {word: i for i, (word, _) in enumerate(common, start=2)}
    pairs = []
    for frame, documents in zip(frames, texts, strict=True):
        ids = np.full((len(documents), length), PAD)
        for row, words in zip(ids, documents, strict=True):
            row[: len(words)] = [vocabulary.get(word, UNKNOWN) for word in words[:length]]
        labels = torch.tensor(frame["label"].to_numpy()).long()
        pairs.append((torch.from_numpy(ids), torch.tensor(classes)[labels] if classes else labels))
    splits = _splits(*pairs)
    build = partial(architecture, n_words, int(pairs[0][1].max()) + 1)
    name = f"{corpus}-{architecture.__name__}"
    model = trained(name, build, *splits["train"], epochs, rate)
    return Problem(model, splits, PAD, words=("[PAD]", "[UNK]", *vocabulary))


def image(
    collection: str,
    architecture: Callable[[int], nn.Module],
    classes: Sequence[int],
    *,
    epochs: int,
    patch: int | None = None,
) -> Problem:
    """Build a problem from the images of ``classes``, scaled to [0, 1].

    Features are pixels, or squares of side ``patch`` if that is given.
    """
    pairs = []
    for split in ("train", "test"):
        images, labels = map(torch.tensor, data.images(collection, split))
        rows, labels = (labels[:, None] == torch.tensor(classes)).nonzero(as_tuple=True)
        pairs.append((images[rows, None] / 255, labels))
    splits, build = _splits(*pairs), partial(architecture, len(classes))
    name = f"{collection}-{architecture.__name__}"
    model = trained(name, build, *splits["train"], epochs, 1e-3)
    if patch is None:
        return Problem(model, splits)
    blocks = torch.arange(28) // patch
    return Problem(model, splits, 0, (blocks[:, None] * (28 // patch) + blocks)[None, None])


def adult() -> Problem:
    """Build the Adult problem: seven columns, standardised so that zero is each column's mean."""
    pairs = []
    for frame in (data.table("adult", split) for split in ("train", "test")):
        flags = [frame["sex"] == "Male", frame["marital_status"] == "Married-civ-spouse"]
        columns = np.column_stack([frame[_ADULT_NUMBERS], *flags]).astype(np.float32)
        pairs.append((torch.from_numpy(columns), torch.tensor(frame["label"].to_numpy()).long()))
    deviation, mean = torch.std_mean(pairs[0][0], dim=0)
    splits = _splits(*(((x - mean) / deviation, labels) for x, labels in pairs))
    model = trained("adult", partial(nn.Linear, 7, 2), *splits["train"], 5, 1e-2)
    return Problem(model, splits)


def admission() -> Problem:
    """Build the Admission problem: whether an applicant's chance is above the median.

    One-hot codes of the rating and of research make twelve columns, which are standardised.
    """
    frame = data.admission()
    codes = pd.get_dummies(frame.drop(columns="chance"), columns=["rating", "research"])
    columns = torch.tensor(codes.to_numpy(np.float32))
    labels = torch.tensor((frame["chance"] > frame["chance"].median()).to_numpy()).long()
    rows = torch.randperm(len(frame), generator=torch.Generator().manual_seed(0))
    parts = dict(zip(("train", "validation", "test"), rows.split([300, 100, 100]), strict=True))
    deviation, mean = torch.std_mean(columns[parts["train"]], dim=0)
    splits = {name: ((columns[x] - mean) / deviation, labels[x]) for name, x in parts.items()}
    return Problem(Forest(*splits["train"]), splits)
