import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from ray import tune

import replaykit as rk
from benchmarks.search import REPORTED, by_random, by_replaykit, hartmann, regret
from replaykit.tune import BayesSearch, RayBayesSearch

MIXED = {
    "x": (0, 1),
    "opt": {"rate": (1e-5, 1e-1, "log"), "layers": (1, 4, int), "name": "adam"},
    "shape": [(8, 8), None, "wide"],
}


def mixed(config):
    opt = config["opt"]
    return config["x"] - (math.log10(opt["rate"]) + 3) ** 2 + opt["layers"] - bool(config["shape"])


def new(space, **options):
    return BayesSearch(space, **{"metric": "y", "mode": "max", "seed": 0, **options})


def drive(search, function, trials):
    configs = []
    while len(configs) < trials and (config := search.suggest("t")) is not None:
        search.on_trial_complete("t", {"y": function(config)})
        configs.append(config)
    return configs


def test_it_beats_random_search_on_branin():
    ours, random = (regret(by, REPORTED["Branin"], 0) for by in (by_replaykit, by_random))
    assert 0 <= ours < min(0.3, random / 3)
    assert hartmann([0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573]) == pytest.approx(
        REPORTED["Hartmann-6"].minimum, abs=1e-5
    )


@pytest.mark.parametrize("acquisition", ["ucb", "ei", "pi"])
def test_each_acquisition_finds_a_minimum(acquisition):
    search = new({"x": (-1, 1)}, mode="min", acquisition=acquisition, xi=0.01, random_steps=4)
    drive(search, lambda c: 1e-9 * (c["x"] - 0.4) ** 2, 12)
    assert search.best[0]["x"] == pytest.approx(0.4, abs=0.03)


def test_a_mixed_space_is_searched():
    search = new(MIXED)
    drive(search, mixed, 25)
    config, value = search.best
    assert value > 4.8 and config["shape"] is None and config["opt"]["name"] == "adam"
    assert type(config["opt"]["layers"]) is int and type(config["x"]) is float


def test_random_steps_follow_each_scale():
    configs = drive(new(MIXED, random_steps=400), mixed, 400)
    assert 160 < sum(c["opt"]["rate"] < 1e-3 for c in configs) < 240
    layers = Counter(c["opt"]["layers"] for c in configs)
    assert sorted(layers) == [1, 2, 3, 4] and min(layers.values()) > 70


@pytest.mark.parametrize(
    ("domain", "values"),
    [
        (tune.randint(1, 4), [1, 2, 3]),
        (tune.lograndint(1, 4), [1, 2, 3]),
        (tune.qrandint(1, 10, 5), [5, 10]),
        (tune.quniform(0, 1, 0.5), [0, 0.5, 1]),
        (tune.qloguniform(0.5, 1.5, 0.5), [0.5, 1, 1.5]),
        (tune.choice([2, 1, 2]), [1, 2]),
        ((1, 40, int, "log"), list(range(1, 41))),
    ],
)
def test_a_finite_space_is_tried_once_and_the_search_says_why_it_ends(domain, values, caplog):
    search = new({"x": domain}, random_steps=len(values) - 1)
    assert sorted(c["x"] for c in drive(search, lambda c: c["x"], 99)) == values
    assert "every point" in search.stop_reason and search.stop_reason in caplog.text


def test_an_optimum_at_the_edge_gives_twenty_distinct_results_or_a_reason():
    configs = drive(new({"x": (0, 1)}), lambda c: c["x"], 20)
    assert len({c["x"] for c in configs}) == 20 and {"x": 1.0} in configs
    patient = new({"x": (0, 1)}, patience=3)
    assert len(drive(patient, lambda c: c["x"], 20)) < 20 and "patience" in patient.stop_reason
    assert patient.suggest("later") is None
    repeats = drive(new({"x": (0, 1)}, skip_duplicates=False), lambda c: c["x"], 14)
    assert repeats.count({"x": 1.0}) > 1


def test_trials_that_run_at_once_are_spread_out():
    search = new({"x": (0, 1), "z": (0, 1)}, random_steps=6)
    drive(search, lambda c: math.sin(6 * c["x"]) + math.cos(5 * c["z"]), 6)
    points = np.array([list(search.suggest(trial).values()) for trial in range(4)])
    assert np.linalg.norm(points[:, None] - points, axis=2)[np.triu_indices(4, 1)].min() > 0.05
    assert list(search.running) == [0, 1, 2, 3]


def test_failures_stay_out_of_the_model_and_are_not_returned_to():
    search = new({"x": (0, 1)}, random_steps=3)
    for result, error in [({"y": 9}, True), (None, False), ({"y": math.inf}, False)]:
        search.suggest("t")
        search.on_trial_complete("t", result, error=error)
    assert search.results == [] and search.best is None
    search = new({"x": (0, 1)}, random_steps=5)
    configs = drive(search, lambda c: c["x"] if c["x"] < 0.7 else math.nan, 20)
    assert 0.68 < search.best[1] < 0.7 and sum(c["x"] > 0.9 for c in configs[5:]) <= 1


@pytest.mark.parametrize("function", [lambda x: 0, lambda x: 1e308 * (2 * x - 1)])
def test_constant_and_huge_results_do_not_stop_it(function):
    assert len(drive(new({"x": (0, 1)}, random_steps=0), lambda c: function(c["x"]), 5)) == 5


def test_given_points_come_first_and_exactly():
    given = {"x": 0.1, "opt": {"rate": 3e-4, "layers": 2}, "shape": [8, 8]}
    first, second = drive(new(MIXED, points_to_evaluate=[given, given]), mixed, 2)
    assert first == {"x": 0.1, "opt": {**given["opt"], "name": "adam"}, "shape": (8, 8)} != second


def test_a_warm_start_replaces_the_random_steps():
    earlier = [({"x": x, "other": 1}, {"y": -((x - 0.33) ** 2)}) for x in np.linspace(0, 1, 10)]
    search = new({"x": (0, 1)})
    assert search.warm_start([*earlier, ({"x": 2}, 1.0), ({"x": 0.5}, math.nan)]) == 10
    assert search.suggest(0)["x"] == pytest.approx(0.33, abs=0.05)
    assert new({"x": (0, 0.5)}).warm_start(search) == 5


@pytest.mark.parametrize("stop", [0, 3, 7])
def test_a_restored_search_suggests_what_the_uninterrupted_one_does(stop, tmp_path):
    search = new(MIXED, seed=None, random_steps=5, acquisition="ei")
    drive(search, mixed, stop)
    running = search.suggest("slow")
    search.save(tmp_path / "search.json")
    restored = new(MIXED, seed=5)
    restored.restore(tmp_path / "search.json")
    assert restored.running == {"slow": running}
    expected = drive(search, mixed, 3)
    assert drive(restored, mixed, 3) == expected
    assert drive(BayesSearch.load(tmp_path / "search.json"), mixed, 3) == expected


def test_objects_in_a_space_are_not_saved(tmp_path):
    space, path = {"act": [abs, round], "x": (0, 1)}, tmp_path / "search.json"
    search = new(space)
    drive(search, lambda c: c["x"], 2)
    search.save(path)
    assert BayesSearch.load(path, space=space).results == search.results
    with pytest.raises(rk.FormatError, match="pass the space"):
        BayesSearch.load(path)
    with pytest.raises(rk.FormatError, match="another space"):
        new({"x": (0, 1)}).restore(path)


def test_a_file_of_format_1_opens_and_a_damaged_one_is_refused(tmp_path):
    path = Path(__file__).with_name("search-v1.json")
    search = BayesSearch.load(path)
    assert [mixed(config) - value for config, value in search.results] == [0, 0, 0]
    assert list(search.running) == ["slow"]
    state = json.loads(path.read_text())
    for text, cause in (
        (path.read_text()[:-9], "damaged"),
        (json.dumps(state | {"version": 2}), "upgrade"),
        (json.dumps(state | {"queue": [[7, 1e-3, 1, 0, 0]]}), "not from 0 to 1"),
    ):
        (tmp_path / "bad.json").write_text(text)
        with pytest.raises(rk.FormatError, match=cause):
            BayesSearch.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ((1, 0), "a/b: .*low to high"),
        ((0, 1, "log"), "above 0"),
        ((0, math.inf), "numbers"),
        (("relu", "tanh"), "categories go in a list"),
        ((0.5, 2, int), "whole"),
        ((1, 2, 3), "list"),
        ([], "categories"),
        (3, "nothing to search"),
        (tune.randn(), "bounded"),
        (tune.sample_from(lambda _: 1), "bounded"),
        (tune.grid_search([1, 2]), "grid"),
        ([tune.uniform(0, 1)], "inside a list"),
    ],
)
def test_a_bad_space_is_explained(value, cause):
    with pytest.raises(ValueError, match=cause):
        new({"a": {"b": value}})


def test_misuse_is_explained_and_changes_nothing():
    for options in ({"mode": "up"}, {"acquisition": "x"}, {"kappa": -1}, {"patience": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            new({"x": (0, 1)}, **options)
    for point in ({"x": 2}, {}, {"x": 0, "z": 0}):
        with pytest.raises(ValueError, match="points_to_evaluate"):
            new({"x": (0, 1)}, points_to_evaluate=[point])
    search = new({"x": (0, 1)}, metric="eval/y")
    search.suggest("a")
    with pytest.raises(ValueError, match="already running"):
        search.suggest("a")
    with pytest.raises(ValueError, match="not running"):
        search.on_trial_complete("b", {"eval/y": 1})
    with pytest.raises(ValueError, match="no 'eval/y'"):
        search.on_trial_complete("a", {"z": 1})
    search.on_trial_complete("a", {"eval": {"y": np.float32(1)}})
    assert search.best[1] == 1


def test_the_searcher_takes_what_it_lacks_from_the_tuner():
    searcher = RayBayesSearch(seed=0)
    searcher.add_evaluated_point({"x": 1}, 5.0)
    assert searcher.set_search_properties("y", "max", {"x": tune.randint(1, 3), "k": (1, 2)})
    assert searcher.suggest("a") == {"x": 2} and searcher.suggest("b") == searcher.FINISHED
    searcher.on_trial_result("a", {"y": 7})
    searcher.on_trial_complete("a", {"done": True})
    assert searcher.search.best == ({"x": 2}, 7)
    assert not RayBayesSearch({"x": (0, 1)}).set_search_properties("y", "max", {"z": tune.randn()})
    with pytest.raises(ValueError, match="space, metric and mode"):
        RayBayesSearch({"x": (0, 1)}).suggest("a")
    with pytest.raises(TypeError, match="kapa"):
        RayBayesSearch(kapa=1)


def test_it_needs_neither_ray_nor_torch():
    code = """if True:
        import sys
        sys.modules["ray"] = None
        import replaykit.tune as tune
        assert tune.BayesSearch({"x": (0, 1)}, metric="y", mode="max").suggest(0)
        assert "torch" not in sys.modules
        tune.RayBayesSearch
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[ray]"' in done.stderr.splitlines()[-1]


def test_a_range_and_an_array_are_categories():
    search = BayesSearch({"a": range(2), "b": np.array([0.5, 2.0])}, metric="y", mode="max", seed=0)
    assert {tuple(search.suggest(i).values()) for i in range(4)} == {
        (0, 0.5), (0, 2), (1, 0.5), (1, 2),
    }  # fmt: skip
    with pytest.raises(ValueError, match="low, high, int"):
        BayesSearch({"a": range(10**30)}, metric="y", mode="max")


def test_kappa_is_never_dropped_for_the_default_acquisition():
    chosen = [new(MIXED, **options)._options["acquisition"] for options in ({}, {"kappa": 5})]
    assert chosen == ["ei", "ucb"]
