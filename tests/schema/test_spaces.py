import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from tests.twin import identical, row

BOX = spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf]))
SPACES = [
    BOX,
    spaces.Box(0, 1, (), np.float64),
    spaces.Box(0, 1, (0, 3)),
    spaces.Box(0, 1, (10, 10, 4), bool),
    spaces.Box(-5, 5, (3,), np.float16),
    spaces.Discrete(4, start=-2),
    spaces.Discrete(100, dtype=np.int8),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [0, -3]]),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 2]),
    spaces.Text(6, min_length=0, charset="aé\U0001f600\0"),
    spaces.Sequence(BOX),
    spaces.Sequence(spaces.Dict(a=BOX, b=spaces.Text(3)), stack=True),
    spaces.Sequence(spaces.Sequence(spaces.Discrete(3))),
    spaces.Graph(BOX, spaces.Discrete(3)),
    spaces.Graph(spaces.Discrete(3), None),
    spaces.OneOf([BOX, spaces.Text(3), spaces.Discrete(2)]),
    spaces.Tuple([BOX, spaces.Tuple([]), spaces.Dict([("z", spaces.Text(2)), (3, BOX)])]),
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_every_space_comes_back_exactly_also_from_a_file(space, tmp_path):
    space.seed(0)
    values = [space.sample() for _ in range(9)]
    buffer = rk.ReplayBuffer(6, space, space, n_step=2)
    for step in range(8):
        buffer.add(values[step], values[8 - step], 0, values[step + 1], False)
    buffer.save(tmp_path / "buffer.pkl")
    loaded = rk.load(tmp_path / "buffer.pkl")
    assert loaded.observation_space == loaded.action_space == space
    for batch in (buffer.get(range(2, 8)), loaded.get(range(2, 8))):
        for index, step in enumerate(range(2, 8)):
            assert identical(row(batch.obs, index), values[step])
            assert identical(row(batch.action, index), values[8 - step])
            assert identical(row(batch.next_obs, index), values[min(step + 2, 8)])


def test_graphs_of_different_sizes_come_back_as_a_list():
    graphs = [
        spaces.GraphInstance(np.ones((n, 2), np.float32), np.array([1]), np.int32([[0, n - 1]]))
        for n in (2, 3)
    ]
    buffer = rk.ReplayBuffer(4, spaces.Graph(BOX, spaces.Discrete(3)), spaces.Discrete(2))
    buffer.add_batch(tuple(graphs), [0, 0], [0, 0], tuple(graphs), False)
    assert isinstance(buffer[:].obs, list) and identical(buffer[:].obs, graphs)
    buffer[0].obs.nodes[:] = 9
    assert identical(buffer[0].obs, graphs[0])


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Text(3), 5),
        (spaces.Sequence(BOX), [[1, 2, 3]]),
        (spaces.OneOf([BOX]), (1, [0, 0])),
        (spaces.Graph(BOX, None), (np.ones((2, 2)), np.ones(1), np.ones((1, 2)))),
    ],
)
def test_a_wrong_variable_size_value_is_refused(space, value):
    buffer = rk.ReplayBuffer(4, spaces.Discrete(2), space)
    with pytest.raises(ValueError, match="action"):
        buffer.add(0, value, 0, 0, False)
    assert len(buffer) == 0


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("space", [None, spaces.Tuple([spaces.Discrete(9)] * 2)])
def test_a_list_of_tuples_is_one_tuple_a_row(space, steps):
    rows = [(1, 2), (3, 4), (5, 6)][:steps]
    buffer = rk.ReplayBuffer(9, space, spaces.Discrete(2))
    buffer.extend(rows, [0] * steps, [0] * steps, tuple(zip(*rows, strict=True)), False)
    assert [step.obs for step in buffer] == [step.next_obs for step in buffer] == rows
