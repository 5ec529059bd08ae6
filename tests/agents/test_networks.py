import numpy as np
import pytest
import torch
from gymnasium import spaces

from replaykit.agents import DQNConfig
from replaykit.agents.networks.cpu_kernels.pixels import shrink, shrink_with_torch
from replaykit.agents.networks.encoders import Encoder


def pictures(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8))


@pytest.mark.parametrize(
    "shape", [(3, 4, 84, 84), (1, 1, 42, 36), (2, 3, 37, 41), (2, 3, 39, 32), (1, 2, 8, 28)]
)
def test_shrink_matches_its_naive_twin(shape):
    for images in (pictures(*shape), torch.full(shape, 255, dtype=torch.uint8)):
        assert torch.equal(shrink(images), shrink_with_torch(images))
        assert shrink(images)[0, 1, 0, 0] == images[0, 0, :2, 2:4].sum() // 4


@pytest.mark.parametrize("network", ["small", "residual", "nature", "impala"])
def test_channels_first_and_last_give_the_same_features(network):
    def features(images):
        torch.manual_seed(0)
        space = spaces.Box(0, 255, images.shape[1:], np.uint8)
        return Encoder(space, DQNConfig(network=network, features=8).architecture())(images)

    images = pictures(2, 3, 40, 44)
    before = images.clone()
    assert torch.equal(features(images), features(images.permute(0, 2, 3, 1)))
    assert torch.equal(images, before)


def test_calibration_removes_what_does_not_move():
    def features(background):
        torch.manual_seed(0)
        encoder = Encoder(
            spaces.Box(0, 255, (1, 40, 40), np.uint8), DQNConfig(features=8).architecture()
        )
        images = background.repeat(5, 1, 1, 1)
        images[0, 0, 8:12, 8:12] += 100
        assert encoder.needs_calibration
        encoder.calibrate(images)
        assert not encoder.needs_calibration
        return encoder(images)

    plain = features(torch.zeros(1, 40, 40, dtype=torch.uint8))
    assert torch.equal(plain, features(pictures(1, 40, 40) // 2))
    assert not torch.equal(plain[0], plain[1])


def test_discrete_parts_become_one_hot():
    space = spaces.Tuple((spaces.Discrete(2, start=-1), spaces.MultiDiscrete([2, 3])))
    row = Encoder(space, DQNConfig().architecture())((torch.tensor([0]), torch.tensor([[0, 2]])))
    assert row.tolist() == [[0, 1, 1, 0, 0, 0, 1]]


def test_unusable_spaces_are_named():
    with pytest.raises(ValueError, match="fixed size"):
        Encoder(spaces.Text(5), DQNConfig().architecture())
    with pytest.raises(ValueError, match="needs uint8 pictures"):
        Encoder(spaces.Discrete(5), DQNConfig(network="nature").architecture())
