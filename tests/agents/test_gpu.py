"""The CUDA path. All of it but CUDA itself also runs on the CPU, with graphs played op by op."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from replaykit.agents import DQN, PPO, cuda_graphs, evaluate, load_agent, train
from replaykit.agents.checkpoint import read_checkpoint
from replaykit.agents.networks.cpu_kernels.pixels import shrink_with_torch
from replaykit.buffers import ReplayBuffer
from replaykit.envs import Corridor
from tests.agents.helpers import CORRIDOR, QUICK, Noisy, Sampled, bare_runs  # noqa: F401

EVERYTHING = {"quantiles": 4, "munchausen": True, "layer_norm": True, "prioritized": True}
PICTURES = gym.spaces.Box(0, 255, (2, 36, 36), np.uint8)


class Tape(TorchDispatchMode):
    """Keeps a CUDA graph's rules: no value is read, and playing repeats the ops on the same
    tensors with the same numbers. Unlike CUDA it runs them as it records, so it skips one play."""

    def __init__(self, device):
        super().__init__()
        self.ops, self.plays = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(name in str(op) for name in ("_local_scalar_dense", "nonzero")):
            raise RuntimeError(f"{op} waits for the device")
        result = op(*args, **kwargs or {})
        if op.namespace == "aten":
            self.ops.append((op, args, kwargs or {}, result))
        return result

    aside = staticmethod(contextlib.nullcontext)

    @contextlib.contextmanager
    def recording(self):
        with self:
            yield self.play

    @torch.no_grad()
    def play(self):
        self.plays += 1
        for op, args, kwargs, result in self.ops if self.plays > 1 else ():
            for old, new in zip(*map(tree_leaves, (result, op(*args, **kwargs))), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def as_on_cuda(device, monkeypatch):
    """Makes the agents that are built from now on queue their work and record graphs."""

    def switch():
        if device == "cpu":
            monkeypatch.setattr(cuda_graphs, "queues_work", lambda _: True)
            monkeypatch.setattr(cuda_graphs, "Recorder", Tape)
            monkeypatch.setattr(torch, "compile", lambda function, **_: function)
            monkeypatch.setattr("replaykit.agents.networks.cnn.shrink", shrink_with_torch)
            monkeypatch.setattr(
                "replaykit.agents.networks.cpu_kernels.sparse.suits", lambda *_: False
            )

    return switch


def small(kind, env, **settings):
    options = QUICK[kind.algorithm] | {"features": 8, "precision": "float32"}
    return kind(env, **options | settings)


@pytest.mark.parametrize(
    ("kind", "env", "settings"),
    [
        (DQN, CORRIDOR, {"target_every": 3, "max_grad_norm": 0.01}),
        (DQN, lambda: Corridor(pixels=True), {"network": "residual", **EVERYTHING}),
        (PPO, CORRIDOR, {"epochs": 2, "batch_size": 7, "entropy_weight": 0.1}),
        (PPO, "Pendulum-v1", {"epochs": 2}),
    ],
)
def test_graphs_learn_what_plain_updates_do(kind, env, settings, device, as_on_cuda):
    plain = small(kind, env, device=device, **settings).learn(96)
    as_on_cuda()
    graphed = small(kind, env, device=device, compile=True, **settings).learn(96)
    assert graphed._learner._update.play and graphed.updates == plain.updates
    close = {"rtol": 1e-3, "atol": 1e-5 if device == "cpu" else 5e-3}
    torch.testing.assert_close(graphed.network.state_dict(), plain.network.state_dict(), **close)
    assert graphed.stats == pytest.approx(plain.stats, rel=0.05, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (DQN, {"network": "residual", "precision": "bfloat16", "streams": True, **EVERYTHING}),
        (PPO, {"horizon": 2, "batch_size": 2, "num_envs": 1}),
    ],
)
def test_the_loss_and_acting_compile_in_one_piece(kind, settings, device, as_on_cuda, monkeypatch):
    traced = []
    monkeypatch.setattr(cuda_graphs, "_WARM_UP", 999)  # torch compiles nothing under the tape

    def backend(graph, _):
        traced.append(graph)
        return graph

    whole = functools.partial(torch.compile, backend=backend, fullgraph=True)
    as_on_cuda()
    monkeypatch.setattr(torch, "compile", whole)
    env = functools.partial(Sampled, PICTURES, gym.spaces.Discrete(3, start=1))
    agent = small(kind, env, device=device, compile=True, **settings)
    agent.learn(callback=lambda agent: agent.updates < 3)
    assert np.isfinite(agent.stats["loss"]) and len(traced) == 2


def test_a_graph_is_recorded_anew_only_after_a_change_that_it_would_miss(device, as_on_cuda):
    as_on_cuda()
    agent = small(DQN, CORRIDOR, device=device, compile=True).learn(48)
    first = agent._learner._update
    assert agent.learn(8)._learner._update is first
    agent.config = agent.config.replace(batch_size=1)
    second = agent.learn(8)._learner._update
    assert len(second.inputs["action"]) == 1
    agent.save("a.pt")
    agent._restore(read_checkpoint("a.pt"), whole=True)
    assert agent.learn(8)._learner._update is not second


@pytest.mark.parametrize("compiles", [False, True])
def test_a_nan_found_late_has_not_touched_the_weights(compiles, device, as_on_cuda):
    as_on_cuda()
    agent = small(DQN, CORRIDOR, device=device, compile=compiles, prioritized=True, train_every=0.5)
    agent.learn(24)
    before = [weight.clone() for weight in agent.network.parameters()]
    agent.target.head.bias.fill_(np.nan)
    with pytest.raises(ValueError, match="not finite"):
        agent.learn(24)
    assert all(map(torch.equal, before, agent.network.parameters()))


@pytest.mark.parametrize("kind", [DQN, PPO])
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("no compiler", "uncompiled, which is slower: RuntimeError: no gcc"),
        ("no compiler for gradients", "uncompiled, which is slower: RuntimeError: no gcc"),
        ("no torch.compile", "uncompiled, which is slower: RuntimeError: no gcc"),
        ("no memory", "without CUDA graphs, which is slower: OutOfMemoryError: full"),
        ("a wrong graph", "without CUDA graphs, which is slower: its result differs"),
    ],
)
def test_a_failure_is_said_once_and_changes_no_result(
    kind, fault, said, as_on_cuda, monkeypatch, caplog
):
    def fail(*_, **__):
        raise RuntimeError("no gcc")

    def failing_backwards(function, **_):
        def compiled(inputs):
            results = function(inputs)
            if results[0].requires_grad:
                results[0].register_hook(fail)
            return results

        return compiled

    def full(_):
        raise torch.OutOfMemoryError("full")

    def scribbling(tape):
        for op, args, *_ in tape.ops:
            if "fused_adam" in str(op):
                args[0][0].data.add_(1)

    plain = small(kind, CORRIDOR).learn(256)
    as_on_cuda()
    monkeypatch.setattr(
        *{
            "no compiler": (torch, "compile", lambda *_, **__: fail),
            "no compiler for gradients": (torch, "compile", failing_backwards),
            "no torch.compile": (torch, "compile", fail),
            "no memory": (Tape, "recording", full),
            "a wrong graph": (Tape, "play", scribbling),
        }[fault]
    )
    if fault == "a wrong graph":  # only updates are checked
        monkeypatch.setattr(kind, "accelerated", lambda _, function: function)
    agent = small(kind, CORRIDOR, compile=True).learn(256)
    (record,) = caplog.records
    assert said in record.getMessage() and agent.updates == plain.updates
    torch.testing.assert_close(agent.network.state_dict(), plain.network.state_dict())


def test_an_encoder_that_reads_values_goes_on_without_graphs(as_on_cuda, caplog):
    class Curious(Noisy):
        def forward(self, obs):
            return super().forward(obs) * (1 + obs.sum().item())

    as_on_cuda()
    assert small(DQN, CORRIDOR, encoder=Curious, compile=True).learn(80).updates > 5
    assert caplog.text.count("without CUDA graphs") == 1


def test_a_loss_of_ones_own_is_not_frozen_into_a_graph(device, as_on_cuda):
    class Fading(DQN):
        def loss(self, batch):
            loss, errors = super().loss(batch)
            return loss + 100 * (1 - self.progress) * self.network(batch.obs).mean(), errors

    settings = QUICK["dqn"] | {"device": device}
    plain = Fading(CORRIDOR, **settings).learn(96)
    as_on_cuda()
    compiled = Fading(CORRIDOR, compile=True, **settings).learn(96)
    assert compiled.stats["loss"] == pytest.approx(plain.stats["loss"], rel=1e-2)


@pytest.mark.parametrize("resident", [None, False, True])
def test_resident_reaches_the_buffer(resident, device, as_on_cuda, monkeypatch):
    asked, on = [], ReplayBuffer.on
    monkeypatch.setattr(
        ReplayBuffer,
        "on",
        lambda b, d, resident: asked.append(resident) or on(b, d, resident=False),
    )
    as_on_cuda()
    assert small(DQN, CORRIDOR, device=device, resident=resident).learn(40).updates
    assert asked == [resident]


@pytest.mark.parametrize("kind", [DQN, PPO])
def test_a_run_moves_between_the_gpu_and_the_cpu(kind, device, as_on_cuda, tmp_path, monkeypatch):
    env = functools.partial(Corridor, pixels=True)
    config = small(kind, env, steps=48, compile=True).config
    as_on_cuda()
    first = train(config.replace(device=device), tmp_path, env=env)
    obs = np.random.default_rng(0).integers(256, size=(5, 1, 40, 40), dtype=np.uint8)
    moved = load_agent(tmp_path, device="cpu")
    for ours, theirs in zip(first.network.parameters(), moved.network.parameters(), strict=True):
        assert torch.equal(ours.cpu(), theirs)
        assert torch.equal(
            *(a.optimizer.state[x]["exp_avg"].cpu() for a, x in ((first, ours), (moved, theirs)))
        )
    assert moved.predict(obs)[0].shape == (5,)
    for steps, place in ((96, "cpu"), (160, device)):
        with monkeypatch.context() as patch:
            if steps == 96:
                patch.setattr(cuda_graphs, "queues_work", lambda _: False)
            agent = train(config.replace(steps=steps, device=place), tmp_path, env=env, resume=True)
        counts = {int(state["step"]) for state in agent.optimizer.state.values()}
        assert counts == {agent.updates} and agent.num_timesteps == steps


@pytest.mark.parametrize("kind", [DQN, PPO])
def test_the_gpu_preset_trains(kind, device):
    fewer = {"num_envs": 2, "batch_size": 2, "steps": 6 if device == "cpu" else 200}
    fewer |= (
        {"learning_starts": 4, "train_every": 2} if kind is DQN else {"horizon": 2, "epochs": 1}
    )
    screen = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    env = functools.partial(Sampled, screen, gym.spaces.Discrete(4))
    agent = kind(env, preset="gpu", device=device, **fewer).learn()
    assert agent.updates and np.isfinite(agent.stats["loss"])
    assert agent.network.encoder.parts[0].linear.in_features == 64 * 6 * 6


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [DQN, PPO])
def test_each_agent_learns_from_pictures_in_graphs(kind):
    env = functools.partial(Corridor, 3, pixels=True)
    extra = {"train_every": 8, "target_every": 10, "n_step": 1} if kind is DQN else {}
    options = {"features": 32, "hidden": (), "batch_size": 16, "num_envs": 4, "precision": "auto"}
    agent = small(kind, env, device="cuda", compile=True, gamma=0.7, **options, **extra).learn(3000)
    assert evaluate(agent, 2, max_steps=3) == [1, 1]


@pytest.mark.gpu
def test_an_update_never_waits_for_the_gpu():
    agent = small(DQN, lambda: Corridor(pixels=True), device="cuda", compile=True, **EVERYTHING)
    replay = agent.learn(200).buffer.on("cuda")
    replay.sample(8)
    before = agent.updates
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            agent._learn_once(replay)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert agent.updates == before + 5
