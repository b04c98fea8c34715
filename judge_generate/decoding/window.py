"""How many tokens to draft.

The choice depends on the row's own history and never on a clock: the window decides which tokens a judge sees, so
a timed choice would make judged text differ from run to run.
"""

from collections.abc import Sequence

from .rows import Round

MAX_WINDOW = 5  # FBGEMM's cost steps up after six tokens a pass
MIN_SURVIVAL = 0.1  # about what one more token costs, as a share of a target pass
REMEMBERED_ROUNDS = 16
PRIOR_ACCEPTED, PRIOR_REJECTED = 8, 2


def choose_window(rounds: Sequence[Round]) -> int:
    """Draft as far as a token is still likely enough to be accepted to pay for itself."""
    recent = rounds[-REMEMBERED_ROUNDS:]
    accepted = PRIOR_ACCEPTED + sum(each.accepted for each in recent)
    rejected = PRIOR_REJECTED + sum(each.accepted < each.drafted for each in recent)
    rate = accepted / (accepted + rejected)
    return max(1, sum(rate**depth >= MIN_SURVIVAL for depth in range(1, MAX_WINDOW + 1)))
