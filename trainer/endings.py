"""The ways in which a run fails although no step raises: it diverges, or its input ends too soon."""

import math
from collections.abc import Sequence

from rebec.core.advice import option

MAX_SKIPPED = 20  # A run has diverged once it skips this many of its latest `_WINDOW` steps.

_WINDOW = 2 * MAX_SKIPPED
_LAST_STEPS = 10  # A finished run has also diverged if it skipped most of this many last steps.


class DivergedError(RuntimeError):
    """Too many steps made no update, or the weights are no longer finite."""


class InputEndedError(RuntimeError):
    """The training input ended before the step that the run was asked to reach."""


class SkippedSteps:
    """Tracks the recent steps that were skipped or had a non-finite gradient, to detect divergence.

    `earlier` holds such steps from the checkpoint, so that a restart does not forget them.
    """

    def __init__(self, earlier: Sequence[int]) -> None:
        self.steps = list(earlier)
        self.are_too_many = False
        self._not_finite_since: int | None = None

    def note(self, step: int, is_skipped: bool, grad_norm: float) -> None:
        """Records the outcome of one step. A gradient that is not finite counts as a skip, even if it was applied."""
        if math.isfinite(grad_norm):
            self._not_finite_since = None
        elif not self._not_finite_since:
            self._not_finite_since = step
        self.steps = self._among_last(_WINDOW, step)
        if is_skipped or self._not_finite_since:
            self.steps.append(step)
            self.are_too_many |= len(self.steps) >= MAX_SKIPPED

    def check(self, step: int, is_finished: bool, saved_steps: Sequence[int]) -> None:
        """Raises `DivergedError` if too many steps were skipped, or if a finished run skipped most of its last ones.

        `saved_steps` are the steps that have checkpoints, from which the error suggests one to go back to.
        """
        for window in (_WINDOW, _LAST_STEPS):
            skipped = self._among_last(window, step)
            num_steps = min(window, step)
            if self.are_too_many or (is_finished and 2 * len(skipped) > num_steps):
                raise self._diverged(skipped, num_steps, saved_steps)

    def _diverged(self, skipped: Sequence[int], num_steps: int, saved_steps: Sequence[int]) -> DivergedError:
        count = f"{len(skipped)} of the last {num_steps} steps made no good update"
        if self._not_finite_since == skipped[0]:
            cause = f"The gradient has not been finite since step {skipped[0]}, so {count}"
        else:
            cause = f"{count}, as their gradient was not finite or exceeded skip_step_gradient_norm_value"
        if earlier := [saved for saved in saved_steps if saved < skipped[0]]:
            rollback = f"{option('--restore_checkpoint_step')}={max(earlier)}"
            way_out = f"Go back with {rollback} and a lower LEARNING_RATE"
        else:
            way_out = "No checkpoint is older than that. Start in another folder with a lower LEARNING_RATE"
        return DivergedError(f"{cause}. {way_out}, or look at the data.")

    def _among_last(self, count: int, step: int) -> list[int]:
        return [skipped for skipped in self.steps if skipped > step - count]
