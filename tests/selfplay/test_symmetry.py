from collections import namedtuple

import numpy as np
import pyspiel
import pytest
import torch

import replaykit as rk
from replaykit.selfplay import Experience, apply_symmetry, random_mirror, random_symmetry


def moved(move, n, k):
    """Where a move lands, by coordinates: the naive twin."""
    if move == n * n:
        return move
    row, column = divmod(move, n)
    if k >= 4:
        column = n - 1 - column
    for _ in range(k % 4):
        row, column = n - 1 - column, row
    return row * n + column


def position(state, player):
    shape = state.get_game().observation_tensor_shape()
    return np.reshape(state.observation_tensor(player), shape), np.array(state.legal_actions_mask())


def assert_twin_matches(state, twin, k, twin_player):
    ours = apply_symmetry(*position(state, state.current_player()), k)
    for got, expected in zip(ours, position(twin, twin_player), strict=True):
        assert np.array_equal(got, expected)


def random_game(game, seed):
    rng, state = np.random.default_rng(seed), game.new_initial_state()
    while not state.is_terminal():
        state.apply_action(int(rng.choice(state.legal_actions())))
    return state.history()


@pytest.mark.parametrize("k", range(8))
@pytest.mark.parametrize("n", [5, 9])
def test_go_masks_equal_those_of_the_mirrored_game(n, k):
    game = pyspiel.load_game(f"go(board_size={n})")
    for seed in range(3):
        state, twin = game.new_initial_state(), game.new_initial_state()
        for move in random_game(game, seed):
            assert_twin_matches(state, twin, k, twin.current_player())
            state.apply_action(move)
            twin.apply_action(moved(move, n, k))


@pytest.mark.parametrize("k", range(8))
def test_othello_masks_equal_those_of_the_mirrored_game(k):
    # Four symmetries swap the colours of the opening position. Their mirrored game is the one
    # that White opens, which OpenSpiel reaches through an opening pass by Black.
    game, passes = pyspiel.load_game("othello"), 0
    for seed in range(6):
        state, twin = game.new_initial_state(), game.new_initial_state()
        if moved(27, 8, k) not in (27, 36):
            twin.apply_action(64)
        for move in random_game(game, seed):
            assert_twin_matches(state, twin, k, twin.current_player())
            passes += move == 64
            state.apply_action(move)
            twin.apply_action(moved(move, 8, k))
    assert passes


def test_connect_four_mirrors_its_columns():
    game = pyspiel.load_game("connect_four")
    state, twin = game.new_initial_state(), game.new_initial_state()
    for move in [0] * 6 + [1, 3]:
        state.apply_action(move)
        twin.apply_action(6 - move)
        assert_twin_matches(state, twin, 4, twin.current_player())


def test_a_mirrored_row():
    state, policy = apply_symmetry([[[1, 0, 0]]], [0, 0.7, 0.3], 4)
    assert (state.tolist(), policy.tolist()) == ([[[0, 0, 1]]], [0.3, 0.7, 0])


@pytest.mark.parametrize("k", range(8))
def test_tensors_match_arrays_and_nothing_is_shared(k):
    board, policy = np.arange(18, dtype=np.int8).reshape(2, 3, 3), np.arange(10.0)
    arrays = apply_symmetry(board, policy, k)
    tensors = apply_symmetry(torch.from_numpy(board), torch.from_numpy(policy), k)
    for source, array, tensor in zip((board, policy), arrays, tensors, strict=True):
        assert torch.equal(torch.from_numpy(array), tensor)
        assert array.dtype == tensor.numpy().dtype == source.dtype
        assert not np.shares_memory(source, array)
        assert not np.shares_memory(source, tensor.numpy())
    assert arrays[1][-1] == 9
    assert np.array_equal(*apply_symmetry(board[0], board[0], k))


@pytest.mark.parametrize(
    ("board", "moves", "k"),
    [
        ((1, 3, 3), 8, 0),
        ((1, 3, 3), 11, 4),
        ((1, 6, 7), 7, 2),
        ((1, 6, 7), 42, 1),
        ((5, 5, 17), 26, 1),
        ((9,), 9, 0),
        ((1, 3, 3), 9, 8),
        ((1, 3, 3), 9, -1),
        ((1, 3, 3), 9, 1.0),
    ],
)
def test_what_does_not_fit_is_an_error(board, moves, k):
    with pytest.raises(ValueError, match=r"fit|board has shape|k must"):
        apply_symmetry(np.zeros(board), np.zeros(moves), k)


@pytest.mark.parametrize(
    ("transform", "shape", "moves", "images"),
    [
        (random_symmetry, (1, 3, 3), 9, 8),
        (random_symmetry, (1, 2, 3), 7, 4),
        (random_symmetry, (1, 6, 7), 7, 2),
        (random_mirror, (1, 3, 3), 9, 2),
    ],
)
def test_transforms_follow_the_buffers_seed(transform, shape, moves, images):
    board = np.arange(np.prod(shape)).reshape(shape)

    def draws(seed):
        buffer = rk.ObjectBuffer(4, transform=transform, seed=seed)
        buffer.add(Experience(board, np.arange(moves), 0.5))
        items = buffer.sample(100).items
        assert np.array_equal(buffer[0].state, board)
        assert all(item.value == 0.5 and item.state.flat[0] == item.policy[0] for item in items)
        return [item.state.tobytes() for item in items]

    assert draws(0) == draws(0) != draws(1)
    assert len(set(draws(0))) == images


@pytest.mark.parametrize("transform", [random_symmetry, random_mirror])
def test_transforms_take_named_tuples_but_not_plain_ones(transform):
    item = namedtuple("Sample", "state policy value")(np.arange(9).reshape(3, 3), np.arange(9), 1)
    rng = np.random.default_rng(0)
    result = transform(item, rng)
    assert type(result) is type(item) and result.value == 1
    assert result.state.ravel().tolist() == result.policy.tolist() != list(range(9))
    with pytest.raises(TypeError, match="expected an Experience"):
        transform(tuple(item), rng)
