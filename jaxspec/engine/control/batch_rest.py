"""When a batch does better without lookup.

With many answers a further row costs almost as much as a token is worth, and a batch lasts as long as its slowest
answer, whatever the others gain. So unless lookup's rounds clearly win, most rounds run without it.
"""

_LEAST_ANSWERS = 3
_WORTH = 0.7  # Of a token, against its share of a plain round.
_OVERHEAD = 0.005  # Passes that planning and looking up take for each answer.
_FIRST_PROFIT, _MEMORY, _RESTING_CALLS = 0.2, 0.7, 15


class BatchRest:
    def __init__(self) -> None:
        self._profit, self._calls_left = _FIRST_PROFIT, 0

    def takes_call(self) -> bool:
        """Whether the next call is to have no drafts."""
        self._calls_left -= 1
        return self._calls_left >= 0

    def note(self, answers: int, accepted: int, cost: float, plain_cost: float) -> None:
        """Takes a round in which only lookup was asked."""
        if answers >= _LEAST_ANSWERS and self._calls_left < 0:
            profit = _WORTH * accepted * plain_cost / answers - (cost - plain_cost) - _OVERHEAD * answers
            self._profit = _MEMORY * self._profit + profit
            self._calls_left = _RESTING_CALLS if self._profit < 0 else 0
