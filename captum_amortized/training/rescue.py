"""Keeping what a fit has learned when it is interrupted or fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from captum_amortized.report.report import Report
from captum_amortized.state import FittedState
from captum_amortized.team import Team


class Rescue:
    """Holds back the error that ends a fit, once there are weights to keep.

    Several processes cannot stop at one step, so theirs is left to the checkpoint.
    """

    def __init__(self, team: Team) -> None:
        self._is_alone, self._has_weights = team.size == 1, False
        self._error: BaseException | None = None

    def note_progress(self) -> None:
        """From now on the networks hold trained weights, whatever stops their training."""
        self._has_weights = True

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Leave the block quietly on an error or Ctrl-C, if there is something to keep."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if not (self._is_alone and self._has_weights):
                raise
            self._error = self._error or error

    def report(self, measure: Callable[[], Report], unmeasured: Report) -> Report:
        """The report of ``measure``, unless that is stopped too."""
        with self.holding_back():
            return measure()
        return unmeasured

    def conclude(self, state: FittedState, report: Report) -> None:
        """Complete ``state``. Its report says so if the fit did not reach its end."""
        state.report, state.error = report, self._error
        if self._error is not None:
            is_wanted = isinstance(self._error, KeyboardInterrupt)
            cause = "was interrupted" if is_wanted else f"failed ({type(self._error).__name__})"
            note = f"The fit {cause}, so the explainer has the best weights up to then."
            state.report = replace(report, unfinished=True, warnings=(note, *report.warnings))
