"""Learn tic-tac-toe by self-play: a small MCTS, prioritized replay and board symmetries.

python agents/selfplay_tictactoe.py --seconds 120
"""

import functools
import time

import numpy as np
import torch
import tyro
from torch import nn

import replaykit as rk
from replaykit import selfplay

GAMES_PER_ROUND, UPDATES_PER_ROUND = 20, 10

# A board is nine cells as the player to move sees them: 1 mine, -1 theirs, 0 empty.
EMPTY = (0,) * 9
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def legal(board):
    return np.array(board) == 0


@functools.cache
def play(board, move):
    return tuple(-1 if cell == move else -mark for cell, mark in enumerate(board))


@functools.cache
def outcome(board):
    """-1 if the player to move has lost, 0 for a draw, None while the game goes on."""
    if any(board[a] == board[b] == board[c] == -1 for a, b, c in LINES):
        return -1.0
    return None if 0 in board else 0.0


def planes(board):
    grid = np.reshape(board, (3, 3))
    return np.stack([grid == 1, grid == -1, grid == 0])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(27, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        )
        self.policy = nn.Linear(128, 9)
        self.value = nn.Linear(128, 1)

    def forward(self, state):
        features = self.layers(state)
        logits = self.policy(features).masked_fill(state[:, 2].flatten(1) == 0, -1e9)
        return logits, self.value(features).tanh().squeeze(1)


def evaluator(network):
    """board -> (prior, value), remembered, so valid until the network next learns."""

    @functools.cache
    @torch.no_grad()
    def evaluate(board):
        logits, value = network(torch.from_numpy(planes(board)[None]).float())
        return logits[0].softmax(0).numpy(), value.item()

    return evaluate


def search(root, evaluate, simulations, rng=None):
    """The share of an MCTS's visits that each move gets. With `rng`, it explores at the root."""
    tree = {}  # board -> (prior, visits, total value); a full cell starts at a value of -inf

    def simulate(board):
        if outcome(board) is not None:
            return outcome(board)
        if board not in tree:
            prior, value = evaluate(board)
            if board == root and rng is not None:
                prior = 0.75 * prior + 0.25 * rng.dirichlet(np.ones(9))
            tree[board] = prior, np.zeros(9), np.where(legal(board), 0.0, -np.inf)
            return value
        prior, visits, total = tree[board]
        bonus = 1.5 * prior * (1 + visits.sum()) ** 0.5 / (1 + visits)
        move = int((total / np.maximum(visits, 1) + bonus).argmax())
        value = -simulate(play(board, move))
        visits[move] += 1
        total[move] += value
        return value

    for _ in range(simulations + 1):
        simulate(root)
    return tree[root][1] / simulations


def self_play(evaluate, simulations, rng):
    """One game as experiences. A random opening shows it positions that good play avoids."""
    board = EMPTY
    for _ in range(rng.integers(5)):  # nobody can win in four moves
        board = play(board, random_move(board, rng))
    states, policies, players, player = [], [], [], 0
    while outcome(board) is None:
        policy = search(board, evaluate, simulations, rng)
        states.append(planes(board))
        policies.append(policy)
        players.append(player)
        board, player = play(board, int(policy.argmax())), 1 - player
    returns = {player: outcome(board), 1 - player: -outcome(board)}
    return selfplay.game_experiences(states, policies, players, returns)


def learn(network, optimizer, buffer):
    batch = buffer.sample(128)
    state, policy, value = selfplay.collate(batch.items)
    logits, predicted = network(state)
    divergence = nn.functional.kl_div(logits.log_softmax(1), policy, reduction="none").sum(1)
    error = divergence.clamp(min=0) + (predicted - value) ** 2
    optimizer.zero_grad()
    (torch.as_tensor(batch.weight) * error).mean().backward()
    optimizer.step()
    buffer.update_priorities(batch.id, error.detach())


def improve(network, optimizer, buffer, simulations, rng):
    evaluate = evaluator(network)
    for _ in range(GAMES_PER_ROUND):
        buffer.extend(self_play(evaluate, simulations, rng))
    for _ in range(UPDATES_PER_ROUND):
        learn(network, optimizer, buffer)


def random_move(board, rng):
    return int(rng.choice(np.flatnonzero(legal(board))))


def loss_rate(choose, games, rng):
    """The share of games that `choose` loses to a random player, starting every other one."""
    losses = 0
    for game in range(games):
        board, our_turn = EMPTY, game % 2 == 0
        while outcome(board) is None:
            board = play(board, choose(board) if our_turn else random_move(board, rng))
            our_turn = not our_turn
        losses += our_turn and outcome(board) == -1
    return losses / games


def report(when, network, simulations, games, rng):
    evaluate = evaluator(network)
    best = functools.cache(lambda board: int(search(board, evaluate, simulations).argmax()))
    alone = loss_rate(lambda board: int(evaluate(board)[0].argmax()), games, rng)
    searching = loss_rate(best, games, rng)
    print(f"{when}: loses {alone:.1%} without search and {searching:.1%} with it", flush=True)
    return alone, searching


def main(seconds: float = 120, simulations: int = 25, test_games: int = 2000, seed: int = 0):
    """Train for `seconds`, and compare with a random player before and after."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    rng = np.random.default_rng(seed)
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
    buffer = rk.PrioritizedObjectBuffer(
        10_000, transform=selfplay.random_symmetry, beta_steps=5_000, seed=seed
    )
    before = report("before training", network, simulations, test_games, rng)
    games, deadline = 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        improve(network, optimizer, buffer, simulations, rng)
        games += GAMES_PER_ROUND
    return before, report(f"after {games} games", network, simulations, test_games, rng)


if __name__ == "__main__":
    tyro.cli(main)
