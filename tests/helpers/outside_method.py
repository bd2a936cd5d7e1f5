"""A method that uses only the package's public hooks."""

from captum_amortized import AmortizedAttribution
from captum_amortized.sampling import uniform_masks
from captum_amortized.training import MaskQueries, Phase, Recipe


class LocalRegression(AmortizedAttribution):
    """Each feature's weight in a ridge regression of the log-odds on random masks."""

    score_kind = "additive"
    is_class_specific = True

    def __init__(self, forward_func, *, ridge=0.01, **common):
        super().__init__(forward_func, **common)
        self.ridge = ridge

    def build_networks(self, factory):
        return {"explainer": factory.scorer(self.outputs.n_classes)}

    def recipe(self):
        return Recipe(
            phases=[Phase(self.loss, trains=("explainer",))],
            queries=MaskQueries(lambda batch, n: uniform_masks(batch.valid, n)),
            validation_loss=self.loss,
        )

    def score(self, batch):
        return self.networks["explainer"](batch)

    def loss(self, batch):
        weights = self.networks["explainer"](batch)
        log_odds = self.outputs.log_odds
        gains = log_odds(batch.masked_outputs) - log_odds(batch.empty_outputs)[:, None]
        error = batch.masks.float() @ weights - gains
        return error.square().mean() + self.ridge * weights.square().mean()
