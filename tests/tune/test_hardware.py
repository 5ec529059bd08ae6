"""Sharing out machines among trials."""

import pytest

from replaykit.agents import DQNConfig
from replaykit.tune import workers
from replaykit.tune.hardware import Machine, Share, share_out

GPU_PRESET = {"env_threads": 14, "overlap": True}


@pytest.mark.parametrize(
    ("machines", "settings", "pictures", "asked", "share"),
    [
        ([(16, 1)], GPU_PRESET, True, None, (1, 15, 1)),
        ([(16, 4)], GPU_PRESET, True, None, (4, 4, 1)),
        ([(16, 1)], GPU_PRESET, True, 2, (2, 8, 0.5)),
        ([(16, 4)], GPU_PRESET | {"device": "cuda:1"}, True, None, (1, 15, 1)),
        ([(64, 0), (8, 2), (16, 1)], GPU_PRESET, True, None, (3, 4, 1)),
        ([(64, 0)], {"device": "cuda"}, False, None, (1, 1, 1)),  # its GPU nodes start on demand
        ([(16, 1)], {}, False, None, (10, 1, 0)),  # a quarter of the trials
        ([(8, 1)], {"overlap": True, "device": "cpu"}, True, None, (4, 2, 0)),
        ([(3, 0), (3, 0)], {"threads": 2}, False, None, (2, 2, 0)),
        ([(2, 0)], {"threads": 4}, False, None, (1, 2, 0)),
        ([(2, 0)], {}, False, 5, (5, 1, 0)),
    ],
)
def test_trials_are_counted_by_devices_and_cores(machines, settings, pictures, asked, share):
    machines, config = [Machine(*machine) for machine in machines], DQNConfig(**settings)
    found = share_out(machines, config, has_pictures=pictures, trials=40, workers=asked)
    assert found == Share(*share)


def test_trials_that_run_together_divide_the_emulator_threads():
    config = DQNConfig(**GPU_PRESET)
    assert [Share(count, 4, 1).fit(config).env_threads for count in (1, 4)] == [14, 3]


def test_each_local_worker_sees_one_gpu_of_those_allowed(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(workers, "this_machine", lambda: Machine(8, 2))
    given = []
    monkeypatch.setattr(
        "multiprocessing.context.SpawnProcess.start", lambda self: given.append(self._args[1])
    )
    local = workers.LocalWorkers(Share(3, 2, 0.5))
    for trial in range(3):
        local.busy[local._spawn("auto")] = trial
    assert given == ["3", "5", "3"]
