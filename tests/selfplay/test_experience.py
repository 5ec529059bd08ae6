import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import replaykit as rk
from replaykit.selfplay import Experience, collate, game_experiences, random_symmetry

HERE = Path(__file__).parent


def test_values_are_from_each_players_side_even_when_one_moves_twice():
    board = np.zeros((1, 2, 2))
    game = game_experiences([board] * 4, [[1.0]] * 4, [0, 1, 1, 0], [-1, 1], metadata={"game": 3})
    board += 1
    assert [item.value for item in game] == [-1, 1, 1, -1]
    assert game[2].metadata == {"game": 3, "move": 2, "player": 1}
    assert not game[0].state.any()
    named = game_experiences([0, 0], [0, 0], np.array([1, -1]), {1: 0.25, -1: -0.25})
    assert [item.value for item in named] == [0.25, -0.25]


@pytest.mark.parametrize(
    ("players", "returns", "message"),
    [([0, 1], [1, -1], "per move"), ([-1], [1, -1], "player -1"), ([0], 1.0, "per player")],
)
def test_a_malformed_game_is_refused(players, returns, message):
    with pytest.raises(ValueError, match=message):
        game_experiences([0], [0], players, returns)


def test_collate_pads_policies():
    flipped = np.eye(2, dtype=bool)[None, ::-1]
    state, policy, value = collate(
        [Experience(flipped, [0.5, 0.5], 1), Experience(torch.ones(1, 2, 2), torch.ones(3), -1)]
    )
    assert state.tolist() == [[[[0, 1], [1, 0]]], [[[1, 1], [1, 1]]]]
    assert policy.tolist() == [[0.5, 0.5, 0], [1, 1, 1]]
    assert value.tolist() == [1, -1]
    assert state.dtype == policy.dtype == value.dtype == torch.float32


def test_collate_names_what_it_cannot_stack():
    with pytest.raises(ValueError, match="different shapes"):
        collate([Experience(np.zeros((1, n, n)), [1], 0) for n in (2, 3)])
    with pytest.raises(ValueError, match="no experiences"):
        collate([])


def test_a_version_1_file_loads_without_allow():
    item = rk.load(HERE / "experiences-v1.pkl")[0]
    assert isinstance(item, Experience)
    assert (item.state.tolist(), item.policy.tolist()) == ([[[1, 0, 0]]], [0, 0.75, 0.25])
    assert (item.value, item.metadata) == (-1, {"move": 0, "player": 1})


def test_the_tictactoe_program_learns_to_take_a_win():
    game = SimpleNamespace(**runpy.run_path(str(HERE.parents[1] / "agents/selfplay_tictactoe.py")))
    torch.manual_seed(0)
    rng, network = np.random.default_rng(0), game.Network()

    def wins(board, move):
        return board[move] == 0 and game.outcome(game.play(board, move)) == -1

    def share_taken():
        evaluate = game.evaluator(network)
        return np.mean([wins(board, int(evaluate(board)[0].argmax())) for board in boards])

    boards = set(itertools.permutations([1, 1, -1, -1, 0, 0, 0, 0, 0]))
    boards = [board for board in boards if any(wins(board, move) for move in range(9))]
    before = share_taken()
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)
    buffer = rk.PrioritizedObjectBuffer(2000, transform=random_symmetry, seed=0)
    for _ in range(10):
        game.improve(network, optimizer, buffer, 25, rng)
    assert share_taken() > before + 0.2
