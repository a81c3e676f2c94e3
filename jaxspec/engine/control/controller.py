"""The controller: chooses, for each answer and each call, which drafters to ask and on what terms.

It turns costs into prices, in tokens: `price = cost * tokens per unit of cost`. The round then sets its own length,
on the device, since only there is the confidence of this very draft known.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxspec.drafters.interface import Drafter
from jaxspec.engine.control.acceptance import Acceptance, AcceptanceRecord
from jaxspec.engine.control.batch_rest import BatchRest
from jaxspec.engine.control.cost_tracker import CostTracker
from jaxspec.engine.control.costs import Costs, DrafterTerms, TargetTerms, as_vector, total, whole_row_amounts
from jaxspec.engine.control.exploration import Exploration
from jaxspec.engine.control.forecast import ByDraft, Forecast, forecast
from jaxspec.engine.programs.state import WIDEST_DRAFT
from jaxspec.engine.programs.transfers import NO_PROPOSAL, Plan, Report
from jaxspec.models.cache import WIDEST_PASS

_NO_WORK = DrafterTerms()
_MEMORY = 0.97  # What is left of an answer's running sums after one more round.
_FIRST_ROUNDS = 4.0  # Those sums start as if after so many plain rounds.
_FIRST_FREE_PROFIT = 0.1  # Tokens a round that lookup is assumed to bring at first.
_RESTING_CALLS = 4  # Resting lookup is asked, and a hopeless drafter reconsidered, in one call of so many.
_HOPELESS_PROFIT = -0.03
_WAKING_MARGIN = 0.05  # The gain that a resting drafter must promise, since its costs are not well known.
_FIRST_ANSWER_LENGTH, _LEAST_REMAINING = 128.0, 16
_CAUTIOUS_TOKENS = 24  # For so long, a drafter with no record gets new terms after every round.
_READING_MARGIN = 1.5  # Catching up must be expected to repay itself so many times.
# It waits while its price is above this, and this for each token so far that lookup did not supply.
_FIRST_READING, _READING_PER_TOKEN = 2.0, 1.0
_PROBING_SHARE = 0.005  # Of the time, for each resting drafter.
_PROBE_RESERVE = 1.0  # Passes of credit for a drafter that starts to rest, as a few misses may be bad luck.
_PROBE_REFUND = 0.8
_CAUTIOUS_DRAFTS = 4  # The longest proposal while its costs are in doubt.
_FOLLOW_UP_SHARE = 0.25  # Of a probe's catching up, for further probes.
_LEAST_BASELINE_INTERVAL, _MOST_BASELINE_INTERVAL = 1, 54  # In calls.
_PLAIN_CALLS = 2  # Of one round each, to find the pace at a depth far beyond any so far.


def round_widths(drafters: int, tile: int | None, fixed: int | None) -> list[int]:
    """The draft lengths to compile rounds for, the usual one first."""
    if not drafters:
        return [0]
    widths = [tile - 1, 2 * tile - 1] if tile else [WIDEST_DRAFT]  # A padded round costs whole tiles.
    return [next((width for width in widths if width >= fixed), fixed)] if fixed else widths


@dataclasses.dataclass
class _DrafterState:
    """One drafter's part in one answer."""

    acceptance: Acceptance
    unread: int  # Tokens that it must read before it next proposes.
    is_resting: bool = False  # The last plan found that asking it would not pay.
    hopeless_plan: Plan | None = None  # The last plan, if it saw no profit and nothing was proposed since.
    # Running sums over the rounds that it drafts for, or would: their tokens, and their cost over a plain round's.
    tokens: float = _FIRST_ROUNDS
    cost: float = _FIRST_ROUNDS


@dataclasses.dataclass
class _AnswerState:
    """What the controller knows of one running answer."""

    pairings: list[_DrafterState]
    length: int
    generated: int
    end: int
    max_drafts: int
    drafted: float = 0.0  # Drafts verified a round, of late.
    free_profit: float = _FIRST_FREE_PROFIT  # Tokens a round that free drafters brought, less their price.
    # Running sums of the tokens that came without a costly drafter's help: all of them, and the drafted ones.
    tokens: float = _FIRST_ROUNDS
    free_tokens: float = 0.0
    is_on_a_run: bool = False


class Controller:
    """`widths` are the compiled draft lengths. With a `fixed` length, whatever is proposed is verified."""

    def __init__(
        self, drafters: Sequence[Drafter], widths: Sequence[int], fixed: int | None, tracker: CostTracker
    ) -> None:
        self.widths, self.tracker, self._fixed = widths, tracker, fixed
        self._drafters = list(drafters)
        self._costly = [index for index, drafter in enumerate(drafters) if drafter.costly]
        self._records: dict[int, list[AcceptanceRecord]] = {}  # By range of temperatures.
        self._answers: dict[int, _AnswerState] = {}  # By slot.
        self._probe_credit = [_PROBE_RESERVE] * len(drafters)  # In passes.
        self._answer_length = _FIRST_ANSWER_LENGTH  # A running mean.
        self._calls, self._exploration, self._rest = 0, Exploration(), BatchRest()
        # Only a round without the costly drafters shows what they add. Such baselines thin out while none surprises.
        self._baseline_interval = self._calls_since_baseline = _LEAST_BASELINE_INTERVAL
        self._plain_calls = 0  # Still to run with no drafter at all.
        self._measured_depth, self._was_surprised = 0, True
        self._work: list[tuple[float, ...]] = []  # Of the call that is being collected.

    def begin(
        self, slot: int, temperature: float, length: int, generated: int, end: int, max_drafts: int, read: Sequence[int]
    ) -> None:
        """Takes an answer that is ready for rounds. Each drafter has `read` so many tokens of its text."""
        new = [AcceptanceRecord(drafter.costly) for drafter in self._drafters]
        records = self._records.setdefault(min(round(2 * temperature), 4), new)
        pairings = [
            _DrafterState(
                Acceptance(record), 0 if drafter.taps else length - 1 - count
            )  # A head reads along with prefill.
            for drafter, record, count in zip(self._drafters, records, read, strict=True)
        ]
        self._answers[slot] = _AnswerState(pairings, length, generated, end, max_drafts)
        if length > 2 * self._measured_depth + WIDEST_PASS:
            self._measured_depth, self._baseline_interval = length, _LEAST_BASELINE_INTERVAL
            self._plain_calls = _PLAIN_CALLS

    def finish(self, slot: int) -> None:
        """Forgets a slot's answer, whether it has ended or was given up."""
        self._rest = BatchRest()
        if (answer := self._answers.pop(slot, None)) and answer.length < answer.end:  # A limit says nothing of lengths.
            self._answer_length += 0.1 * (answer.generated - self._answer_length)

    def abandon(self) -> None:
        """Forgets every answer, after an error."""
        self._answers, self._work = {}, []

    def wanted_width(self) -> int:
        """The wider of two rounds is kept for runs of full acceptance."""
        return self.widths[-1] if any(answer.is_on_a_run for answer in self._answers.values()) else self.widths[0]

    def plans(self, k: int, slots: int) -> np.ndarray:
        """Each drafter's packed terms for each slot, for the next call."""
        packed = np.zeros((len(self._drafters), slots, Plan.size(k)), np.float32)
        if k and self._rest.takes_call():
            return packed
        is_plain = self._fixed is None and self._plain_calls > 0
        for index in range(len(self._drafters) if k and self._answers else 0):
            for slot, plan in self._plans_of(index, k).items():
                packed[index, slot] = (plan._replace(limit=0, once=True) if is_plain else plan).pack()
        return packed

    def can_skip_drafting(self, plans: np.ndarray) -> bool:
        """Whether the round without drafters, which is a percent or two faster, would do better than these plans."""
        if self._fixed is not None or Plan.limits(plans)[self._costly].any() or Plan.is_once(plans):
            return False
        has_lookup = len(self._costly) < len(self._drafters)
        profit = sum(answer.free_profit for answer in self._answers.values() if answer.max_drafts)
        overhead = self.tracker.costs.target.drafting_rounds * len(self._answers) / self._plain_round()
        return (
            not has_lookup or not Plan.limits(plans).any() or (profit < overhead and self._calls % _RESTING_CALLS > 0)
        )

    def update(self, k: int, reports: Mapping[int, Report]) -> tuple[float, float]:
        """Takes one round. Returns the cost of its drafting and of its verifying."""
        if not reports:
            return 0.0, 0.0
        costs, answers = self.tracker.costs, [self._answers[slot] for slot in reports]
        if not self._drafters:
            return 0.0, costs.plain_round([answer.length for answer in answers])
        rounds = [
            (answer, report._replace(proposals=report.proposals or [NO_PROPOSAL] * len(self._drafters)))
            for answer, report in zip(answers, reports.values(), strict=True)
        ]
        target = self._target_work(k, rounds)
        drafters = [self._drafter_work(index, rounds) for index in range(len(self._drafters))]
        self._work.append(tuple(itertools.chain(target, *drafters)))

        plain, verifying = costs.plain_round([answer.length for answer in answers]), total(target, costs.target)
        drafting = [total(*each) for each in zip(drafters, costs.drafters, strict=True)]
        reading = [total(work[-2:], unit[-2:]) for work, unit in zip(drafters, costs.drafters, strict=True)]
        for index in self._costly:
            self._earn_probes(index, rounds, plain)
        drafted = sum(report.drafted for report in reports.values())
        self._exploration.note(reports.values())
        if k and self._fixed is None and all(each.pairings[at].is_resting for each in answers for at in self._costly):
            self._rest.note(len(rounds), sum(len(report.tokens) - 1 for _, report in rounds), verifying, plain)
        row_price = len(rounds) * (verifying / plain - 1) / max(drafted, 1)
        for answer, report in rounds:
            self._advance(answer, report, (verifying + sum(drafting) - sum(reading)) / plain, row_price)
        return sum(drafting), verifying

    def note_time(self, seconds: float | None, calls: int = 1) -> None:
        """Takes the time of the rounds since the last note, or None if it is not known."""
        work, self._work = self._work, []
        self._calls, self._plain_calls = self._calls + 1, max(0, self._plain_calls - 1)
        if not work:
            return
        amounts = np.sum(work, axis=0) + as_vector(TargetTerms(calls=calls), [_NO_WORK] * len(self._drafters))
        self.tracker.observe(amounts, seconds)
        if any(terms.starts for terms in Costs.of(amounts).drafters):
            self._calls_since_baseline += 1
            self._was_surprised = self.tracker.was_surprised
        elif self._calls_since_baseline:
            is_settled = not self._was_surprised and not self.tracker.was_surprised
            interval = self._baseline_interval * 3 if is_settled else self._baseline_interval // 3
            self._baseline_interval = min(max(interval, _LEAST_BASELINE_INTERVAL), _MOST_BASELINE_INTERVAL)
            self._calls_since_baseline = 0
        elif all(each.pairings[index].is_resting for each in self._answers.values() for index in self._costly):
            self._baseline_interval = _LEAST_BASELINE_INTERVAL  # Costs grow stale during a rest.

    # Planning

    def _plans_of(self, index: int, k: int) -> dict[int, Plan]:
        for answer in self._answers.values():
            answer.pairings[index].acceptance.refresh()
        if self._fixed is not None:
            return {slot: self._fixed_plan(index, answer, k, self._fixed) for slot, answer in self._answers.items()}
        speed = sum(each.pairings[index].tokens / each.pairings[index].cost for each in self._answers.values())
        rate = max(speed, len(self._answers)) / self._plain_round()
        if index not in self._costly:
            return {slot: self._free_plan(index, answer, k, rate) for slot, answer in self._answers.items()}
        # The answers that ask a drafter share its steps, so with fewer of them each pays more.
        sharing = len(self._answers)
        while True:
            plans = {slot: self._costly_plan(index, each, k, rate, sharing) for slot, each in self._answers.items()}
            asking = sum(1 for plan in plans.values() if plan.limit)
            if not 0 < asking < sharing:
                break
            sharing = asking
        for slot, answer in self._answers.items():
            answer.pairings[index].is_resting = not plans[slot].limit
        if asking and self._calls_since_baseline >= self._baseline_interval:
            return {slot: plan._replace(limit=0, once=True) for slot, plan in plans.items()}
        slot = list(plans)[self._calls % len(plans)]
        # Calls between probes keep their cost from being taken for a slower pace.
        if not self._calls_since_baseline and self._buys_probe(index, self._answers[slot]):
            # Its token is not verified, so that the call's time shows the drafter's own cost.
            plans[slot] = plans[slot]._replace(limit=1, skip_above=np.inf, once=True, prices=np.full(k, 1e9))
        return plans

    def _fixed_plan(self, index: int, answer: _AnswerState, k: int, length: int) -> Plan:
        acceptance = answer.pairings[index].acceptance
        usual = float((acceptance.odds * acceptance.record.shares).sum()) ** np.arange(1, length + 1)
        skip_above = float(usual.sum()) + 1e-3 * k if index else np.inf
        return Plan.verifying_all(length, k)._replace(odds=acceptance.odds, skip_above=skip_above)

    def _free_plan(self, index: int, answer: _AnswerState, k: int, rate: float) -> Plan:
        odds, prices = answer.pairings[index].acceptance.odds, rate * self._rows(answer, k)
        return Plan.verifying_all(min(k, answer.max_drafts), k)._replace(
            odds=odds, prices=prices, once=self._exploration.is_due
        )

    def _costly_plan(self, index: int, answer: _AnswerState, k: int, rate: float, sharing: int) -> Plan:
        pairing, unit = answer.pairings[index], self.tracker.costs.drafters[index]
        # Planning takes a share of a small model's time. A plan fits only the width that it was made for.
        if pairing.hopeless_plan and len(pairing.hopeless_plan.prices) == k and self._calls % _RESTING_CALLS:
            return pairing.hopeless_plan
        acceptance, verifying = pairing.acceptance, rate * self._rows(answer, k)
        company = 1 + (sharing - 1) * 0.5 ** np.arange(k)  # Fewer answers go on to each later token.
        steps = (unit.steps + (company - 1) * unit.batched_tokens) / company + unit.step_depth * self._depth(
            index, answer
        )
        expected = forecast(
            acceptance.odds, acceptance.record.shares, rate * unit.starts / sharing, rate * steps, verifying
        )
        reading = rate * self._reading(index, answer)
        least = _WAKING_MARGIN * (1 + expected.accepted) if pairing.is_resting else 0.0
        pays = expected.profit > least and self._repays(answer, expected, reading, rate * unit.read_tokens)
        in_doubt = self._baseline_interval == _LEAST_BASELINE_INTERVAL
        limit = min(k, answer.max_drafts, _CAUTIOUS_DRAFTS if in_doubt else k) if pays else 0
        is_new = acceptance.record.is_new and answer.generated < _CAUTIOUS_TOKENS
        once = pays and (is_new or in_doubt or self._exploration.is_due)
        plan = Plan(limit, expected.reservation, once, acceptance.odds, expected.thresholds, verifying)
        pairing.hopeless_plan = plan if expected.profit < _HOPELESS_PROFIT else None
        return plan

    def _repays(self, answer: _AnswerState, expected: Forecast, reading: float, keeping_up: float) -> bool:
        """Whether drafting for the rest of the answer is likely to repay the price of `reading` what was missed."""
        # An answer that has outlasted the usual length is expected to run as long again.
        likely = max(self._answer_length - answer.generated, answer.generated, _LEAST_REMAINING)
        remaining, free_share = min(likely, answer.end - answer.length), answer.free_tokens / answer.tokens
        saving = (1 - free_share) * expected.profit / (1 + expected.accepted) - free_share * keeping_up
        # A long read waits for a few tokens, which show whether the answer is short, or lookup covers it.
        is_due = reading <= _FIRST_READING + _READING_PER_TOKEN * answer.generated * (1 - free_share)
        return is_due and remaining * saving >= _READING_MARGIN * reading

    def _buys_probe(self, index: int, answer: _AnswerState) -> bool:
        """A probe asks a resting drafter for one token, to keep its record and its costs up to date."""
        reading = self._reading(index, answer)
        is_useful = answer.pairings[index].is_resting and answer.max_drafts and answer.end - answer.length > 1
        left = self._probe_credit[index] - self._probe(index, answer) - reading
        if not is_useful or left < 0:
            return False
        self._probe_credit[index] = min(left, _PROBE_RESERVE) + _FOLLOW_UP_SHARE * reading
        return True

    def _probe(self, index: int, answer: _AnswerState) -> float:
        unit = self.tracker.costs.drafters[index]
        return unit.starts + unit.steps + unit.step_depth * self._depth(index, answer) + self.tracker.costs.target.calls

    def _reading(self, index: int, answer: _AnswerState) -> float:
        return total(self._reading_work(index, answer), self.tracker.costs.drafters[index][-2:])

    def _plain_round(self) -> float:
        return self.tracker.costs.plain_round([answer.length for answer in self._answers.values()])

    def _rows(self, answer: _AnswerState, k: int) -> ByDraft:
        """The cost of verifying 1, 2, ... drafts of this answer, beside the other answers' rows."""
        others = sum(1 + each.drafted for each in self._answers.values() if each is not answer)

        def by(costs: Costs) -> ByDraft:
            rows = costs.rows(others + np.arange(1, k + 2))
            return rows[1:] - rows[0] + costs.target.draft_depth * answer.length * np.arange(1, k + 1)

        learned = by(self.tracker.costs)
        return np.minimum(learned, by(self.tracker.guess)) if self._exploration.is_due else learned

    # Accounting

    def _depth(self, index: int, answer: _AnswerState) -> int:
        """How many of the text's tokens a drafter holds."""
        return min(answer.length, self._drafters[index].window or answer.length)

    def _reading_work(self, index: int, answer: _AnswerState) -> tuple[float, float]:
        """The last two of `DrafterTerms`, if the drafter caught up now."""
        depth = self._depth(index, answer)
        unread = min(answer.pairings[index].unread, depth)
        return unread, unread * (depth - unread / 2)

    def _target_work(self, k: int, rounds: Sequence[tuple[_AnswerState, Report]]) -> TargetTerms:
        return TargetTerms(
            1,
            0,
            1 if k else 0,
            1 if k > self.widths[0] else 0,
            sum(answer.length for answer, _ in rounds),
            sum(answer.length * report.drafted for answer, report in rounds),
            *whole_row_amounts(sum(1 + report.drafted for _, report in rounds)),
        )

    def _drafter_work(self, index: int, rounds: Sequence[tuple[_AnswerState, Report]]) -> DrafterTerms:
        asked = [(answer, len(each.proposals[index].tokens)) for answer, each in rounds if each.proposals[index].tokens]
        if not asked or not self._drafters[index].costly:
            return _NO_WORK
        counts = [count for _, count in asked]
        reading = [self._reading_work(index, answer) for answer, _ in asked]
        return DrafterTerms(
            starts=1,
            steps=max(counts),
            batched_tokens=sum(counts) - max(counts),
            step_depth=sum(self._depth(index, answer) * count for answer, count in asked),
            read_tokens=sum(tokens for tokens, _ in reading),
            read_depth=sum(depth for _, depth in reading),
        )

    def _earn_probes(self, index: int, rounds: Sequence[tuple[_AnswerState, Report]], plain: float) -> None:
        """Credit grows while a drafter rests. A probe that was right is mostly refunded, if drafting could pay."""
        for answer, report in rounds:
            if answer.pairings[index].is_resting:
                self._probe_credit[index] += _PROBING_SHARE * plain / len(rounds)
                probe = self._probe(index, answer)
                if report.proposals[index].tokens[:1] == report.tokens[:1] and probe < plain / 3:
                    self._probe_credit[index] += _PROBE_REFUND * probe
            elif self._probe_credit[index] < _PROBE_RESERVE:
                self._probe_credit[index] += 3 * _PROBING_SHARE * plain / len(rounds)

    def _advance(self, answer: _AnswerState, report: Report, relative_cost: float, row_price: float) -> None:
        gained, accepted = len(report.tokens), len(report.tokens) - 1
        is_helped = False
        for drafter, pairing, proposal in zip(self._drafters, answer.pairings, report.proposals, strict=True):
            pairing.acceptance.add(proposal, report.tokens)
            pairing.unread = 0 if proposal.tokens else pairing.unread + gained
            if proposal.tokens:
                pairing.hopeless_plan = None
            if drafter.taps:
                pairing.unread %= WIDEST_PASS  # A head's backlog is read whenever it is full.
            is_helped = is_helped or (drafter.costly and bool(proposal.tokens))
            # Lookup's long runs say nothing of what a token is worth where a costly drafter is needed.
            if not drafter.costly or proposal.tokens or not accepted:
                pairing.tokens = pairing.tokens * _MEMORY + gained
                pairing.cost = pairing.cost * _MEMORY + relative_cost
        answer.tokens = answer.tokens * _MEMORY + gained
        answer.free_tokens = answer.free_tokens * _MEMORY + (0 if is_helped else accepted)
        answer.free_profit += (1 - _MEMORY) * (accepted - row_price * report.drafted - answer.free_profit)
        answer.drafted += 0.2 * (report.drafted - answer.drafted)
        answer.length, answer.generated = answer.length + gained, answer.generated + gained
        answer.is_on_a_run = gained > self.widths[0]
