"""A method as a user would write it from the manual."""

import torch

from captum_amortized import AmortizedAttribution
from captum_amortized.training import Distillation, Phase, Recipe


class LearnedAblation(AmortizedAttribution):
    """Learns one slope per column and class from the effect of removing each column."""

    score_kind = "additive"
    is_class_specific = True

    def build_networks(self, factory):
        slopes = torch.zeros(self.outputs.n_classes, factory.n_features)
        return {"slopes": torch.nn.Embedding.from_pretrained(slopes, freeze=False)}

    def recipe(self):
        return Recipe(
            phases=[Phase(self.loss, trains=("slopes",))],
            distillation=Distillation(teach=self.teach, every_class=True),
            validation_loss=self.loss,
            learning_rate=0.1,
        )

    def teach(self, batch, classes):
        effects = batch.outputs[:, None] - batch.ablated_outputs
        return effects.take_along_dim(classes[:, None, None], dim=2)[..., 0]

    def score(self, batch):
        return self._distances(batch) * self.networks["slopes"](batch.targets)

    def loss(self, batch):
        found = self._distances(batch)[:, None] * self.networks["slopes"](batch.teacher_classes)
        return (found - batch.teacher_scores).square().mean()

    def _distances(self, batch):
        """``(B, d)``: how far each feature is from its baseline."""
        features = batch.features
        [x], [baseline], [groups] = features.inputs, features.baselines, features.groups
        [scale], [is_per_row] = features.args, features.row_args
        assert not is_per_row
        totals = torch.zeros(features.valid.shape)
        return totals.scatter_add(1, groups.expand_as(x), scale * (x - baseline))
