"""Which ids to read, decided on the device, and how its priorities and the host's stay alike."""

import os

import numpy as np
import torch

from replaykit.device.connection import Connection
from replaykit.device.kernels import cells as c
from replaykit.device.kernels import sampling
from replaykit.device.kernels.launcher import Launcher
from replaykit.sampling import PrioritizedSampler, UniformSampler
from replaykit.sampling.uniform import Window

_ITEMS = 16  # draws a program
_MADE_UP = 32  # steps
_TINY = 1e-300  # below this, floats lose their precision
_FAN = sampling.FAN.value


class Uniform:
    """Every stored step alike. The kernels take a tree all the same, and never read it."""

    depth = 0

    def __init__(
        self,
        host: UniformSampler,
        connection: Connection,
        settings: torch.Tensor,
        faults: torch.Tensor,
    ) -> None:
        self._connection, self._host = connection, host
        self.counters = connection.keep(c.COUNTERS, torch.int64)
        self.nodes, self.levels = connection.keep(1, torch.float64), connection.constant([0])
        self.cells = settings, self.counters, faults
        self._number, host.offspring = host.offspring, host.offspring + 1
        self._generator: np.ndarray | None = None
        self._seed = 0
        self._draw = Launcher(sampling.draw)

    def settings(self) -> dict[str, float]:
        """This sampler's part of `cells.Settings`."""
        unused = "host_batches", "beta_steps", "beta", "alpha", "eps", "limit"
        return {"seed": self._seed, **dict.fromkeys(unused, 0)}

    def is_behind(self, window: Window) -> bool:
        return self._generator is not self._host.generator

    def prepare(self, window: Window) -> None:
        """The part of a sync that comes before the new settings are sent."""
        if self._generator is not self._host.generator:  # it is new, or `reseed` has replaced it
            # The host's generator is not advanced, so that its own draws stay as they were.
            # With the count of steps in the seed, a resumed run does not repeat its draws.
            words = self._host.generator.view(np.uint64).tolist()
            entropy = np.random.SeedSequence([*words, self._number, window[0] + window[1]])
            self._seed = int(entropy.generate_state(1, np.uint64)[0] >> np.uint64(1))
            self.counters[c.DRAWS.value].zero_()
            self._generator = self._host.generator

    def catch_up(self, window: Window) -> None:
        """The part of a sync that comes after it."""

    def draw(self, count: int) -> torch.Tensor:
        ids = torch.empty(count, dtype=torch.int64, device=self._connection.device)
        programs = -(-count // _ITEMS)
        self._draw(programs, *self.cells, self.nodes, self.levels, ids, count, self.depth, _ITEMS)
        return ids

    def count_batch(self) -> None:
        """Note that the device has been told to draw a batch."""

    def rehearse(self, nothing: torch.Tensor) -> None:
        """Run this sampler's other kernels on the id -1."""

    def make_up(self, first: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Get ready to draw from made-up steps. Returns some of their ids, in order.

        It also returns two rows: the chances of a draw below each id, and of one up to it.
        """
        offsets = _spread(size)
        return first + offsets, np.stack([offsets, offsets + 1]) / size

    def forget(self) -> None:
        """Forget all draws and priorities."""
        self.counters.zero_()

    def attach(self) -> None:
        """From now on, hear of the host's priorities and tell it of the device's."""

    def detach(self, window: Window) -> None:
        """Tell the host of the device's priorities for the last time."""

    def is_sound(self) -> torch.Tensor:
        """A boolean on the device: whether the tree adds up."""
        return torch.ones((), dtype=torch.bool, device=self._connection.device)

    def retire(self) -> None:
        """Note that nothing more will be drawn or updated here."""


class Prioritized(Uniform):
    """A sum tree on the device. Both it and the host's may be written, and each hears of the other.

    The host tells of its writes through `changed`, and they are sent at the next sync. Before
    the host uses its own tree it calls `report`, which waits for the device if the device may
    have written since, and hands over those writes.
    """

    _host: PrioritizedSampler

    def __init__(
        self,
        host: PrioritizedSampler,
        connection: Connection,
        settings: torch.Tensor,
        faults: torch.Tensor,
    ) -> None:
        super().__init__(host, connection, settings, faults)
        self._capacity = width = host.capacity
        starts = [0]
        while width > 1 or len(starts) == 1:
            width = -(-width // _FAN)
            starts.append(starts[-1] + width * _FAN)
        self.depth = len(starts) - 1
        self.nodes, self.levels = (
            connection.keep(starts[-1] + 1, torch.float64),
            connection.constant(starts),
        )
        self._priorities = connection.keep(host.capacity, torch.float64)
        self._stamps = connection.keep(host.capacity, torch.int64)
        self._largest = connection.keep(1, torch.float64)
        self._set = Launcher(sampling.assign, num_warps=8)

        self.retired = False
        self._pid = os.getpid()
        self._first = self._end = 0  # the ids that the device has priorities for
        self._sent_largest = 0.0
        self._stale = np.zeros(host.capacity, bool)  # slots that the host has written since
        self._any_stale = self._cleared = False
        self._updated = self._captured = False
        self._writes = self._batches = 0  # the device's counters, as far as the host has taken them

    def settings(self) -> dict[str, float]:
        host = self._host
        return {
            "seed": self._seed,
            "host_batches": host.batches - self._batches,
            "beta_steps": -1 if host.beta_steps is None else host.beta_steps,
            "beta": host.first_beta,
            "alpha": host.alpha,
            "eps": host.eps,
            "limit": host.limit,
        }

    def count_batch(self) -> None:
        if self._connection.is_capturing():
            self._captured = True  # from now on the device may work unseen
        else:
            self._batches += 1
            self._host.advance()

    def update(self, ids: torch.Tensor, values: torch.Tensor) -> None:
        """Set priorities on the device.

        `ids` is flat and contiguous; `values` is too, or is one number.
        """
        self._updated = True
        self._captured |= self._connection.is_capturing()
        self._assign(ids, values)

    def rehearse(self, nothing: torch.Tensor) -> None:
        self._assign(nothing, nothing.new_zeros(1, dtype=torch.float64))

    def make_up(self, first: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        ids = first + _spread(size)
        masses = 1 + np.arange(len(ids), dtype=float) ** 2
        self._assign(self._connection.send(ids), self._connection.send(masses))
        return ids, np.stack([masses.cumsum() - masses, masses.cumsum()]) / masses.sum()

    def forget(self) -> None:
        for tensor in (self.counters, self.nodes, self._stamps, self._largest):
            tensor.zero_()

    def attach(self) -> None:
        self._host.followers.append(self)

    def detach(self, window: Window) -> None:
        self.retire()
        self._host.collect(window)

    def is_sound(self) -> torch.Tensor:
        leaves = self.nodes[: self._capacity]
        masses = (self._priorities + self._host.eps) ** self._host.alpha
        alike = torch.isclose(leaves, masses, atol=_TINY) | (self._stamps == 0)
        return alike.all() & torch.isclose(leaves.sum(), self.nodes[-1], atol=_TINY)

    def retire(self) -> None:
        self.retired = True

    # From the host to the device

    def changed(self, ids: np.ndarray) -> None:
        held = ids[(ids >= self._first) & (ids < self._end)]
        if len(held):
            self._any_stale = True
            self._stale[held % self._capacity] = True

    def cleared(self) -> None:
        self._cleared = True

    def is_behind(self, window: Window) -> bool:
        host = self._host
        if len(host.followers) > 1:
            host.collect(window, skip=self)
        return (
            super().is_behind(window)
            or self._any_stale
            or self._cleared
            or host.largest[0] > self._sent_largest
        )

    def prepare(self, window: Window) -> None:
        super().prepare(window)
        self._host.collect(window, skip=self)

    def catch_up(self, window: Window) -> None:
        host, first, end = self._host, window[0], window[0] + window[1]
        if self._cleared:
            for tensor in (self.nodes, self._stamps, self._largest):
                tensor.zero_()
            self._sent_largest, self._end, self._cleared = 0.0, 0, False
        if host.largest[0] > self._sent_largest:
            self._largest.clamp_(min=float(host.largest[0]))
            self._sent_largest = float(host.largest[0])
        start = max(self._end, first)
        known = max(start, host.known)  # the host has given these a priority already
        ids = np.arange(start, known)
        if self._any_stale:
            stale = self._ids_in(np.flatnonzero(self._stale))
            ids = np.concatenate([stale[(stale >= first) & (stale < start)], ids])
        if len(ids):
            self._assign(
                self._connection.send(ids), self._connection.send(host.own_priorities(window, ids))
            )
        if known < end:
            fresh = torch.arange(known, end, device=self._connection.device)
            self._assign(fresh, (self._largest + (self._largest == 0))[0])  # 1 if none was seen
        if self._any_stale:
            self._stale[:], self._any_stale = False, False
        self._first, self._end = first, end

    def _assign(self, ids: torch.Tensor, values: torch.Tensor) -> None:
        self._set(
            1, *self.cells, self.nodes, self.levels, self._priorities, self._stamps, self._largest,
            ids, values, values.ndim, len(ids), self.depth,
        )  # fmt: skip

    # From the device to the host

    def report(self, window: Window) -> None:
        # A forked child cannot use its parent's CUDA device.
        if not (self._updated or self._captured) or self._pid != os.getpid():
            return
        self._connection.refuse_capture("reading the buffer's priorities on the host")
        self._connection.wait()
        counters = self.counters.tolist()
        writes, batches = counters[c.WRITES.value], counters[c.BATCHES.value]
        if writes > self._writes and not self._cleared:
            slots = (self._stamps > self._writes).nonzero()[:, 0]
            values, slots_here = self._priorities[slots].cpu().numpy(), slots.cpu().numpy()
            newer = ~self._stale[slots_here]  # a write of the host's that is yet to be sent wins
            ids, largest = self._ids_in(slots_here[newer]), self._largest.item()
            self._host.adopt(window, ids, values[newer], largest, self._end, source=self)
            self._sent_largest = max(self._sent_largest, largest)
        self._host.batches += batches - self._batches
        self._writes, self._batches, self._updated = writes, batches, False

    def _ids_in(self, slots: np.ndarray) -> np.ndarray:
        return self._first + (slots - self._first) % self._capacity


def _spread(size: int) -> np.ndarray:
    """A few numbers from 0 to `size` - 1, evenly apart."""
    return np.unique(np.linspace(0, size - 1, _MADE_UP).astype(np.int64))
