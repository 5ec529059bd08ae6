"""Turning a loss into a step of the optimizers, without ever waiting for a GPU."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from replaykit.agents import cuda_graphs
from replaykit.agents.config import AgentConfig
from replaykit.agents.networks.encoders import Encoder
from replaykit.schema.batch import Arrays
from replaykit.schema.tree import Tree

# From a batch of tensors to the loss, alone or with one more tensor that the algorithm wants.
Loss = Callable[[Any], torch.Tensor | tuple[torch.Tensor, torch.Tensor]]

# Layers that do the same in train mode and in eval mode.
_MODELESS = (
    *(nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.LayerNorm, nn.GroupNorm, nn.ReLU, nn.Tanh),
    *(nn.Flatten, nn.Sequential, nn.ModuleList, nn.ModuleDict),
)


class Diverged(ValueError):
    """The loss is NaN or infinite. The weights have not been touched by it."""

    def __str__(self) -> str:
        return "the loss is not finite: look for NaN in the observations, or lower learning_rate"


class Learner:
    """Trains an agent's modules. On CUDA, `step` only queues its work; a CPU runs the same code.

    Args:
        records: Whether the loss does the same work for every batch, so that it may be a graph.
        checks: Whether it also draws no random numbers, so that the graph can be checked.
    """

    def __init__(
        self, config: AgentConfig, device: torch.device, *, records: bool, checks: bool
    ) -> None:
        self.config, self.device, self.records, self.checks = config, device, records, checks
        self.queued = cuda_graphs.queues_work(device)
        self.compiles = self.queued and config.compile
        self._notices = cuda_graphs.Notices()
        # 1 from the first loss that is not finite. Fused Adam then changes nothing, as it does
        # for torch's gradient scaler, until `check` gets to see it.
        self._failed = torch.zeros((), device=device)
        self._adams: list[Optimizer] = []
        self._shares: dict[tuple[Optimizer, int], float] = {}  # of the rate, for each group
        self._update: cuda_graphs.Accelerated | None = None

    def adam(self, weights: list[torch.Tensor]) -> torch.optim.Adam:
        """An optimizer whose rate `set_rate` sets."""
        fused = self.device.type in ("cpu", "cuda")
        config = self.config
        adam = torch.optim.Adam(weights, config.learning_rate, eps=config.adam_eps, fused=fused)
        if self.queued:
            adam.found_inf = self._failed  # type: ignore[attr-defined]
        self._adams.append(adam)
        return adam

    def take(
        self, modules: list[nn.Module], optimizers: list[Optimizer], schedulers: list[LRScheduler]
    ) -> None:
        """Take charge of the agent's parts. The modules rest in eval mode from now on."""
        self.forget_graph()
        self._stepped: list[Optimizer] = []
        self._weights: list[torch.Tensor] = []
        for optimizer in optimizers:
            # A second optimizer of the same weights serves a loss of its own.
            if not set(weights := weights_of(optimizer)) & set(self._weights):
                self._stepped.append(optimizer)
                self._weights += weights
        self._adams = [adam for adam in self._adams if adam in optimizers]
        self._waits = not (self.queued and all(x in self._adams for x in self._stepped))
        known, self._shares, usual = self._shares, {}, self.config.learning_rate
        for adam in set(self._adams) - {scheduler.optimizer for scheduler in schedulers}:
            for index, group in enumerate(adam.param_groups):
                rate = float(group["lr"])  # a group with a rate of its own keeps the proportion
                self._shares[adam, index] = known.get((adam, index), rate / usual if usual else 1.0)
                if self.queued:  # a graph would keep a number as it was, and reads a tensor anew
                    group["lr"] = torch.tensor(rate, device=self.device)
        layers = [layer for module in modules for layer in module.eval().modules()]
        self._uncalibrated = [layer for layer in layers if isinstance(layer, Encoder)]
        self._with_modes = [module for module in modules if _trains_differently(module)]

    def reconfigure(self, config: AgentConfig) -> None:
        """Take up changed settings. A graph holds the ones that it was recorded with."""
        if config is not self.config:
            if config != self.config.replace(steps=config.steps, minutes=config.minutes):
                self.forget_graph()
            self.config = config

    def forget_graph(self) -> None:
        """Record the update anew, as is needed once a tensor that it uses has been replaced."""
        self._update = None

    def set_rate(self, rate: float) -> None:
        """Set the learning rate of the optimizers that `adam` made, unless a scheduler does."""
        for (adam, index), share in self._shares.items():
            if self.queued:
                adam.param_groups[index]["lr"].fill_(rate * share)
            else:
                adam.param_groups[index]["lr"] = rate * share

    def first_rate(self, scheduled: float) -> float:
        """The rate of the first optimizer, which need not follow the `scheduled` one."""
        if not self._stepped or (self._stepped[0], 0) in self._shares:
            return scheduled
        return float(self._stepped[0].param_groups[0].get("lr", scheduled))

    def set_training(self, training: bool) -> None:
        """Switch between train mode and eval mode, where that makes a difference."""
        for module in self._with_modes:
            module.train(training)

    def calibrate(self, obs: Tree) -> None:
        """Let the built-in encoders measure their pictures, if this is the first batch."""
        while self._uncalibrated:
            if (encoder := self._uncalibrated.pop()).needs_calibration:
                encoder.calibrate(obs)

    def accelerated(self, function: cuda_graphs.Function, rows: int) -> cuda_graphs.Function:
        """`function`, compiled and recorded for batches of `rows` if the settings ask for it."""
        if not self.compiles:
            return function
        compile = functools.partial(torch.compile, function, dynamic=False)
        return cuda_graphs.Accelerated(
            function, compile, self.device, self._notices, rows=rows, records=self.records
        )

    def step(self, loss: Loss, batch: Arrays) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Descend `loss(batch)`, and return what `loss` did."""
        if not self.compiles:
            return self._descend(loss, batch)
        if self._update is None:
            kind = type(batch)

            def of_fields(loss: Loss) -> cuda_graphs.Function:
                return lambda fields: self._descend(loss, kind(**fields))

            self._update = cuda_graphs.Accelerated(
                of_fields(loss),
                lambda: of_fields(torch.compile(loss, dynamic=False)),
                self.device,
                self._notices,
                rows=self.config.batch_size,
                records=self.records and not self._waits,
                changes=self._changed_tensors if self.checks else None,
            )
        return self._update({name: getattr(batch, name) for name in batch.__dataclass_fields__})

    def check(self) -> None:
        """Raise `Diverged` if a queued loss was not finite. This waits for the device."""
        if self.queued and self._failed.item():
            self._failed.zero_()
            raise Diverged

    def _descend(self, loss: Loss, batch: Arrays) -> tuple[torch.Tensor, torch.Tensor | None]:
        self._clear_gradients()
        result = loss(batch)
        value, detail = (result, None) if isinstance(result, torch.Tensor) else result
        value.backward()
        value = value.detach()
        if self.config.max_grad_norm:
            nn.utils.clip_grad_norm_(self._weights, self.config.max_grad_norm)
        if not self._waits:
            self._failed.masked_fill_(~value.isfinite(), 1)
        elif not math.isfinite(value.item()):
            raise Diverged
        for optimizer in self._stepped:
            if self.device.type == "cuda" and not self._waits:
                # Adam refuses a graph without this, and warns outside one.
                for group in optimizer.param_groups:
                    group["capturable"] = torch.cuda.is_current_stream_capturing()
            optimizer.step()
            if optimizer is not self._stepped[0]:  # so that a subclass's `step` does not repeat it
                optimizer.zero_grad()
        return value, None if detail is None else detail.detach()

    def _clear_gradients(self) -> None:
        for weight in self._weights:  # several times as fast as `zero_grad`
            weight.grad = None

    def _changed_tensors(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        states = [held for optimizer in self._stepped for held in optimizer.state.values()]
        return self._weights, [self._failed, *(x for held in states for x in held.values())]


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """The weights of all its groups."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def weights_in(parts: Iterable[nn.Module | torch.Tensor]) -> list[torch.Tensor]:
    """The parameters of the modules and the tensors themselves, each once."""
    found = (part.parameters() if isinstance(part, nn.Module) else [part] for part in parts)
    return list(dict.fromkeys(weight for weights in found for weight in weights))


def _trains_differently(module: nn.Module) -> bool:
    """Whether to switch modes, which is not free. A frozen module, such as a target, never does."""
    weights = list(module.parameters())
    if weights and not any(weight.requires_grad for weight in weights):
        return False
    return not all(
        type(layer) in _MODELESS or type(layer).__module__.startswith("replaykit.agents.networks")
        for layer in module.modules()
    )
