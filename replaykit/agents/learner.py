"""Turning a loss into a step of Adam, without ever waiting for a GPU."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from replaykit.agents import cuda_graphs as graphs
from replaykit.agents.config import AgentConfig
from replaykit.agents.networks.models import Network

# From a batch of tensors to the loss, and one more tensor that the algorithm wants to see.
Loss = Callable[[Any], tuple[torch.Tensor, torch.Tensor]]


class Diverged(ValueError):
    def __str__(self) -> str:
        return "the loss is not finite: look for NaN in the observations, or lower learning_rate"


class Learner:
    """Trains `network`. On CUDA, `step` only queues its work; the same code runs on a CPU."""

    def __init__(self, network: Network, config: AgentConfig, device: torch.device) -> None:
        self.network, self.config, self.device = network, config, device
        self.weights = list(network.parameters())
        self.queued = graphs.queues_work(device)
        self.compiles = self.queued and config.compile
        # A graph would keep a number as it was when recorded, and reads a tensor anew.
        rate = config.learning_rate
        self.optimizer = torch.optim.Adam(
            self.weights,
            torch.tensor(rate, device=device) if self.queued else rate,
            eps=config.adam_eps,
            fused=device.type in ("cpu", "cuda"),
        )
        # 1 from the first loss that is not finite. Fused Adam then changes nothing, as it does
        # for torch's gradient scaler, until `check` gets to see it.
        self._failed = torch.zeros((), device=device)
        if self.queued:
            self.optimizer.found_inf = self._failed  # type: ignore[attr-defined]
        self._graph: graphs.Graphed | None = None

    def follow(self, config: AgentConfig) -> None:
        """Take up changed settings. A graph holds the ones that it was recorded with."""
        if config is not self.config:
            if config != self.config.replace(steps=config.steps, minutes=config.minutes):
                self._graph = None
            self.config = config

    def step(
        self, loss: Loss, batch: dict[str, Any], rate: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Descend `loss(batch)` at the learning rate `rate`, and return what `loss` did."""
        (group,) = self.optimizer.param_groups
        if self.queued:
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
        # A graph has one size, and the last minibatch of a rollout can be smaller.
        if not (self.compiles and len(batch["action"]) == self.config.batch_size):
            return self._descend(loss, batch)
        if self._graph is None:
            descend = functools.partial(self._descend, graphs.Compiled(loss))
            self._graph = graphs.Graphed(descend, self.device)
        return self._graph(batch)

    def check(self) -> None:
        """Raise `Diverged` if a queued loss was not finite. This waits for the device."""
        if self.queued and self._failed.item():
            self._failed.zero_()
            raise Diverged

    def repair(self) -> None:
        """Forget what an interrupt left half made: Adam sets up its state in its first step."""
        for weight, state in list(self.optimizer.state.items()):
            if "exp_avg_sq" not in state:
                del self.optimizer.state[weight]

    def state(self) -> dict[int, Any]:
        self.repair()
        return self.optimizer.state_dict()["state"]

    def restore(self, state: dict[int, Any]) -> None:
        self._graph = None  # it points at the tensors that are now replaced
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
        for weight, held in self.optimizer.state.items():
            # Fused Adam walks raw memory, so its averages must be laid out as the weights are.
            for name in ("exp_avg", "exp_avg_sq"):
                held[name] = torch.empty_like(weight).copy_(held[name])

    def _descend(self, loss: Loss, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        for weight in self.weights:
            weight.grad = None
        try:
            self.network.set_training(True)
            value, detail = loss(SimpleNamespace(**batch))
            value.backward()
        finally:
            self.network.set_training(False)
        value = value.detach()
        if self.config.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.weights, self.config.max_grad_norm)
        if self.queued:
            self._failed.masked_fill_(~value.isfinite(), 1)
        elif not math.isfinite(value.item()):
            raise Diverged
        if self.device.type == "cuda":  # Adam refuses a graph without this, and warns outside one
            self.optimizer.param_groups[0]["capturable"] = torch.cuda.is_current_stream_capturing()
        self.optimizer.step()
        return value, detail.detach()
