"""One optimizer update that happens wholly or not at all."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lvm.protocols import Estimate
from lvm.runtime import widen
from lvm.training.state import Average, Means, Statistics
from lvm.training.weights import plain_name

# How torch's distributions refuse a parameter that is not finite, when they validate their arguments.
_REFUSED = re.compile(r"Expected parameter .*invalid values.*\b(nan|inf)\b", re.DOTALL)


def skips_on_device(optimizer: Optimizer, device: torch.device) -> bool:
    """Return whether the optimizer can skip a step by a flag that stays on the device, as fused ones can."""
    return device.type == "cuda" and all(group.get("fused") for group in optimizer.param_groups)


class Stepper:
    """What an update rule works with: the ``objective``, the ``optimizer``, and ``descend``, which is guarded."""

    def __init__(
        self, objective: Any, optimizer: Optimizer, device: torch.device, clip: float | None, average: float | None
    ) -> None:
        self.objective, self.optimizer, self.device, self.clip = objective, optimizer, device, clip
        self.parameters: list[Tensor] = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.average = Average(self.parameters, average) if average else None
        self.statistics = Statistics(objective)
        self.means = Means()
        self.deferred = skips_on_device(optimizer, device)
        self.streak: Any = 0
        """Skipped updates in a row, and below in all since the last row of the log. Tensors, if deferred."""
        self.skipped: Any = 0
        self.midway = False
        """Whether the weights may be ahead of the step count, so that they must not be saved."""
        self._terms: dict[str, Tensor] = {}
        self._refusal: ValueError | None = None

    def descend(
        self, x: Tensor, context: Tensor | None = None, *, only: Iterable[Tensor] | None = None, extra: bool = False
    ) -> None:
        """Make one clipped update on a batch, or change nothing if its loss, bound or gradient is not finite.

        Args:
            only: The parameters to update, if not all.
            extra: Keep this update out of the log, the weight average and the objective's ``advance``.
        """
        self.statistics.save()
        try:
            norm, gradients = self._differentiate(x, context, only)
        except BaseException as error:
            self.statistics.restore()
            if not (isinstance(error, ValueError) and _REFUSED.match(str(error))):
                raise
            self._refusal = error
            self.statistics.heal()
            return self._count(False, extra)
        terms = self._terms
        checks = [terms["loss"], terms.get("bound", norm), norm, *self.statistics.magnitudes()]
        finite: Any = torch.stack(checks).isfinite().all()
        if not self.deferred and not (finite := bool(finite)):
            self.statistics.restore()
            self.statistics.heal()
            return self._count(False, extra)

        if self.clip is not None and (self.deferred or norm > self.clip):
            torch._foreach_mul_(gradients, (self.clip / norm).clamp(max=1.0))
        self.midway = True
        with self._skipping_unless(finite):
            self.optimizer.step()
            if not extra and hasattr(self.objective, "advance"):
                self.objective.advance()
        if not extra:
            self.means.add(terms | {"grad_norm": norm}, len(x), finite)
            if self.average is not None:
                self.average.update(finite)
        self._count(finite, extra)

    def measure(self, x: Tensor, context: Tensor | None) -> tuple[Estimate, dict[str, Tensor]]:
        """Return the objective's estimate for a batch, and its terms as detached scalars."""
        estimate = self.objective(x) if context is None else self.objective(x, context)
        terms = {"loss": estimate.loss}
        if getattr(self.objective, "has_bound", True):
            terms["bound"] = estimate.bound
        terms |= {name: value for name, value in estimate.metrics.items() if name not in terms}
        terms = {name: widen(torch.as_tensor(value, device=self.device).detach()) for name, value in terms.items()}
        return estimate, {name: value.mean() if value.ndim else value for name, value in terms.items()}

    def fault(self) -> str:
        """Say what was not finite in the last update."""
        if self._refusal is not None:
            return f"a distribution's parameter ({str(self._refusal).partition(', but')[0]})"
        names = [name for name, value in self._terms.items() if not math.isfinite(value)]
        if names == ["bound"]:
            return "the bound (an objective that has none declares has_bound = False)"
        if names:
            return "the term " + ", ".join([name for name in names if name not in ("loss", "bound")] or names)
        gradients = {plain_name(name): parameter.grad for name, parameter in self.objective.named_parameters()}
        names = [name for name, grad in gradients.items() if grad is not None and not grad.norm().isfinite()]
        return f"the gradient of {', '.join(names[:5])}" if names else "a buffer, or the norm of the gradient"

    def _differentiate(
        self, x: Tensor, context: Tensor | None, only: Iterable[Tensor] | None
    ) -> tuple[Tensor, list[Tensor]]:
        self._refusal = None
        for parameter in self.parameters:
            parameter.grad = None
        estimate, self._terms = self.measure(x, context)
        estimate.loss.backward(inputs=None if only is None else [item for item in only if item.requires_grad])
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if not gradients:
            raise ValueError("The loss depends on none of the optimizer's parameters. Build it from this objective's.")
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))), gradients

    @contextmanager
    def _skipping_unless(self, finite: Any) -> Iterator[None]:
        if not self.deferred:
            yield
            return
        vars(self.optimizer)["found_inf"] = (~finite).float()
        try:
            yield
        finally:
            del vars(self.optimizer)["found_inf"]
        self.statistics.restore(unless=finite)

    def _count(self, finite: Any, extra: bool) -> None:
        if not extra:
            self.streak = (self.streak + 1) * (finite ^ True)
            self.skipped = self.skipped + (finite ^ True)


def descend_once(stepper: Stepper, x: Tensor, context: Tensor | None) -> None:
    """The default update rule: one update of all parameters."""
    stepper.descend(x, context)


def make_optimizer(objective: nn.Module, given: Any, lr: float | None) -> Optimizer:
    """Return Adam, or the given optimizer, or what a given function makes of the parameters."""
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError(f"This {type(objective).__name__} has no parameters to train.")
    if given is None:
        # The fused kernel walks memory in order, so it needs tensors without gaps, which empty_like lays out alike.
        dense = all(
            item.is_floating_point() and torch.empty_like(item).stride() == item.stride() for item in parameters
        )
        given = torch.optim.Adam(parameters, 1e-3, fused=(dense and not parameters[0].is_mps) or None)
    optimizer = given if isinstance(given, Optimizer) else given(parameters)
    known = set(objective.parameters())
    if not all(parameter in known for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError("The optimizer has parameters that the objective lacks. Build it from objective.parameters().")
    if lr is not None:
        if len({float(group["lr"]) for group in optimizer.param_groups}) > 1:
            raise ValueError("The optimizer's groups have different learning rates, so lr= is ambiguous. Leave it out.")
        for group in optimizer.param_groups:
            group["lr"] = lr
    return optimizer
