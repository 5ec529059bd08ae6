"""Every name in the reference of commit 1b45977 still resolves."""

import contextlib
import pkgutil
import re

import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit.cli import main

PACKAGES = {
    "": """ReplayBuffer PrioritizedReplayBuffer Batch concatenate Mixture Hindsight ObjectBuffer
        PrioritizedObjectBuffer RolloutBuffer gae record load FormatError follow debug_image""",
    ".buffers": """ReplayBuffer PrioritizedReplayBuffer ObjectBuffer PrioritizedObjectBuffer
        RolloutBuffer Mixture Hindsight Batch SequenceBatch ObjectBatch RolloutBatch""",
    ".wrappers": """RecordTransitions vector.RecordTransitions autoreset.AutoresetTracker
        autoreset.VectorStep""",
    ".view": """serve Viewer summary debug_image step_image contact_sheet write_image write_video
        write_episode""",
    ".io": "convert Conversion BufferDataset",
    ".sb3": """ReplayBuffer PrioritizedReplayBuffer HerReplayBuffer RolloutBuffer PrioritizedDQN
        PrioritizedSAC PrioritizedTD3""",
    ".agents": """DQN PPO DQNConfig PPOConfig train train_and_score Progress evaluate load_agent
        from_sb3 RolloutCollector""",
    ".envs": "make_env preset BlindCliffwalk Corridor",
    ".selfplay": """Experience ExperienceBatch game_experiences collate apply_symmetry
        random_symmetry random_mirror""",
    ".graphs": """ReplayDataset GraphRecord GraphTransition GraphDataset LabelledGraph collate
        to_data to_batch""",
    ".tune": "BayesSearch RayBayesSearch",
    ".distributed": "connect ShardedReplayBuffer Writer",
}
PRIORITIES = " update_priorities priorities alpha beta eps"
STEP = "obs action reward next_obs terminated truncated id probability weight extras"


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_has_its_names(package):
    for name in PACKAGES[package].split():
        assert callable(pkgutil.resolve_name(f"replaykit{package}:{name}")), name


def test_objects_have_their_attributes():
    two = spaces.Discrete(2)
    goals = spaces.Dict(achieved_goal=two, desired_goal=two)
    buffer, obs = rk.PrioritizedReplayBuffer(4, goals, two), goals.sample()
    buffer.add(obs, 0, 0, obs, False)
    objects, rollout = rk.PrioritizedObjectBuffer(4), rk.RolloutBuffer(1, 1, two, two)
    objects.add("item")
    rollout.add([0], [0], [0], True, value=[0], log_prob=[0])
    owners = {
        """add add_batch extend end_episode update merge clear sample sample_sequences epoch
        is_ready reseed on get __getitem__ __iter__ column episodes subset returns_to_go
        reward_counts __len__ capacity nbytes compression observation_space action_space
        action_scale codec extras n_step gamma metadata save path flush close __enter__"""
        + PRIORITIES: buffer,
        f"{STEP} discount next_extras to pin_memory __getitem__ __len__": buffer.sample(1),
        f"{STEP} mask is_first": buffer.sample_sequences(1, 1),
        "sample get update_priorities sync __len__ resident nbytes device": buffer.on("cpu"),
        "sample get update_priorities on source __len__ is_ready reseed buffers shares beta": (
            rk.Mixture([buffer])
        ),
        "sample update_priorities __len__ reseed buffer strategy share": rk.Hindsight(buffer, min),
        "add extend merge clear sample get __getitem__ transform save" + PRIORITIES: objects,
        "items id probability weight": objects.sample(1),
        "add full compute_advantages minibatches observations clear to": rollout,
        "obs action value log_prob advantage returns": next(rollout.minibatches()),
        "minibatches batch observations": rollout.to("cpu"),
    }
    for names, owner in owners.items():
        assert [name for name in names.split() if not hasattr(owner, name)] == [], owner


COMMANDS = {
    "train": """env steps seed out resume config preset seeds eval-every encoder env-kwargs buffer
        backend actors shards ray quiet""",
    "eval": """episodes epsilon stochastic seed max-steps env env-kwargs encoder device json video
        quiet""",
    "compare": "out json",
    "record": """out steps format codec seed num-envs stack env-kwargs agent encoder deterministic
        quiet""",
    "info": "json",
    "show": "index id out",
    "view": "port no-browser",
    "convert": "out format codec capacity env stack keys order",
    "tune": """env trials random-trials steps episodes space config seed workers ray out resume
        quiet""",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_its_flags(command, capsys):
    with contextlib.suppress(SystemExit):
        main([command, *(["dqn"] if command in ("train", "tune") else []), "--help"])
    flags = set(re.findall(r"--([\w-]+)", capsys.readouterr().out))
    assert set(COMMANDS[command].split()) - flags == set()
