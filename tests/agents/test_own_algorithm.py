"""A class of the user's own: its hooks run, all of it is saved, and every command takes it."""

import collections
import copy
import dataclasses
import json
import runpy
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd

import replaykit as rk
from replaykit.agents import (
    DQN,
    PPO,
    Agent,
    DQNConfig,
    OffPolicyAgent,
    evaluate,
    load_agent,
    random_shift,
    train,
)
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.runs.metrics import read_metrics
from replaykit.cli import main
from tests.agents.helpers import CORRIDOR, QUICK, bare_runs, same_weights  # noqa: F401
from tests.agents.mine import Cautious, Curious, CuriousConfig

ROOT = Path(__file__).parents[2]
NAME = "tests.agents.mine:Curious"
SMALL = f"--env {CORRIDOR} --hidden 8 --batch-size 8 --num-envs 2 --learning-starts 16 --quiet"


def run(command):
    assert main(command.split()) == 0


def own_state(agent):
    parts = agent.network, agent.target, agent.model, agent.optimizer, agent.model_optimizer
    states = [part.state_dict() for part in parts]
    rate = agent.model_optimizer.param_groups[0]["lr"]
    return [x.get("state", x) for x in states], agent.average, agent.seen, rate


def test_a_checkpoint_holds_each_part_once_under_the_name_that_setup_gave_it():
    parts = Curious("CartPole-v1")._parts.state()["parts"]
    own = {"model", "model_optimizer", "scheduler", "average"}
    assert parts.keys() == {"network", "target", "optimizer"} | own


def test_a_killed_run_comes_back_with_its_setting_module_and_optimizer(monkeypatch):
    own = "--bonus 2.5 --patience None --mode far --scales 0.1 3 --no-shy"
    command = f"train {NAME} {SMALL} {own} --steps 1e6 --checkpoint-minutes 0.002 --out a"
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with subprocess.Popen([sys.executable, "-m", "replaykit", *command.split()]) as process:
        try:
            while not (Path("a/curve.png").exists() and load_agent("a", agent=Curious).updates):
                assert process.poll() is None
                time.sleep(0.1)
        finally:
            process.kill()
    RunFolder("a").recover()
    twin = load_agent("a", agent=Curious, buffer=rk.load("a/buffer.pkl"))
    config, updates = twin.config, twin.updates
    assert (config.bonus, config.patience, config.scales, config.shy) == (
        2.5,
        None,
        (0.1, 3),
        False,
    )
    assert not torch.equal(twin.model.weight, Curious(None, config).model.weight)
    assert twin.model_optimizer.state[twin.model.weight]["step"] == updates
    assert twin.model_optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.99**updates)
    assert twin.seen == 8 * updates and twin.average > 0

    steps = twin.num_timesteps + 40
    run(f"train {NAME} --resume --out a --steps {steps} --quiet")
    resumed = load_agent("a", agent=Curious)
    assert resumed.config == config.replace(steps=steps) and resumed.updates > updates
    torch.testing.assert_close(own_state(resumed), own_state(twin.learn(40)), rtol=0, atol=0)
    assert read_metrics("a/metrics.csv")[-1]["surprise"] == pytest.approx(
        twin.stats["surprise"], 1e-4
    )


def test_a_loaded_agent_learns_on_as_the_saved_one():
    agent = Curious(CORRIDOR, **QUICK["dqn"]).learn(60)
    agent.save("a.pt")
    twin = Curious.load("a.pt", buffer=copy.deepcopy(agent.buffer))
    torch.testing.assert_close(*(own_state(x.learn(40)) for x in (agent, twin)), rtol=0, atol=0)


def test_what_follows_from_a_setting_follows_it_on_loading():
    class Derived(Curious):
        def setup(self):
            super().setup()
            self.twice, self.history, self.table = 2 * self.config.bonus, [], np.zeros(2)
            self.heads = {"one": [torch.nn.Linear(1, 1)]}
            self.other = torch.optim.SGD(self.heads["one"][0].parameters(), self.config.bonus)

    agent = Derived(CORRIDOR)
    agent.history.append(3)
    agent.table += 5
    torch.nn.init.ones_(agent.heads["one"][0].weight)
    agent.save("a.pt")
    loaded = Derived.load("a.pt", bonus=4)
    assert (loaded.twice, loaded.other.param_groups[0]["lr"]) == (8, 4)
    assert loaded.history == [3] and loaded.table.tolist() == [5, 5]
    assert loaded.heads["one"][0].weight == 1


def test_counters_generators_and_helpers_come_back(caplog):
    class Novelty:
        def __init__(self, agent):
            self.agent, self.space, self.scale = agent, agent.action_space, agent.config.bonus
            self.spread, self.net = RunningMeanStd(), torch.nn.Linear(1, 1)

    class Counting(Curious):
        def setup(self):
            super().setup()
            self.visits, self.keys, self.recent = (
                collections.Counter(),
                set(),
                collections.deque(maxlen=3),
            )
            self.table = collections.defaultdict(lambda: collections.defaultdict(lambda: 7))
            self.noise = [np.random.default_rng(0), torch.Generator().manual_seed(0)]
            self.mixed, self.novelty = {"weight": torch.zeros(1), "n": 0}, Novelty(self)
            self.lock, self.note = threading.Lock(), None

        def loss(self, batch):
            self.visits[batch.obs[0].numpy().tobytes()] += 1
            self.keys.add((self.updates, "x"))
            self.recent.append(batch.reward.mean())
            self.table[self.updates % 2][0] += 1
            self.mixed["n"] += 1
            self.mixed["weight"] += self.noise[0].random() + torch.rand(1, generator=self.noise[1])
            self.novelty.spread.update(batch.reward.numpy())
            self.novelty.last, self.note = self.updates, self.lock
            loss, errors = super().loss(batch)
            return loss + self.novelty.net.bias.sum(), errors

        def kept(self):
            novelty = self.novelty.last, self.novelty.spread.count, self.novelty.net.bias.item()
            mixed = self.mixed["n"], self.mixed["weight"].item()
            return self.visits, self.keys, self.recent, self.table, mixed, novelty

    agent = Counting(CORRIDOR, **QUICK["dqn"])
    bias = agent.novelty.net.bias.item()
    agent.learn(60).save("a.pt")
    assert agent.novelty.net.bias < bias and "note is not saved" in caplog.text
    twin = Counting.load("a.pt", buffer=copy.deepcopy(agent.buffer))
    assert twin.kept() == agent.kept() and twin.learn(20).kept() == agent.learn(20).kept()
    assert twin.table[0]["new"] == 7 and twin.novelty.agent is twin
    assert Counting.load("a.pt", bonus=3).novelty.scale == 3


def test_a_network_and_its_optimizer_may_be_replaced_during_a_run():
    class Resetting(DQN):
        def update(self, batch):
            errors = super().update(batch)
            if self.updates == 3:
                self.network = self.make_network(2)
                self.optimizer, self.born = self.adam(self.network), self.network.state_dict()
                self.born = copy.deepcopy(self.born)
            return errors

    agent = Resetting(CORRIDOR, **QUICK["dqn"]).learn(60)
    assert not all(map(torch.equal, agent.born.values(), agent.network.state_dict().values()))
    assert agent.stats["learning_rate"] < agent.config.learning_rate / 2
    agent.save("a.pt")
    assert same_weights(Resetting.load("a.pt"), agent)


def test_a_weight_that_joins_the_optimizer_later_is_trained_and_saved():
    class Late(DQN):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.optimizer.add_param_group({"params": [self.weight]})

        def loss(self, batch):
            return super().loss(batch)[0] + self.weight

    agent = Late(CORRIDOR, **QUICK["dqn"]).learn(60)
    agent.save("a.pt")
    assert agent.weight.grad == 1 and Late.load("a.pt").weight == agent.weight < 0


def test_a_scheduler_takes_over_the_rate_of_the_agents_optimizer():
    class Halving(DQN):
        def setup(self):
            super().setup()
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

        def update(self, batch):
            errors = super().update(batch)
            self.scheduler.step()
            return errors

    Halving(CORRIDOR, learning_rate=0.1, **QUICK["dqn"]).learn(40).save("a.pt")
    agent = Halving.load("a.pt").learn(40)
    assert agent.stats["learning_rate"] == pytest.approx(0.1 * 0.5 ** (agent.updates - 1))


@pytest.mark.parametrize("base", [DQN, PPO])
def test_act_may_return_a_tensor(base):
    class Right(base):
        def act(self, obs, *, deterministic=False):
            return torch.ones(len(obs), dtype=torch.long)

    agent = Right("CartPole-v1", buffer_size=50, **QUICK[base.algorithm]).learn(32)
    assert agent.buffer.column("action").tolist() == [1] * 32


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gamma = 0.5", "Odd.gamma needs a type"),
        ("weight: float", "weight of Odd needs a default"),
        ("no_double: bool = False", "would also turn double off"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(line, message, capsys, monkeypatch):
    Path("odd.py").write_text(
        "import dataclasses\nfrom replaykit.agents import DQN, DQNConfig\n"
        f"@dataclasses.dataclass(frozen=True, kw_only=True)\nclass Odd(DQNConfig): {line}\n"
        "class Mine(DQN): config_class = Odd\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "odd", raising=False)
    assert main(f"train odd:Mine {SMALL} --steps 8".split()) == 1
    assert message in capsys.readouterr().err
    assert main(["train", "odd.py:Mine"]) == 1 and "name its module" in capsys.readouterr().err


def test_a_dict_of_settings_has_a_flag():
    run(f"train {NAME} {SMALL} --steps 8 --out a --weights far=2 near=3")
    run(f"train {NAME} {SMALL} --steps 8 --out b --limits most=4")
    first, second = (load_agent(x, agent=Curious).config for x in "ab")
    assert (first.weights, first.limits) == ({"far": 2, "near": 3}, None)
    assert (second.weights, second.limits) == ({"near": 1}, {"most": 4})


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_another_class_is_refused_by_name(has_checkpoint, capsys):
    class Other(Curious):
        pass

    config = CuriousConfig(env=CORRIDOR, steps=20, **QUICK["dqn"])
    train(config, "a", agent=Curious)
    if has_checkpoint:
        for attempt in (load_agent, DQN.load, Other.load, lambda x: load_agent(x, agent=Other)):
            with pytest.raises(ValueError, match=NAME):
                attempt("a")
        assert main(["eval", "a"]) == 1 and "--agent" in capsys.readouterr().err
    else:
        Path("a/checkpoint.pt").unlink()
        Path("a/buffer.pkl").unlink()
    before = {path: path.read_bytes() for path in Path("a").iterdir()}
    with pytest.raises(ValueError, match=NAME):
        train(config, "a", agent=Other, resume=True)
    with pytest.raises(ValueError, match="as agent="):
        train(config, "a", resume=True)
    with pytest.raises(ValueError, match="width cannot change"):
        train(config.replace(width=4), "a", agent=Curious, resume=True)
    assert main(["train", "dqn", "--resume", "--out", "a"]) == 1
    assert NAME in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in Path("a").iterdir()}


def test_a_class_in_a_script_is_found_again_as_a_module():
    Path("idea.py").write_text("from replaykit.agents import DQN\nclass Idea(DQN): pass\n")
    runpy.run_path("idea.py", run_name="__main__")["Idea"](CORRIDOR).save("a.pt")
    run("eval a.pt --agent idea:Idea --episodes 1")
    shutil.copy("idea.py", "other_idea.py")
    assert main(["eval", "a.pt", "--agent", "other_idea:Idea"]) == 1


def test_a_released_checkpoint_loads_as_any_subclass_which_may_have_saved_it():
    agent = Curious.load(Path(__file__).with_name("dqn-v1.pt"))
    assert agent.predict(np.eye(4), deterministic=True)[0].tolist() == [1, 1, 1, 1]
    DQN(CORRIDOR).save("a.pt")
    with pytest.raises(ValueError, match="holds a dqn agent"):
        Curious.load("a.pt")


def test_every_command_takes_the_class(capsys, monkeypatch):
    run(f"train dqn {SMALL} --steps 60 --seeds 1 2 --out runs/plain")
    run(f"train {NAME} --config runs/plain/seed-1/config.toml --bonus 2 --out runs/a --quiet")
    run(f"train {NAME} {SMALL} --steps 40 --seeds 1 --out runs/b --patience None")
    run(f"train {NAME} --resume --steps 60 --seeds 1 2 --out runs/b --quiet")
    run(f"eval runs/a --agent {NAME} --episodes 1")
    record = f"record {CORRIDOR} --agent runs/a --steps 9 --out b.pkl --quiet"
    assert main(record.split()) == 1 and "--agent-class" in capsys.readouterr().err
    run(f"{record} --agent-class {NAME}")
    run(f"train dqn {SMALL} --steps 60 --buffer b.pkl --out runs/recorded")
    run(f"train dqn {SMALL} --steps 60 --demonstrations b.pkl --out runs/shown")
    capsys.readouterr()
    monkeypatch.setitem(sys.modules, "tests.agents.mine", None)  # compare must not import it
    run("compare runs --json")
    results = json.loads(capsys.readouterr().out)["results"]
    assert {result["label"]: result["seeds"] for result in results} == {
        "Curious bonus=2.0 patience=7": [1],
        "Curious bonus=0.5 patience=None": [1, 2],
        "DQN": [1, 2],
        "DQN from b.pkl": [0],
        "DQN with b.pkl": [0],
    }


def test_the_help_has_the_classs_settings(capsys):
    with pytest.raises(SystemExit):
        main(["train", NAME, "--env", "CartPole-v1", "--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "The weight of the model's loss." in text and "(default: 128 128)" in text


def test_backends_refuse_what_they_would_leave_out(capsys):
    assert main(f"train {NAME} {SMALL} --backend sb3".split()) == 1
    assert "its own algorithm" in capsys.readouterr().err and not Path("runs").exists()


@pytest.mark.parametrize("base", [DQN, PPO])
def test_an_act_of_ones_own_plays_in_training_and_evaluation(base):
    class Right(base):
        def act(self, obs, *, deterministic=False):
            return np.ones_like(super().act(obs, deterministic=deterministic))

    agent = Right(CORRIDOR, buffer_size=99, **QUICK[base.algorithm]).learn(40)
    assert set(agent.buffer[:].action) == {1} and evaluate(agent, 2) == [1, 1]
    assert agent.predict(np.zeros(4, np.float32))[0] == 1


def test_ppo_learns_from_the_probability_of_the_action_that_was_played():
    class Gentle(PPO):
        def act(self, obs, *, deterministic=False):
            actions = super().act(obs, deterministic=deterministic)
            actions[0] = 0.25
            return actions

    agent = Gentle("Pendulum-v1", learning_rate=0, **QUICK["ppo"]).learn(32)
    (batch,) = (x.to("cpu") for x in agent.rollout.minibatches(32))
    assert (batch.action == 0.25).sum() == 16
    torch.testing.assert_close(agent.network(batch.obs)[0].log_prob(batch.action), batch.log_prob)


@pytest.mark.parametrize(("base", "env"), [(DQN, CORRIDOR), (PPO, "Pendulum-v1")])
def test_hooks_that_only_pass_on_all_run_and_change_nothing(base, env):
    calls = []

    class Watched(base):
        def act(self, obs, *, deterministic=False):
            calls.append("act")
            return super().act(obs, deterministic=deterministic).copy()

        def loss(self, batch):
            calls.append("loss")
            assert isinstance(batch, rk.Batch | rk.buffers.RolloutBatch)
            return super().loss(batch)

        def update(self, batch):
            calls.append("update")
            return super().update(batch)

    watched, plain = (kind(env, **QUICK[base.algorithm]).learn(96) for kind in (Watched, base))
    assert calls.count("update") == calls.count("loss") == plain.updates > 0
    assert calls.count("act") >= 48 and same_weights(watched, plain)


def test_the_loss_reads_extras_which_come_from_the_infos():
    class Told(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"cost": 3.0 + action}

    class Thrifty(DQN):
        def loss(self, batch):
            assert torch.equal(batch.extras["cost"], 3.0 + batch.action) and len(batch.id) == 8
            return super().loss(batch)

    buffer = rk.ReplayBuffer(99, extras={"cost": np.float32(0)})
    assert (
        Thrifty(lambda: Told(gym.make(CORRIDOR)), buffer=buffer, **QUICK["dqn"]).learn(60).updates
    )


@pytest.mark.parametrize("optimizer", ["none", "adam", "own", "own, stepped by hand"])
def test_a_module_that_the_loss_reaches_is_trained_once(optimizer):
    class Added(DQN):
        def setup(self):
            super().setup()
            self.offset = torch.nn.Parameter(torch.zeros(()))
            if optimizer == "adam":
                self.other = self.adam(self.offset)
            elif optimizer != "none":
                self.other = torch.optim.SGD([self.offset], 0.01)

        def loss(self, batch):
            return super().loss(batch)[0] + self.offset

        def update(self, batch):
            super().update(batch)
            if optimizer == "own, stepped by hand":
                self.other.step()

    settings = QUICK["dqn"] | {"learning_rate": 0.01, "final_learning_fraction": 1}
    agent = Added(CORRIDOR, **settings).learn(60)
    assert agent.offset.item() == pytest.approx(-0.01 * agent.updates, rel=1e-3)
    with pytest.raises(ValueError, match="an error for each row"):
        Added(CORRIDOR, prioritized=True, **settings).learn(60)


@pytest.mark.parametrize("kind", [DQN, Cautious])
def test_update_by_hand_learns_at_the_learning_rate(kind):
    finished = kind(CORRIDOR, learning_rate=0.01, **QUICK["dqn" if kind is DQN else "ppo"]).learn(
        64
    )
    batch = finished.buffer.sample(8) if kind is DQN else next(finished.rollout.minibatches(8))
    finished.save("a.pt")
    for agent in (finished, kind.load("a.pt")):
        before = agent.network.value.bias.item()
        assert isinstance(agent.update(batch), np.ndarray) and agent.stats["learning_rate"] == 0.01
        assert abs(agent.network.value.bias.item() - before) > 1e-4


def test_an_algorithm_from_the_base_class_follows_the_seed_and_learns():
    class Cloning(OffPolicyAgent):
        def setup(self):
            self.policy = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 2))

        def act(self, obs, *, deterministic=False):
            assert not self.policy.training
            noise = 0 if deterministic else torch.randn(len(obs), 2) + self.rng.normal()
            return (self.policy(self.tensors(obs)) + noise).argmax(1).numpy()

        def loss(self, batch):
            assert self.policy.training
            return -self.policy(batch.obs).log_softmax(1)[:, 1].mean()

    config = Cloning.config_class(env=CORRIDOR, steps=200, learning_rate=0.1, **QUICK["dqn"])
    first = train(config, agent=Cloning)
    second = train(config.replace(eval_every=50), "a", agent=Cloning)
    assert torch.equal(first.policy[1].weight, second.policy[1].weight)
    assert evaluate(load_agent("a", agent=Cloning), 2) == [1, 1]


def test_a_default_that_a_subclass_states_beats_the_preset_and_keeps_its_bounds():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Slow(DQNConfig):
        learning_rate: float = 1e-5

    config = Slow.for_env("CartPole-v1")
    assert (config.learning_rate, config.hidden) == (1e-5, (128, 128))
    with pytest.raises(ValueError, match="learning_rate must be from 0"):
        config.replace(learning_rate=-1)


def test_mistakes_are_named():
    class Undecorated(DQNConfig):
        weight: float = 1.0

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Odd(DQNConfig):
        place: Path = Path()

    def with_stats(**stats):
        class Reporting(DQN):
            def schedules(self):
                return stats

        train(DQNConfig(env=CORRIDOR, steps=4), "a", agent=Reporting, overwrite=True)

    for message, attempt in {
        "need @dataclass": Undecorated,
        "place cannot be a": Odd,
        "config must be a DQNConfig": lambda: DQN(CORRIDOR, CuriousConfig()),
        "config must be a CuriousConfig": lambda: train(DQNConfig(), agent=Curious),
        "subclass of Agent": lambda: train(DQNConfig(), agent=dict),
        "must be one number": lambda: with_stats(values=torch.zeros(2)),
        "has a column steps": lambda: with_stats(steps=1),
        "only from its own play": lambda: train(PPO.config_class(), demonstrations="x"),
        "for off-policy agents": lambda: train(PPO.config_class(), offline=True),
        "only DQN and PPO": lambda: type("Mine", (Agent,), {})(CORRIDOR).to_sb3(),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()


@pytest.mark.parametrize("shape", [(40, 44), (3, 40, 44), (40, 44, 3), (2, 40, 44, 3)])
def test_a_random_shift_is_padding_by_the_edge_and_a_crop(shape):
    space = gym.spaces.Dict(eye=gym.spaces.Box(0, 255, shape, np.uint8), arm=gym.spaces.Discrete(2))
    torch.manual_seed(0)
    obs = {"eye": torch.randint(256, (60, *shape), dtype=torch.uint8), "arm": torch.ones(60)}
    shifted, row, moves = random_shift(obs, space, 1), shape.index(40), set()
    assert shifted["arm"] is obs["arm"] and shifted["eye"].dtype == torch.uint8
    for before, after in zip(obs["eye"].numpy(), shifted["eye"].numpy(), strict=True):
        widths = [(1, 1) if axis in (row, row + 1) else (0, 0) for axis in range(len(shape))]
        padded = np.moveaxis(np.pad(before, widths, "edge"), (row, row + 1), (0, 1))
        after = np.moveaxis(after, (row, row + 1), (0, 1))
        (move,) = (x for x in np.ndindex(3, 3) if (padded[x[0] :, x[1] :][:40, :44] == after).all())
        moves.add(move)
    assert len(moves) == 9
