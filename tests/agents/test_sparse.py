import numpy as np
import pytest
import torch
from gymnasium import spaces

from replaykit.agents import DQNConfig
from replaykit.agents.networks.cpu_kernels import sparse
from replaykit.agents.networks.encoders import Encoder
from replaykit.agents.torch_state import fast_torch


def encoder_and_images(shape, lit):
    """A calibrated encoder, and pictures in which the share `lit` is not background."""
    torch.manual_seed(0)
    encoder = Encoder(
        spaces.Box(0, 255, shape[1:], np.uint8), DQNConfig(network="residual").architecture()
    )
    background, noise = torch.randint(256, shape[1:]), torch.randint(256, shape)
    encoder.calibrate(background[None])
    return encoder, torch.where(torch.rand(shape) < lit, noise, background).byte()


def results(encoder, images):
    features = encoder(images)
    weights = torch.randn(features.shape, generator=torch.Generator().manual_seed(1))
    return features, *torch.autograd.grad(features, list(encoder.parameters()), weights)


@pytest.mark.parametrize("lit", [0, 0.002, 1])
@pytest.mark.parametrize(
    "shape", [(35, 4, 84, 84), (1, 1, 36, 36), (3, 3, 47, 61), (2, 12, 40, 44), (2, 8, 36, 52)]
)
def test_outputs_and_gradients_match_torchs(shape, lit, monkeypatch):
    encoder, images = encoder_and_images(shape, lit)
    with fast_torch(1):
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.Conv2d, "forward", None)
            found = results(encoder, images)
            with torch.no_grad():
                assert torch.equal(encoder(images), found[0])
        monkeypatch.setattr(sparse, "_MOST_THREADS", 0)
        wanted = results(encoder, images)
    for ours, torchs in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours, torchs, rtol=0, atol=2e-5 * torchs.abs().max().item())


@pytest.mark.parametrize("count", [16, 100])
def test_the_number_of_cores_changes_no_bit(count, monkeypatch):
    encoder, images = encoder_and_images((count, 4, 36, 36), 0.1)
    found = []
    for cores in (1, 2, 8):
        monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", cores)
        with fast_torch(1):
            found.append(results(encoder, images))
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("layer", range(6))
def test_a_weight_that_is_not_a_number_shows_in_the_output(layer):
    encoder, images = encoder_and_images((2, 4, 36, 36), 1)
    list(encoder.parameters())[layer].data[0] = torch.nan
    with fast_torch(1):
        assert encoder(images).isnan().all()


def test_what_the_kernels_cannot_read_gets_torchs_error():
    encoder, images = encoder_and_images((2, 4, 36, 36), 1)
    with fast_torch(1):
        for wrong in (images[:, :3], images.repeat(1, 1, 2, 1)):
            with pytest.raises(RuntimeError, match="must match"):
                encoder(wrong)
        with pytest.raises(RuntimeError, match="should be the same"):
            encoder.double()(images)
