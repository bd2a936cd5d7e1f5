import io
import json
import random

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from captum_amortized import Explanation, FastSHAP, summarize
from captum_amortized.diagnostics.summary import Driver


def explained(text, scores, label="pos", **fields):
    probabilities = (0.2, 0.8) if label == "pos" else (0.9, 0.1)
    prediction = {"label": label, "predicted_label": label, "probabilities": probabilities}
    return Explanation(
        features=tuple(text.split()), scores=scores, text=text, **prediction | fields
    )


EXPLANATIONS = [
    explained("Good cast dull", (3.0, 1.0, -9.0)),
    explained("good good plot", (2.0, 2.0, 1.0)),
    explained("dull cast", (5.0, -1.0), "neg"),
    explained("cast plot", (2.0, 0.0)),
]


def test_votes_counts_and_examples_by_hand():
    summary = summarize(iter(EXPLANATIONS), k=2, n_examples=1)
    assert summary.classes["pos"] == (
        3,
        (
            Driver("good", approx((3 / 4 + 1) / 3), 2, 2, (1,), ("good good plot",)),
            Driver("cast", approx((1 / 4 + 1) / 3), 2, 2, (3,), ("cast plot",)),
        ),
    )
    assert [x.feature for x in summary.classes["neg"].drivers] == ["dull"]
    assert summary.mistakes == {}


@pytest.mark.parametrize(
    "labels",
    [
        [1, 1, 0, 0],
        torch.tensor([1.0, 1, 0, 0]),
        pd.Series(["pos", "pos", "neg", "neg"], [4, 3, 2, 1]),
    ],
)
def test_mistakes(labels):
    summary = summarize(EXPLANATIONS, labels)
    assert summary.mistakes == {"pos": (1, (Driver("cast", 1, 1, 1, (3,), ("cast plot",)),))}
    assert "Mistaken for pos: 1 input\n" in str(summary)
    assert summary.to_frame().query("mistakes")["feature"].tolist() == ["cast"]


def test_single_outputs_several_labels_and_regression():
    single = explained("a", (1.0,), probabilities=(0.7,))
    assert [len(summarize([single], [truth]).mistakes) for truth in (0, 1)] == [1, 0]
    several = explained("a", (1.0,), probabilities=(0.7, 0.9), target=1)
    assert [len(summarize([several], [row]).mistakes) for row in ([1, 0], [0, 1])] == [1, 0]
    unsure = explained("a", (1.0,), probabilities=(0.3, 0.4, 0.3), target=1)
    assert [len(summarize([unsure], [row]).mistakes) for row in ([1, 0, 0], [0, 1, 0])] == [1, 0]
    value = Explanation(features=("Age", "Debt"), scores=(1.0, -3.0), value=2.0)
    assert summarize([value]).classes["0"].drivers[0][:2] == ("Debt", 0.75)


@pytest.mark.parametrize(
    ("explanations", "labels", "message"),
    [
        ([], None, "no explanations"),
        (EXPLANATIONS, [1], "labels has 1 entries"),
        (EXPLANATIONS, [1] * 5, "more entries"),
        (EXPLANATIONS, [0, 1, 2, 0], "Row 2 has the label 2"),
        ([explained("a", (1.0,), probabilities=None)], [0], "no predicted class"),
        (["a text"], None, "Item 0 must be an Explanation"),
        ([{"features": ["a"], "scores": []}], None, "score for each feature"),
        ([{"words": []}], None, "not an explanation"),
    ],
)
def test_bad_input(explanations, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        summarize(explanations, labels)


def test_stored_results(tmp_path):
    path, lines = (
        tmp_path / "found.jsonl",
        [json.dumps(x.to_dict() | {"id": 7}) for x in EXPLANATIONS],
    )
    path.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    assert summarize(path) == summarize(map(json.loads, lines)) == summarize(EXPLANATIONS)
    path.write_text(f"[{', '.join(lines)}]", encoding="utf-16")
    assert summarize(path) == summarize(EXPLANATIONS)
    path.write_text(f"{lines[0]}\n{lines[1][:20]}")
    with pytest.raises(ValueError, match=r"Line 2 of .*found\.jsonl"):
        summarize(str(path))


def test_text_stays_text():
    summary = summarize([explained("<img> $x^$ \x1b[2J", (3.0, 2.0, 1.0), "<b>$^$")])
    assert "\x1b" not in str(summary)
    assert "<img>" not in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()
    [ax] = summary.plot()
    ax.figure.savefig(io.BytesIO())
    assert [bar.get_width() for bar in ax.patches] == approx([50, 100 / 3, 100 / 6])
    plt.close(ax.figure)


def test_a_token_planted_in_a_tenth_of_one_class_is_in_its_top_five(data_folder):
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    table, rng = pd.read_parquet(data_folder / "sst2" / "train.parquet")[:3000], random.Random(0)
    texts, labels = [text.split() for text in table["text"]], torch.tensor(table["label"].tolist())
    for words, label in zip(texts, labels, strict=True):
        if label == 1 and rng.random() < 0.1:
            words.insert(rng.randint(0, len(words)), "tuesday")
    texts = [" ".join(words) for words in texts]
    tokenizer = AutoTokenizer.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    model = BertForSequenceClassification(
        BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    )
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    for part in torch.cat([torch.randperm(2400) for _ in range(3)]).split(32):
        encoded = tokenizer([texts[i] for i in part], padding=True, return_tensors="pt")
        optimizer.zero_grad()
        F.cross_entropy(model(**encoded).logits, labels[part]).backward()
        optimizer.step()

    explainer = FastSHAP(model, tokenizer=tokenizer)
    explainer.fit(texts[:2400], epochs=5, max_queries=8000, show_progress=False)
    classes = summarize(explainer.iter_explain(texts[2400:])).classes
    tops = {label: [x.feature for x in group.drivers[:5]] for label, group in classes.items()}
    assert "tuesday" in tops["LABEL_1"]
    assert "tuesday" not in tops["LABEL_0"]
