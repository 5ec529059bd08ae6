"""Tests that need a running Ray; `tests/distributed/test_on_ray.py` runs them."""

import csv

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter

from replaykit.cli import main
from replaykit.tune import BayesSearch, RayBayesSearch


def test_tuner_with_limiter_and_asha_then_a_warm_start(tmp_path):
    class Bowl(tune.Trainable):
        def step(self):
            assert self.config["sizes"] == (64, 64) and self.config["act"] in (abs, round)
            return {"loss": (self.config["x"] - 0.3) ** 2, "done": self.iteration == 3}

        def reset_config(self, config):
            return True

    searcher = RayBayesSearch(seed=0, random_steps=5)
    space = {"x": tune.uniform(0, 1), "act": tune.choice([abs, round]), "sizes": (64, 64)}
    results = tune.Tuner(
        Bowl,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            num_samples=14,
            search_alg=ConcurrencyLimiter(searcher, 2),
            scheduler=ASHAScheduler(max_t=4, reduction_factor=2),
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name="bowl",
            storage_path=str(tmp_path),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    assert not results.errors and len({result.config["x"] for result in results}) > 10
    assert min(result.metrics["training_iteration"] for result in results) < 4
    assert abs(results.get_best_result().config["x"] - 0.3) < 0.05
    for earlier in (results, tune.ExperimentAnalysis(results.experiment_path), tmp_path / "bowl"):
        search = BayesSearch({"x": (0, 1)}, metric="loss", mode="min", seed=0)
        assert search.warm_start(earlier) == 14
        assert search.best[1] == results.get_best_result().metrics["loss"]
    restored = RayBayesSearch()
    restored.restore_from_dir(results.experiment_path)
    assert len(restored.search.results) == 14


def test_the_tune_command_runs_its_trials_on_ray(tmp_path):
    flags = ["--env", "CartPole-v1", "--trials", "3", "--steps", "1200", "--episodes", "1"]
    assert main(["tune", "dqn", *flags, "--ray", "local", "--out", str(tmp_path)]) == 0
    rows = list(csv.DictReader((tmp_path / "trials.csv").read_text().splitlines()))
    assert [float(row["mean_return"]) > 0 for row in rows] == [True] * 3
