"""Adam with gradient clipping, in as few calls as torch allows."""

from collections.abc import Iterable

import torch


class ClippedAdam(torch.optim.Adam):
    """An ordinary Adam, with the same state, and a shorter way to take a step."""

    def __init__(self, parameters: Iterable[torch.Tensor], rate: float, eps: float) -> None:
        held = list(parameters)
        super().__init__(held, rate, eps=eps, fused=held[0].device.type in ("cpu", "cuda"))

    def descend(self, loss: torch.Tensor, max_norm: float) -> None:
        """Step down the gradient of `loss`, cut to the length `max_norm` unless that is 0."""
        (group,) = self.param_groups
        for weight in group["params"]:
            weight.grad = None
        loss.backward()
        weights = [weight for weight in group["params"] if weight.grad is not None]
        states = [self.state.get(weight) for weight in weights]
        if not (group["fused"] and all(states)):  # `step` makes the state
            if max_norm:
                torch.nn.utils.clip_grad_norm_(weights, max_norm)
            self.step()
            return
        # With a small network, the bookkeeping of the two calls above costs more than the rest
        # of an update. The fused kernel can also clip, which saves a pass over the gradients.
        grads, divisor = [weight.grad for weight in weights], None
        first, second, steps = (
            [state[name] for state in states if state] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        with torch.no_grad():
            if max_norm:
                norm = torch.stack(torch._foreach_norm(grads)).norm()
                divisor = norm.add_(1e-6).div_(max_norm).clamp_(min=1)
            torch._foreach_add_(steps, 1)
            torch._fused_adam_(
                weights, grads, first, second, [], steps,
                lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"],
                weight_decay=0, amsgrad=False, maximize=False, grad_scale=divisor,
            )  # fmt: skip
