import math

import pytest
import torch
from captum.attr import InputXGradient
from torch.testing import assert_close

from captum_amortized import TextClassifier
from captum_amortized.metrics import comprehensiveness, post_hoc_accuracy, sufficiency
from tests.helpers import context_of, linear, rows
from tests.helpers.families import own_logits, tiny

pytestmark = pytest.mark.quick

X = torch.tensor([[3.0, -1.0, 0.5, -1.5]])  # Sums to 1.


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def total(x):
    """Class 1's log-odds is the sum of the features."""
    return torch.stack([torch.zeros(len(x)), x.flatten(1).sum(dim=1)], dim=1)


def kept_sum(inputs, attributions, **options):
    """The sum of the features that the metrics take for the top ones."""
    whole = inputs.flatten(1).sum(dim=1)
    drop = sufficiency(total, inputs.double(), attributions, target=1, **options)
    return (whole.sigmoid() - drop).logit().tolist()


@pytest.mark.parametrize(
    "model",
    [
        total,
        lambda x: total(x).softmax(dim=1),
        lambda x: total(x).log_softmax(dim=1),
        lambda x: x.sum(dim=1),
        lambda x: x.sum(dim=1, keepdim=True).sigmoid(),
    ],
)
def test_values_worked_out_by_hand(model):
    scores = torch.tensor([[0.1, 0.9, 0.0, 0.5]])  # The top two sum to -2.5, the rest to 3.5.
    assert sufficiency(model, X, scores, k=2).item() == pytest.approx(sigmoid(1) - sigmoid(-2.5))
    assert comprehensiveness(model, X, scores, k=2).item() == pytest.approx(
        sigmoid(1) - sigmoid(3.5)
    )
    assert post_hoc_accuracy(model, X, scores, k=2).tolist() == [0]
    assert post_hoc_accuracy(model, X, X, k=2).tolist() == [1]


def test_a_given_target_and_baseline():
    drop = comprehensiveness(total, X, X, k=1, target=0, baselines=-1.0)
    assert drop.item() == pytest.approx(sigmoid(-1) - sigmoid(3))
    assert post_hoc_accuracy(total, X, -X, k=1, target=0).tolist() == [1]


@pytest.mark.parametrize(
    ("k", "expected"), [(0, 0), (0.0, 0), (1, 3), (0.25, 3), (0.26, 2), (1.0, 1), (9, 1)]
)
def test_counts_shares_and_ties(k, expected):
    assert kept_sum(X, torch.ones_like(X), k=k) == pytest.approx([expected], abs=1e-4)


def test_a_share_is_not_rounded_up_by_floating_point():
    x = torch.full((1, 100), 0.1)
    assert math.ceil(0.07 * 100) == 8
    assert kept_sum(x, x, k=0.07) == pytest.approx([0.7], abs=1e-3)


def test_groups_are_ranked_by_mean_or_by_sum():
    groups, scores = torch.tensor([[5, 2, 2, 2]]), torch.tensor([[2.0, 1.0, 1.0, 1.0]])
    assert kept_sum(X, scores, k=1, feature_mask=groups) == pytest.approx([3], abs=1e-4)
    assert kept_sum(X, scores, k=1, feature_mask=groups, reduce="sum") == pytest.approx(
        [-2], abs=1e-4
    )


def test_equal_scores_on_unequal_groups_stay_tied():
    x = torch.tensor([[1.0] + [-0.1] * 10])
    groups = torch.tensor([[0] + [1] * 10])
    assert kept_sum(x, torch.full_like(x, 0.1), k=1, feature_mask=groups) == pytest.approx(
        [1], abs=1e-4
    )


def test_padding_in_plain_ids_is_neither_counted_nor_selected():
    ids, scores = torch.tensor([[1, 2, 0, 0]]), torch.tensor([[-2.0, -1.0, 0.0, 0.0]])
    drop = comprehensiveness(lambda x: total(x.float()), ids, scores, k=0.5, baselines=0)
    assert drop.item() == pytest.approx(sigmoid(3) - sigmoid(1))


def test_certain_probabilities():
    def vote(x):
        return torch.nn.functional.one_hot((x.sum(dim=1) > 0).long(), 2).float()

    assert comprehensiveness(vote, X, X, k=1).item() == pytest.approx(1)


def test_multi_label_metrics_are_per_label():
    def labels(x):
        return torch.stack([x[:, 0], x[:, 0] + x[:, 3], x[:, 1]], dim=1)

    options = {"k": 1, "output": "multilabel"}
    drop = comprehensiveness(labels, X, X, target=1, **options)
    assert drop.item() == pytest.approx(sigmoid(1.5) - sigmoid(-1.5))
    assert post_hoc_accuracy(labels, X, X, target=1, **options).tolist() == [1]
    assert post_hoc_accuracy(labels, X, -X, target=1, **options).tolist() == [0]


def test_regression_has_changes_but_no_accuracy():
    options = {"k": 1, "output": "regression"}
    assert comprehensiveness(lambda x: x.sum(dim=1), X, X, **options).tolist() == [3]
    assert sufficiency(lambda x: x.sum(dim=1), X, X, **options).tolist() == [2]
    with pytest.raises(ValueError, match="regression model has none"):
        post_hoc_accuracy(lambda x: x.sum(dim=1), X, X, **options)


def test_text_is_evaluated_by_deleting_words():
    model, tokenizer = tiny("roberta")
    classifier = TextClassifier(model, tokenizer)
    batch = classifier.encode(["this broke OAuth2 badly", "so good"])
    scores = torch.full(batch.input_ids.shape, -5.0).masked_fill(batch.feature_mask == 0, 9.0)
    scores[batch.feature_mask == torch.tensor([[3], [2]])] = -1.0
    before, after = (
        own_logits(model, tokenizer, texts).softmax(dim=1)[:, 0]
        for texts in (batch.texts, ["this broke badly", "so"])
    )
    for context in (context_of(batch), {}):
        drop = comprehensiveness(classifier, batch.input_ids, scores, k=0.2, target=0, **context)
        assert_close(drop, before - after, atol=1e-5, rtol=1e-4)


def test_gradients_over_embeddings_are_summed():
    classifier = TextClassifier(*tiny("bert"))
    batch = classifier.encode(["an unwatchable and tedious film", "so good"])
    embeddings = classifier.embed(batch.input_ids).requires_grad_()
    scores = InputXGradient(classifier).attribute(embeddings, 1, batch.additional_forward_args)
    options = {"reduce": "sum", "target": 1, **context_of(batch)}
    expected = comprehensiveness(classifier, batch.input_ids, scores.sum(dim=2), **options)
    assert_close(comprehensiveness(classifier, batch.input_ids, scores, **options), expected)
    assert_close(comprehensiveness(classifier, embeddings, scores, **options), expected)


def test_batching_and_order_change_nothing():
    x, scores, sizes = rows(30), rows(30, seed=1), []

    def model(batch):
        sizes.append(len(batch))
        return linear(batch)

    flipped = sufficiency(model, x.flip(0), scores.flip(0).exp(), k=2, max_examples_per_batch=7)
    assert max(sizes) == 7
    assert_close(flipped.flip(0), sufficiency(linear, x, scores, k=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": -1}, "k must be"),
        ({"k": 1.5}, "k must be"),
        ({"k": True}, "k must be"),
        ({"k": math.nan}, "k must be"),
        ({"reduce": "max"}, "reduce must be one of"),
        ({"output": "logit"}, "output must be one of"),
        ({"attributions": X[:, :2]}, "must have the inputs' shapes"),
        ({"attributions": X * math.nan}, "NaN or infinite values in attributions"),
        ({"inputs": X.long()}, "explicit baselines"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        sufficiency(total, **{"inputs": X, "attributions": X} | options)
