"""3PLAYER: Yu et al., "Rethinking Cooperative Rationalization", EMNLP 2019."""

from typing import Any

from torch import Tensor

from captum_amortized.errors import check_number
from captum_amortized.methods.rnp import RNP
from captum_amortized.training import Batch


class ThreePlayer(RNP):
    """:class:`RNP` with a third player, who predicts from what the rationale leaves behind.

    The generator pays when that player comes within ``margin`` of the predictor, so it learns to
    take all the evidence.

    Args:
        forward_func: A model to mimic, or ``None``.
        complement: The weight of that cost.
        margin: By how much the third player's loss should exceed the predictor's.
        **keywords: Those of :class:`RNP`.
    """

    _players = ("predictor", "complement")

    def __init__(
        self, forward_func: Any, *, complement: float = 1.0, margin: float = 0.5, **keywords: Any
    ) -> None:
        super().__init__(forward_func, **keywords)
        self.complement = check_number("complement", complement)
        self.margin = check_number("margin", margin)

    def _play(self, batch: Batch, keep: Tensor) -> tuple[Tensor, Tensor]:
        """The generator's cost is L_p + lambda max(L_p - L_c + h, 0)."""
        selected = self._error("predictor", batch, keep)
        left = self._error("complement", batch, ~keep & batch.valid)
        return selected + left, selected + self.complement * (selected - left + self.margin).relu()
