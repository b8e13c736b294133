"""A trainer's state as a checkpoint, and back."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lvm.training.describing import IMPLEMENTATION, key_of
from lvm.training.weights import load_state, state_of

if TYPE_CHECKING:
    from lvm.training.trainer import Trainer


def capture(trainer: "Trainer") -> dict[str, Any]:
    """Return all that it takes to go on. There is no generator state, since each step is seeded from its position."""
    run, stepper = trainer.run, trainer.stepper
    return {
        "step": run.steps,
        "epoch": trainer.epoch,
        "position": trainer.position,
        "logged": trainer.logged,
        "lr": trainer.lr,
        "stopped_short_of": trainer.total if run.stopping else None,
        "train_seconds": run.train_seconds,
        "objective": state_of(trainer.objective),
        "attributes": trainer.attributes.changed(),
        "optimizer": stepper.optimizer.state_dict(),
        "average": None if stepper.average is None else stepper.average.state(),
        "means": stepper.means.sums,
        "skipped": stepper.skipped,
        "streak": stepper.streak,
        "best_row": run.best,
        "best": trainer.best_weights,
        "helpers": {name: helper.state_dict() for name, helper in _helpers(trainer).items()},
    }


def restore(
    trainer: "Trainer", checkpoint: dict[str, Any], changed: Collection[str] = (), kept: Collection[str] = ()
) -> None:
    """Put a new trainer where a checkpoint was.

    Args:
        changed: The keys of the identity that differ, in a run that is resumed anyway.
        kept: The keys of the tensors that are settings, and keep their new values.
    """
    run, stepper = trainer.run, trainer.stepper
    new = {name: value.clone() for name, value in state_of(trainer.objective).items() if key_of(name) in kept}
    load_state(trainer.objective, checkpoint["objective"] | new, "The checkpoint")
    trainer.attributes.load(checkpoint["attributes"], stepper.device)
    of_optimizer = [key for key in changed if key.partition(".")[0] == "optimizer"]
    another_optimizer = any(key == "optimizer" or key.endswith(".params") for key in of_optimizer)
    if not another_optimizer:
        _load_optimizer(stepper.optimizer, checkpoint["optimizer"], keep_settings=bool(of_optimizer))
    if stepper.average is not None:
        stepper.average.load(checkpoint["average"])
    for name, helper in _helpers(trainer).items():
        if name in checkpoint["helpers"]:
            helper.load_state_dict(checkpoint["helpers"][name])

    stepper.means.sums = checkpoint["means"]
    stepper.skipped, stepper.streak = checkpoint["skipped"], checkpoint["streak"]
    run.steps, run.train_seconds = checkpoint["step"], checkpoint["train_seconds"]
    trainer.epoch, trainer.position = checkpoint["epoch"], checkpoint["position"]
    trainer.logged, trainer.lr = checkpoint["logged"], checkpoint["lr"]
    run.best, trainer.best_weights = checkpoint["best_row"], checkpoint["best"]
    if trainer.best_weights is not None:
        of_model = [name for name in new if name.startswith("model.")]
        trainer.best_weights |= {name.removeprefix("model."): new[name] for name in of_model}
    trainer.plan()
    run.stopping = trainer.total == checkpoint["stopped_short_of"]


def _helpers(trainer: "Trainer") -> dict[str, Any]:
    """Return the update rule and the callbacks that have state."""
    helpers = {"update": trainer.update} | {f"callback {index}": item for index, item in enumerate(trainer.callbacks)}
    return {f"{name} {type(item).__name__}": item for name, item in helpers.items() if hasattr(item, "state_dict")}


def _load_optimizer(optimizer: Optimizer, saved: dict[str, Any], keep_settings: bool) -> None:
    """Load an optimizer's state. It keeps its base rates and its kernels, which depend on the device."""
    groups = optimizer.state_dict()["param_groups"]
    if not keep_settings:
        for group, old in zip(groups, saved["param_groups"], strict=True):
            group.update({name: value for name, value in old.items() if name not in {*IMPLEMENTATION, "lr"}})
    optimizer.load_state_dict({**saved, "param_groups": groups})
    # Files hold row-major tensors, but a fused kernel pairs a moment with its parameter by place in memory.
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.ndim > 1 and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
