"""The draft length follows cost and acceptance.

These run the real step. Its clock is replaced by that of an imagined machine, which the controller must learn.
"""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec
from jaxspec.drafters.interface import Draft, Drafter
from jaxspec.engine.control import cost_tracker
from jaxspec.engine.control.acceptance import AcceptanceRecord
from jaxspec.engine.control.batch_rest import BatchRest
from jaxspec.engine.control.cost_tracker import CostTracker
from jaxspec.engine.control.costs import CostModel, Costs, DrafterTerms, TargetTerms, as_vector, row_amounts
from jaxspec.engine.options import Request
from jaxspec.engine.programs.placement import Placement
from tests.support.checkpoints import VOCABULARY_SIZE
from tests.support.families import family_folder

PROMPT = [40, 41, 42, 43, 44]
SAMPLED = {"temperature": 0.9, "seed": 3, "ignore_eos": True}
CONTEXT = 1024


class Guesser(Drafter):
    """Proposes from a script of tokens and confidences, by position, for as long as its budget says."""

    def __init__(self):
        self.script = nnx.Param(jnp.zeros((2, CONTEXT)))

    def propose(self, target, state, texts, budget, k):
        tokens, confidence = self.script[...].at[:, texts.length[:, None] + jnp.arange(k)].get(mode="clip")
        chances = budget.chance(confidence)
        goes_on = (jnp.cumprod(chances, axis=1) / chances > budget.thresholds) | (not self.costly)
        count = jnp.cumprod(goes_on & (confidence > 0), axis=1).sum(axis=1)
        return Draft(tokens.astype(jnp.int32), jnp.minimum(budget.limit, count), confidence), state


class FreeGuesser(Guesser):
    costly = False


def costs(row=0.17, step=1 / 12, start=1e-3, read=0.012, depth=1e-6):
    """By default a 3B model with a 135M drafter, on a CPU."""
    target = TargetTerms(1, 0.01, 0.01, 0.8, depth, depth * 0.7, *[row] * 5)
    return Costs(target, (DrafterTerms(1, 1, 1, 1, 1, 1), DrafterTerms(start, step, step / 6, 1e-7, read, 1e-8)))


def give_scripts(engine, text, chances, random):
    """Each drafter is right with its chance at each position, and proposes nothing where that is None."""
    scripts = []
    for chance in chances:
        chance = np.broadcast_to(np.array(chance, float), CONTEXT)
        is_right = random.random(CONTEXT) < chance
        tokens = (np.resize(text, CONTEXT) + np.where(is_right, 0, 1 + len(scripts))) % VOCABULARY_SIZE
        scripts.append(jnp.array([tokens, np.where(np.isnan(chance), 0, 0.6)], jnp.float32))
    programs, given = engine.take_session().programs, iter(scripts)
    programs.weights = tuple(next(given) if leaf.shape == (2, CONTEXT) else leaf for leaf in programs.weights)


class Machine:
    """An engine with a free and a costly drafter, whose calls take what `true` says, give or take 5%."""

    def __init__(self, plain, monkeypatch, true, guess=None, stored=None, parallel=None):
        guess = guess or costs(row=0.15, step=0.07, start=0.02, read=0.01)
        monkeypatch.setattr(cost_tracker, "guess_costs", lambda *_: guess)
        monkeypatch.setattr(CostTracker, "_stored", lambda _: stored and stored.vector)
        monkeypatch.setattr(CostTracker, "save", lambda _: None)
        self.plain, self.true, self.random = plain, true, np.random.default_rng(0)
        drafters = [FreeGuesser(), Guesser()]
        self.engine = jaxspec.load(plain.settings["model"], drafters, parallel=parallel, threads=1)
        self.engine._scheduler.session.programs.round(0).compiled()
        self.work, self.disturbance = [], lambda: 1.0
        tracker = self.engine._scheduler.controller.tracker
        observe = tracker.observe

        def timed(amounts, seconds):
            self.work.append(amounts)
            observe(amounts, self.time_of(amounts) * self.random.lognormal(0, 0.05) * self.disturbance())

        tracker.observe = timed

    def time_of(self, amounts):
        return amounts @ self.true.vector

    def script(self, text, free, costly):
        give_scripts(self.engine, text, (free, costly), self.random)

    def speedup(self, free=None, costly=None, tokens=500, prompt=PROMPT, **options):
        """Over plain decoding, of one answer from an empty cache."""
        options = SAMPLED | {"max_tokens": tokens} | options
        expected = self.plain.generate(prompt, **options).token_ids
        self.script(prompt + expected, free, costly)
        self.engine.reset()
        self.work.clear()
        assert self.engine.generate(prompt, **options).token_ids == expected
        plain = sum(self.true.plain_round([len(prompt) + at]) for at in range(1, tokens))
        return plain / sum(map(self.time_of, self.work))

    @property
    def drafter_work(self):
        return Costs.of(sum(self.work)).drafters[1]


@pytest.fixture
def machine(plain, monkeypatch):
    return lambda true=None, **options: Machine(plain, monkeypatch, true or costs(), **options)


def best_speedup(acceptance, row, step=0.0, start=0.0):
    lengths = np.arange(17)
    return max(np.cumsum(acceptance**lengths) / (1 + lengths * (row + step) + np.where(lengths, start, 0)))


@pytest.mark.parametrize("acceptance", [0.0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("row", [0.02, 0.17, 0.6])
def test_a_free_drafter_is_near_its_best_fixed_length(machine, row, acceptance):
    speedup = machine(costs(row=row)).speedup(free=acceptance, tokens=900)
    assert speedup > max(0.97, 0.87 * best_speedup(acceptance, row))


@pytest.mark.parametrize("acceptance", [0.0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize(("row", "step", "start"), [(0.17, 1 / 12, 0), (0.1, 0.3, 0), (0.8, 0.8, 0), (0.05, 0.01, 0.9)])
def test_a_costly_drafter_is_near_its_best_fixed_length(machine, row, step, start, acceptance):
    """The first answer pays for learning costs that are up to 45 times the guess."""
    imagined = machine(costs(row, step, start or 1e-3))
    assert imagined.speedup(costly=acceptance, tokens=200) > 0.85
    assert imagined.speedup(costly=acceptance, tokens=900) > max(
        0.97, 0.85 * best_speedup(acceptance, row, step, start)
    )


# The time of a pass by its rows, in shapes that the cost model's bands cannot take.
PASS_TIMES = {
    "roofline": lambda rows: max(1, rows / 3),
    "tiles of 3": lambda rows: 0.4 + 0.6 * np.ceil(rows / 3),
    "spill after 6": lambda rows: 1 + 0.05 * (rows - 1) + 1.5 * (rows > 6),
    "square": lambda rows: 1 + 0.03 * (rows - 1) ** 2,
}


@pytest.mark.parametrize("acceptance", [0.6, 0.9])
@pytest.mark.parametrize("shape", PASS_TIMES)
def test_machines_that_the_cost_model_cannot_describe(machine, shape, acceptance, request):
    """It must do as well as on those that it can."""
    if (shape, acceptance) == ("spill after 6", 0.9):
        request.applymarker(pytest.mark.xfail(reason="The best length is at a cliff inside one band.", strict=True))
    imagined, pass_time = machine(costs(depth=0)), PASS_TIMES[shape]

    def time_of(amounts):
        work = Costs.of(amounts).target
        further_rows = work.row_2 + work.rows_to_4 + work.rows_to_8 + work.rows_to_16 + work.later_rows
        return work.passes * pass_time(1 + further_rows / work.passes)  # The rounds of one call share a plan.

    imagined.time_of = time_of
    best = max(np.cumsum(acceptance ** np.arange(17)) / [pass_time(rows) for rows in range(1, 18)])
    assert imagined.speedup(free=acceptance, tokens=900) > max(0.97, 0.87 * best)


def test_an_always_wrong_drafter_costs_little_even_in_the_first_answer(machine):
    assert machine().speedup(costly=0.0, tokens=200) > 0.97


def test_both_drafters_together_are_as_fast_as_either(machine):
    """Lookup is right for stretches, as in editing, and between them it guesses badly."""
    lookup = np.where(np.arange(CONTEXT) % 100 < 50, 1.0, np.where(np.arange(CONTEXT) % 5, np.nan, 0.5))
    alone = [machine().speedup(tokens=900, **chance) for chance in ({"free": lookup}, {"costly": 0.65})]
    assert machine().speedup(lookup, 0.65, tokens=900) > max(alone) > 1.3


@pytest.mark.parametrize("costly", [0.0, 0.7])
def test_a_round_widens_for_runs_whether_or_not_a_drafter_rests(machine, monkeypatch, costly):
    """An accelerator has rounds of two widths, and a resting drafter's terms must fit each."""
    monkeypatch.setattr("jaxspec.engine.engine.round_widths", lambda *_, **__: [3, 16])
    imagined = machine(costs(row=0.02))
    imagined.engine._scheduler.session.programs.round(16).compiled()
    lookup = np.where(np.arange(CONTEXT) % 100 < 60, 1.0, np.nan)
    assert imagined.speedup(lookup, costly) > 1.3
    work = Costs.of(sum(imagined.work)).target
    assert 0 < work.wide_rounds < work.passes


def test_a_batch_keeps_its_texts_on_an_accelerators_schedule(machine, plain, monkeypatch):
    """Rounds change their width and run ahead, while answers of random lengths and limits come and go."""
    monkeypatch.setattr("jaxspec.engine.engine.round_widths", lambda *_, **__: [3, 16])
    imagined, random = machine(costs(row=0.02), parallel=3), np.random.default_rng(0)
    session = imagined.engine.take_session()
    session.runs_ahead = True
    session.programs.round(16).compiled()
    expected = plain.generate(PROMPT, **SAMPLED, max_tokens=300).token_ids
    for _ in range(8):
        lookup = np.repeat(random.choice([1.0, 0.5, np.nan], CONTEXT // 32), 32)
        imagined.script(PROMPT + expected, lookup, random.choice([0.0, 0.6, 1.0]))
        lengths, limits = random.integers(1, 300, 6).tolist(), random.choice([0, 2, 9, 64], 6).tolist()
        requests = [Request(**SAMPLED, max_tokens=n, max_draft_tokens=k) for n, k in zip(lengths, limits, strict=True)]
        answers = [answer for request in requests for answer in imagined.engine.prepare(PROMPT, request)]
        texts = [chunk.result.token_ids for chunk in imagined.engine.run(answers) if chunk.result]
        assert texts == [expected[:length] for length in lengths]
    work = Costs.of(sum(imagined.work)).target
    assert 0 < work.wide_rounds < work.passes


def test_a_long_prompt_is_read_only_if_the_answer_can_repay_it(machine):
    imagined, prompt = machine(), list(range(3, 303)) * 2
    assert imagined.speedup(costly=0.7, tokens=16, prompt=prompt) > 0.97
    assert imagined.drafter_work.read_tokens == 0
    assert imagined.speedup(costly=0.7, tokens=300, prompt=prompt) > 0.85 * best_speedup(0.7, 0.17, 1 / 12)
    assert 600 < imagined.drafter_work.read_tokens < 700
    imagined.speedup(free=1.0, costly=0.7, tokens=300, prompt=prompt)
    assert imagined.drafter_work.read_tokens == 0


def test_costs_learned_on_a_short_text_do_not_mislead_on_a_long_one(machine):
    deep = costs(row=0.1, depth=5e-3)
    imagined = machine(deep, guess=costs(depth=1e-3))
    assert imagined.speedup(free=0.4, tokens=60) > 1.1
    assert imagined.speedup(free=0.4, tokens=300, prompt=list(range(3, 353)) * 2) > 0.97


def test_a_stored_figure_from_a_busy_machine_is_corrected(machine):
    imagined = machine(stored=costs(row=2.0, step=1.0, read=0.2))
    assert imagined.speedup(costly=0.65, tokens=500) > 1.2
    assert imagined.speedup(costly=0.65, tokens=500) > 0.88 * best_speedup(0.65, 0.17, 1 / 12)


def test_a_wrong_cost_of_later_rows_does_not_keep_drafts_short(machine):
    """As after one slow call: the second row is priced well and used, and the others eight times too high."""
    imagined = machine(costs(row=0.27))
    tracker = imagined.engine._scheduler.controller.tracker
    tracker._model._state[TargetTerms._fields.index("rows_to_4") : len(TargetTerms._fields)] = np.log(8)
    assert imagined.speedup(free=1.0, tokens=300) > 0.75 * best_speedup(1.0, 0.27)


def test_drafting_returns_after_a_time_in_which_it_did_not_pay(machine):
    imagined = machine(costs(row=0.9, step=0.5))
    imagined.speedup(costly=0.65, tokens=300)
    imagined.true = costs()
    imagined.speedup(costly=0.65, tokens=900)
    assert imagined.speedup(costly=0.65, tokens=500) > 0.88 * best_speedup(0.65, 0.17, 1 / 12)


def test_a_rested_drafter_comes_back_when_the_text_suits_it(machine):
    imagined = machine()
    assert imagined.speedup(costly=0.0, tokens=600) > 0.97
    imagined.speedup(costly=0.9, tokens=100)
    assert imagined.speedup(costly=0.9, tokens=300) > 1.8


def test_failure_at_one_temperature_is_not_held_against_another(machine):
    imagined = machine()
    imagined.speedup(costly=0.0, tokens=300, temperature=1.5)
    assert imagined.speedup(costly=0.9, tokens=40, temperature=0) > 1.5


def test_answers_in_one_batch_keep_their_own_records(machine, plain):
    imagined, options = machine(costs(row=0.1), parallel=2), SAMPLED | {"max_tokens": 300}
    imagined.script(PROMPT + plain.generate(PROMPT, **options | {"temperature": 0}).token_ids, 0.9, None)
    requests = [Request(**options | {"temperature": temperature}) for temperature in (0, 20)]
    answers = [answer for request in requests for answer in imagined.engine.prepare(PROMPT, request)]
    for answer in answers:
        imagined.engine.submit(answer, lambda chunk: None)
    while not all(answer.result for answer in answers):
        imagined.engine.step()
    greedy, hot = (answer.result.stats for answer in answers)
    assert greedy.drafted / greedy.rounds > 3 and hot.drafted / hot.rounds < 0.3


@pytest.mark.parametrize("kind", ["spikes", "busy stretches"])
def test_other_work_on_the_machine_leaves_the_costs_alone(kind):
    true, random = costs(row=0.3, step=0.15), np.random.default_rng(0)
    model = CostModel(costs())
    for call in range(300):
        steps = random.integers(4)
        rows = 1 + random.integers(steps + 1)
        drafting = DrafterTerms(min(steps, 1), steps)
        amounts = as_vector(TargetTerms(1, 1, 1, 0, 0, 0, *row_amounts(rows)), [DrafterTerms(), drafting])
        is_disturbed = random.random() < 0.1 if kind == "spikes" else call // 40 % 2 == 0
        slowdown = (random.uniform(2, 20) if kind == "spikes" else 3) if is_disturbed else 1
        model.observe(amounts, 0.07 * amounts @ true.vector * random.lognormal(0, 0.03) * slowdown)
    learned = Costs.of(model.vector)
    assert (learned.rows(4), learned.drafters[1].steps) == pytest.approx((0.9, 0.15), rel=0.25)


def test_luck_with_short_matches_does_not_make_lookup_sure_of_long_ones():
    record = AcceptanceRecord(is_costly=False)
    for _ in range(5):
        record.add(4, 1.0)
    assert record.odds[4] > 0.6 and record.odds[12] < 0.8


def test_a_mixtures_first_rows_are_guessed_dearer(plain):
    mixture = jaxspec.load(family_folder("mixtral"), "ngram")._scheduler.controller.tracker.guess.target
    dense = plain._scheduler.controller.tracker.guess.target
    assert mixture.row_2 > mixture.rows_to_8 > dense.rows_to_8 == dense.row_2


def test_hosts_go_by_the_first_ones_clock(plain, monkeypatch):
    engine, sent = plain.with_draft("ngram"), []
    monkeypatch.setattr(Placement, "spans_hosts", True)
    monkeypatch.setattr(Placement, "agreed", lambda self, values: sent.append(values) or sent[0])
    tracker = engine._new_tracker(engine._scheduler.session)
    for call in range(32):
        rows = 1 + call % 2
        tracker.observe(as_vector(TargetTerms(passes=1, row_2=rows - 1), [DrafterTerms()]), rows if call else None)
        assert tracker.costs == Costs.of(sent[0][:-1])
    assert len(sent) == 3 and Costs.of(sent[2][:-1]).rows(2) > 2 * tracker.costs.rows(2)


def test_wide_rounds_are_kept_for_runs_of_full_acceptance(machine):
    imagined = machine(costs(row=0.01))
    imagined.engine._scheduler.controller.widths = [7, 16]
    for chance, is_wide in [(0.3, False), (1.0, True)]:
        imagined.engine._scheduler.session.programs.round(16).compiled()
        imagined.speedup(free=chance, tokens=300)
        assert (Costs.of(sum(imagined.work)).target.wide_rounds > 0) == is_wide


def test_length_rises_on_copied_text_and_falls_on_new_text(plain, monkeypatch):
    monkeypatch.setattr(CostTracker, "observe", lambda *_: None)
    monkeypatch.setattr(CostTracker, "_stored", lambda _: None)
    monkeypatch.setattr(cost_tracker, "guess_costs", lambda *_: Costs(costs(row=0.1).target, costs().drafters[:1]))
    engine = plain.with_draft("ngram")

    def drafts_a_round(**sampling):
        stats = engine.generate(PROMPT, max_tokens=400, **SAMPLED | sampling).stats
        return stats.drafted / stats.rounds

    # A penalty far below one makes the model copy what it has said; one far above keeps it from doing so.
    copying, inventing = {"repeat_penalty": 0.2, "top_k": 1}, {"repeat_penalty": 5}
    assert drafts_a_round(**copying) > 4
    assert drafts_a_round(**inventing) < 0.5
    assert drafts_a_round(**copying) > 4


def test_learned_costs_start_the_next_run_and_survive_damage(plain, tmp_path, monkeypatch):
    def start():
        return plain.with_draft("ngram")._scheduler.controller.tracker.costs.vector

    monkeypatch.setenv("JAXSPEC_HOME", str(tmp_path))
    guess = start()
    plain.with_draft("ngram").generate(PROMPT, max_tokens=300, repeat_penalty=5, **SAMPLED)
    [path] = tmp_path.glob("costs/*")
    stored = json.loads(path.read_text())
    assert len(stored["costs"]["passes"]) == len(guess) and not np.array_equal(start(), guess)
    for passes in ([1.0], [float("nan")] * len(guess), "text"):
        path.write_text(json.dumps(stored | {"costs": {"passes": passes}}))
        np.testing.assert_array_equal(start(), guess)
    path.write_text("{")
    np.testing.assert_array_equal(start(), guess)


def test_first_drafts_are_longer_on_processors_that_sum_bytes_in_one_instruction(plain, monkeypatch):
    """Further rows are cheaper there, and until calls are timed, only the guess can know it."""
    monkeypatch.setattr(CostTracker, "observe", lambda *_: None)
    monkeypatch.setattr(CostTracker, "_stored", lambda _: None)
    text = PROMPT + plain.generate(PROMPT, max_tokens=300, **SAMPLED).token_ids

    def drafts_a_round(instruction_set):
        monkeypatch.setattr(cost_tracker.cpu_kernels, "instruction_set", lambda: instruction_set)
        engine = plain.with_draft([FreeGuesser(), Guesser()])
        give_scripts(engine, text, (0.7, None), np.random.default_rng(0))
        stats = engine.generate(PROMPT, max_tokens=300, **SAMPLED).stats
        return stats.drafted / stats.rounds

    with_them, without = ("avx512_vnni", "avx_vnni", "neon", "neon_i8mm"), ("avx512", "avx2", "portable")
    assert min(map(drafts_a_round, with_them)) > max(map(drafts_a_round, without))


@pytest.mark.parametrize(("accepted", "least", "most"), [(2, 0.05, 0.1), (40, 1, 1)])
def test_a_batch_looks_up_only_while_that_clearly_wins(accepted, least, most):
    rest, asked = BatchRest(), 0
    for _ in range(200):
        if not rest.takes_call():
            asked += 1
            rest.note(answers=8, accepted=accepted, cost=1.3 + 0.1 * (accepted + 1), plain_cost=1.3)
    assert least <= asked / 200 <= most
