"""Windows of long texts to train on. One query of a review costs as much as ten of a sentence."""

import torch

from captum_amortized.features.text import TextFeatures
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.text import TokenizedModel
from captum_amortized.training.examples import Examples

_LONGEST_KEPT_WHOLE, _SHORTEST = 64, 12
_MOST_PER_TEXT = 8


def in_windows(examples: Examples, model: ExplainedModel, wanted: int = 0) -> Examples:
    """The examples, with a random window in place of each long text.

    A window twice as long is half as likely, so that all lengths up to the whole get a like share
    of the tokens. To reach ``wanted`` examples, a text gives several. A pair is never cut.
    """
    features = examples.features
    if not (isinstance(features, TextFeatures) and isinstance(model, TokenizedModel)):
        return examples
    counts, is_feature = features.valid.sum(dim=1), features.groups[0] >= 0
    n_runs = (is_feature[:, 1:] & ~is_feature[:, :-1]).sum(dim=1) + is_feature[:, 0]
    is_long = (counts > _LONGEST_KEPT_WHOLE) & (n_runs == 1)
    if not is_long.any():
        return examples
    further = is_long.nonzero()[:, 0].repeat(_MOST_PER_TEXT - 1)[: max(wanted - len(examples), 0)]
    rows = torch.cat([torch.arange(len(examples)), further])
    drawn = (_SHORTEST / (1 - torch.rand(len(rows)))).long().minimum(counts[rows])
    sizes = drawn.where(is_long[rows], counts[rows])
    starts = (torch.rand(len(rows)) * (counts[rows] - sizes + 1)).long()
    labels = None if examples.labels is None else examples.labels[rows]
    windows = features.windows(rows, starts, sizes, model.encoder.pad_id)
    return Examples(windows, labels, examples.truncated[rows])
