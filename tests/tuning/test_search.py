"""The search, on a made-up model whose speed and errors are known."""

import json
import random
from types import SimpleNamespace

import pytest
from support import SCRIPT, edit_json, generator, resolved

from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.engine.request import Request, Result
from jax_slowfast.engine.usage import Usage
from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.paired import paired_difference
from jax_slowfast.io.files import OutputFile
from jax_slowfast.tuning import evaluator as evaluating
from jax_slowfast.tuning import search as searching
from jax_slowfast.tuning.evaluator import Evaluator
from jax_slowfast.tuning.journal import Journal
from jax_slowfast.tuning.objectives import Agreement
from jax_slowfast.tuning.report import Report, frontier
from jax_slowfast.tuning.search import Search
from jax_slowfast.tuning.space import STATIC, Space

HELD = {"sampler": "threshold"}


class Model(Usage):
    """Stands in for a generator and for the clock. A row is wrong below its own threshold."""

    most_slots, setup, plan = 8, "nothing", SimpleNamespace(replicas=[None])

    def __init__(self, needs, compile_seconds=0, plain_seconds=5, wrong="wrong"):
        self.needs, self.seconds_to_compile, self.wrong = needs, compile_seconds, wrong
        self.checkpoint, self.usage = generator("demo").checkpoint, self
        self.now = self.compile_seconds = 0
        self.asked, self.programs, self.plain_seconds = [], set(), plain_seconds

    def monotonic(self):
        return self.now

    def clock(self):
        return self.now - self.compile_seconds

    def generate_many(self, requests, settings, raw):
        program = tuple(getattr(settings, name) for name in STATIC)
        if program not in self.programs:
            self.programs.add(program)
            self.now += self.seconds_to_compile
            self.compile_seconds += self.seconds_to_compile
        for index, request in reversed(list(enumerate(requests))):
            plain, row = settings.sampler == "fixed", int(request.prompt)
            self.now += self.plain_seconds if plain else settings.threshold**4
            self.asked.append((row, settings))
            text = "right" if plain or settings.threshold >= (self.needs[row] or 0) else self.wrong
            error = "too long" if self.needs[row] is None else None
            yield Result(index=index, id=index, text=text, finish_reason="eos", error=error)


@pytest.fixture
def search(tmp_path, monkeypatch):
    def run(model, budget=1, trials=30, seconds=1e9, resume=False, objective=Agreement):
        monkeypatch.setattr(searching, "time", model)
        monkeypatch.setattr(evaluating, "time", model)
        file = OutputFile(str(tmp_path / "journal"), tmp_path)
        journal = Journal(file=file, fingerprint={"input": "same"})
        if resume:
            journal = journal.resumed()
        prompts = objective(Request(str(row)) for row in range(len(model.needs)))
        evaluator = Evaluator(model, prompts, False, journal.plain, seed=0, limit=10**6)
        search = Search(evaluator, Space(HELD, SCRIPT), journal, budget, model.now, seconds)
        return Report(search, search.run(trials))

    return run


def spread(rows):
    """A threshold of 0.8 gets none wrong, and each 0.01 less gets 5% more."""
    rng = random.Random(0)
    return [rng.uniform(0.6, 0.8) for _ in range(rows)]


def said(report):
    return " ".join(report.sentences())


@pytest.mark.parametrize(("budget", "least", "most"), [(1, 0.8, 0.83), (30, 0.74, 0.78)])
def test_it_spends_the_budget_and_no_more(search, budget, least, most):
    report = search(Model(spread(900)), budget)
    assert least <= report.settings.threshold <= most
    assert report.winner.loss.points <= budget


class FirstWord(Agreement):
    """A score that, like most, reads only a part of the answer."""

    def ask(self, rows, settings, answer):
        results = answer([self.requests[row][0] for row in rows], settings)
        return [float(result.text.startswith("right")) for result in results]


@pytest.mark.parametrize(("text", "least", "most"), [("right right", 0.8, 0.83), ("right", 0, 0.7)])
def test_repeats_are_held_to_the_budget_where_the_score_misses_them(search, text, least, most):
    report = search(Model(spread(900), wrong=text), objective=FirstWord)
    assert least <= report.settings.threshold <= most
    assert "a word or a phrase rise by 0.00 points" in said(report)


def test_a_search_from_before_repeats_were_counted_says_so(search, tmp_path):
    search(Model([0] * 90), trials=1, objective=FirstWord)
    stored = json.loads((tmp_path / "journal").read_text())
    for run in (stored["plain"], *stored["candidates"], *stored["finalists"]):
        del run["repeats"]
    (tmp_path / "journal").write_text(json.dumps(stored | {"format_version": 1}))
    report = search(Model([0] * 90), trials=3, resume=True, objective=FirstWord)
    assert report.winner and "did not count repeats" in said(report)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kind": "slowfast bench"}, "not from this command"),
        ({"format_version": 3}, "reads up to 2"),
        ({"fingerprint": {"input": "other"}}, "came from another input"),
        ({"finalists": ...}, r"damaged \(finalists must be a list"),
        ({"plain": {"seconds": ["1"]}}, r"damaged \(plain.seconds.0 must be a number"),
        ({"plain": {"outcomes": [[]]}}, r"damaged \(outcomes must be scores or digests"),
    ],
)
def test_a_journal_that_cannot_be_resumed_says_why(search, tmp_path, changes, cause):
    search(Model([0] * 9), trials=1)
    edit_json(tmp_path / "journal", **changes)
    with pytest.raises(InputError, match=cause):
        search(Model([0] * 9), resume=True)


def test_enough_rows_confirm_the_budget(search):
    assert "That confirms the budget" in said(search(Model(spread(1290)), trials=1))


def test_bad_candidates_stop_early_and_only_the_winner_sees_the_held_out_rows(search):
    report = search(model := Model(spread(300)))
    evaluator, candidates = report.search.evaluator, report.search.journal.candidates
    held_out = [evaluator.order[row] for row in evaluator.rows(held_out=True)]
    asked = [(row, settings) for row, settings in model.asked if settings.sampler != "fixed"]
    assert [settings for row, settings in asked if row in held_out] == [report.settings] * 100
    assert {row for row, _ in asked[-100:]} == set(held_out)
    wrong = {len(run.outcomes) for run in candidates if run.point["threshold"] < 0.75}
    assert wrong == {34}
    assert "too few rows to tell" in said(report) and "about 430 held-out rows" in said(report)
    assert paired_difference([1] * 430, [1] * 430)["high"] < 0.01


def test_a_winner_that_fails_on_held_out_rows_is_not_written(search):
    evaluator = search(Model([0] * 90), trials=1).search.evaluator
    held_out = {evaluator.order[row] for row in evaluator.rows(held_out=True)}
    report = search(Model([0.95 * (row in held_out) for row in range(90)]), trials=2)
    assert report.settings.threshold == 0.99
    assert "2 candidates were tested" in said(report)
    report = search(Model([2 * (row in held_out) for row in range(90)]))
    assert resolve(report.settings, SCRIPT).in_force() == resolved(sampler="fixed").in_force()
    assert "the plain sampler's settings" in said(report)
    assert len(report.search.journal.held_out) <= 4 and "steps" not in json.loads(report.config())


def test_the_time_limit_holds_and_compiling_takes_about_half(search, capsys):
    report = search(model := Model(spread(900), compile_seconds=100), trials=1000, seconds=4000)
    assert 3500 < model.now <= 4000 and report.winner
    assert "had time for 356 of the 900 rows" in capsys.readouterr().err
    assert len(report.search.journal.candidates) > len(model.programs)
    assert model.compile_seconds <= 1600 / 2 + 200
    with pytest.raises(InputError, match="raise --time-limit"):
        search(Model(spread(900)), seconds=10)


@pytest.mark.parametrize("rows_before_the_kill", [100, 1000])
def test_a_killed_search_goes_on_from_its_journal(search, rows_before_the_kill):
    class Killed(Model):
        def clock(self):
            if len(self.asked) > rows_before_the_kill:
                raise KeyboardInterrupt
            return super().clock()

    with pytest.raises(KeyboardInterrupt):
        search(Killed(spread(300)))
    report = search(model := Model(spread(300)), resume=True)
    plain = sum(settings.sampler == "fixed" for _, settings in model.asked)
    assert plain == (0 if rows_before_the_kill > 300 else 300 - 68)
    assert len(report.search.journal.candidates) == 30
    assert 0.8 <= report.settings.threshold <= 0.83


def test_a_larger_budget_takes_up_the_candidates_that_were_dropped(search):
    needs = [2 * (row % 10 == 0) for row in range(600)]
    assert search(Model(needs), budget=1).winner is None
    assert search(Model(needs), budget=20, resume=True).settings.threshold < 0.7


def test_a_slow_candidate_is_dropped_after_one_round(search):
    fast, slow = search(Model([0] * 300), trials=2).search.journal.candidates
    assert [(c.point["threshold"], len(c.outcomes)) for c in (fast, slow)] == [
        (0.9, 200),
        (0.99, 34),
    ]


def test_a_winner_outlasts_a_resume_with_no_time(search):
    first = search(Model(spread(300)))
    again = search(model := Model(spread(300)), seconds=0, resume=True)
    assert (again.config(), model.asked) == (first.config(), [])


def test_the_search_leaves_time_for_a_winner_that_is_barely_faster(search):
    report = search(Model([0.89] * 300, plain_seconds=0.8), trials=1000, seconds=500)
    assert report.winner and len(report.search.journal.candidates) < 1000


def test_a_held_out_run_that_the_time_cuts_short_is_named_and_resumed(search):
    class Stalled(Model):
        def monotonic(self):
            return self.now + 1e9 * (len(self.asked) > 300 + 200 + 40)

    assert "time ran out on the held-out rows" in said(search(Stalled([0] * 300), trials=1))
    assert search(model := Model([0] * 300), trials=1, resume=True).winner
    assert len(model.asked) == 100 - 34


def test_rows_that_the_plain_sampler_fails_on_are_left_out(search, capsys):
    report = search(Model([None] * 30 + [0] * 60), trials=1)
    assert "30 rows are left out, as they fail: too long" in capsys.readouterr().err
    assert report.winner.loss.score.rows == 20


@pytest.mark.parametrize(
    "held",
    [{}, {"speculate": 2}, {"suffix_window": 8}, {"slow_steps": 3}, {"cache": "dllm"}],
    ids=str,
)
def test_every_point_is_valid_and_keeps_what_is_held(held):
    import optuna

    space = Space({"gen_length": 64, **held}, SCRIPT)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for start in space.starts:
        study.enqueue_trial(start)
    for _ in range(60):
        assert space.settings(space.draw(study.ask())).given.items() >= held.items()


def test_one_block_is_one_program_whatever_lies_past_it():
    space = Space({"gen_length": 64, "block_length": 64, "sampler": "threshold"}, SCRIPT)
    points = {"cache": "dual", "suffix_window": 0}, {"cache": "rolling", "suffix_window": 32}
    assert len(set(map(space.program, points))) == 1


def test_the_frontier():
    assert frontier([(1, 0), (3, 2), (2, 0), (2.5, 3), (4, 2.5)]) == [(2, 0), (3, 2), (4, 2.5)]
