"""``fit``: check the arguments, open the folder, train, and leave the best weights."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lvm.batching import Examples
from lvm.runtime import device_of, dtype_of
from lvm.training.checkpoints import restore
from lvm.training.feed import Feed, private_noise
from lvm.training.files import FORMAT, encode_state, jsonable, write_atomically, write_json
from lvm.training.folder import (
    CONFIG,
    METRICS,
    WEIGHTS,
    Run,
    claimed,
    read_checkpoint,
    read_config,
    rewind_rows,
    write_if_changed,
)
from lvm.training.identity import Identity
from lvm.training.stepper import Stepper, descend_once, make_optimizer
from lvm.training.trainer import Callback, Schedule, Trainer, Update, say
from lvm.training.weights import listing, load_state


def cosine(progress: float) -> float:
    """Return ½(1 + cos(π · progress)), the factor of the learning rate, which falls from 1 to 0.

    Loshchilov and Hutter (2017), "SGDR: Stochastic Gradient Descent with Warm Restarts".

    >>> from lvm.training import cosine
    >>> cosine(0.0), cosine(0.5)
    (1.0, 0.5)
    """
    return 0.5 * (1 + math.cos(math.pi * progress))


def constant(progress: float) -> float:
    """Return 1, for a learning rate that does not change."""
    return 1.0


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """Return the named device, having checked that it is there. For None or "auto": CUDA, else MPS, else the CPU."""
    counts = {"cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0}
    counts |= {"mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, number in counts.items() if number]
    kind, _, index = (present[0] if name in (None, "auto") else str(name)).partition(":")
    if not (index or "0").isdigit() or int(index or 0) >= counts.get(kind, 0):
        raise ValueError(f"The device {str(name)!r} is not available. This machine has: {', '.join(present)}.")
    return torch.device(kind, int(index or torch.cuda.current_device())) if kind == "cuda" else torch.device(kind)


def fit(
    objective: nn.Module,
    train: Examples,
    valid: Examples | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 100,
    lr: float | None = None,
    schedule: Schedule | None = cosine,
    clip: float | None = None,
    average: float | None = None,
    optimizer: Optimizer | Callable[[list[Tensor]], Optimizer] | None = None,
    update: Update | None = None,
    callbacks: Iterable[Callback] = (),
    seed: int = 0,
    device: str | torch.device | None = None,
    settings: Mapping[str, Any] | None = None,
    notes: Mapping[str, Any] | None = None,
    resume_anyway: bool = False,
    progress: bool = True,
) -> Run:
    """Train an objective's model, and leave it in eval mode with the weights of the best validation, else the last.

    The same call with the same ``out`` resumes, bit for bit on a CPU. A step that is not finite is skipped.

    Args:
        objective: A module with ``.model`` that returns an ``Estimate``, such as ``ELBO(model)``.
        train: A split, a tensor, a pair of tensors, a data set or a loader.
        valid: Scored with fixed noise after each epoch and after the last step.
        out: The run folder. "{id}" in it becomes a digest of the run's identity. With None, nothing is written.
        epochs: Passes over the data. The run ends with ``epochs`` or ``steps``, whichever is first; with neither,
            after 10 epochs.
        steps: Batches to train on, counted from the start of the run.
        batch_size: Examples in a batch. A training loader keeps its own.
        lr: The learning rate before the schedule. By default 1e-3, or that of a given optimizer.
        schedule: Maps the share of the run that is done, in [0, 1), to a factor of ``lr``. None is ``constant``.
        clip: The largest norm of the gradient.
        average: The decay of a moving average of the weights, such as 0.999. The average is validated and kept.
        optimizer: An optimizer, or a function from parameters to one. By default Adam.
        update: ``update(stepper, x, context)`` in place of one ``stepper.descend(x, context)`` for each batch.
        callbacks: Each ``callback(run, row)`` sees a row of the log before it is written, and may add to it.
        seed: Decides the order of the data and all noise in training, but not the initial weights.
        device: By default the accelerator that the model is on, or else ``pick_device()``.
        settings: Recorded in config.json, and part of the run's identity.
        notes: Only recorded in config.json.
        resume_anyway: Resume from a folder whose identity is another.
        progress: Show a progress bar.
    """
    model = getattr(objective, "model", None)
    if not isinstance(model, nn.Module):
        raise TypeError(f"fit takes an objective, got a {type(objective).__name__}. Wrap a model, as in ELBO(model).")
    if any(map(nn.parameter.is_lazy, objective.parameters())):
        raise ValueError("The model has lazy layers with no weights yet. Call the objective on one batch before fit.")
    epochs = 10 if epochs is None and steps is None else epochs
    _check_numbers({"epochs": epochs, "steps": steps, "batch_size": batch_size}, lr, clip, average)
    schedule, update = schedule or constant, update or descend_once
    device = pick_device(_default_device(objective) if device is None else device)
    objective.to(device)

    with private_noise(device):
        feed = Feed(train, model, batch_size, seed, device)
        held_out = None if valid is None else Feed(valid, model, batch_size, seed, device)
        stepper = Stepper(objective, make_optimizer(objective, optimizer, lr), device, clip, average)
        trainer = Trainer(stepper, feed, held_out, epochs, steps, schedule, update, list(callbacks))
        if out is None:
            trainer.train_to_end(progress)
        else:
            data = {"train": feed.record(), "valid": held_out and held_out.record()}
            options = jsonable({"seed": seed, "clip": clip, "average": average, "settings": settings or {}})
            rules = {"optimizer": stepper.optimizer, "schedule": schedule, "update": update}
            identity = Identity(objective, rules | data | options)
            config = {"epochs": epochs, "steps": steps, "batch_size": batch_size, "lr": trainer.rates[0], **options}
            config |= {"device": str(device), "notes": notes or {}, "data": data}
            config["preprocessing"] = getattr(train, "preprocessing", None)
            folder = Path(os.fspath(out).replace("{id}", identity.id)).expanduser()
            _train_in(folder, trainer, identity, jsonable(config), resume_anyway, progress)
    load_state(model, trainer.result(), "The best state")
    objective.eval()
    if skipped := sum(row.get("train/skipped", 0) for row in trainer.run.history):
        say(f"{skipped} of {trainer.run.steps} steps were not finite, and were skipped.")
    if valid is not None and trainer.run.best is None:
        say("No validation was finite, so the model has its last weights.")
    return trainer.run


def _train_in(
    folder: Path, trainer: Trainer, identity: Identity, config: dict[str, Any], anyway: bool, progress: bool
) -> None:
    """Start a run in a folder, or resume the one that is there."""
    header = {"kind": "lvm run", "format": FORMAT, "id": identity.id, "versions": identity.versions}
    config = header | config | {"overridden": []} | identity.record()
    trainer.run.folder = folder
    with claimed(folder):
        try:
            if (checkpoint := read_checkpoint(folder)) is None:
                write_json(folder / CONFIG, config)
                write_atomically(folder / METRICS, "")
            else:
                _resume(folder, trainer, identity, config, checkpoint, anyway)
            if not trainer.finished:
                trainer.train_to_end(progress)
        finally:
            identity.discount_changes()


def _resume(
    folder: Path, trainer: Trainer, identity: Identity, config: dict[str, Any], checkpoint: dict[str, Any], anyway: bool
) -> None:
    old = read_config(folder)
    moved, unsure = identity.moved(old, checkpoint["objective"])
    changed = moved | identity.differences(old, checkpoint["attributes"])
    differences = list(changed.values())
    if changed and not anyway:
        raise ValueError(
            f"{folder} holds another run:{listing(differences)}\n"
            "Use another folder, or pass resume_anyway=True to go on from its checkpoint."
        )
    restore(trainer, checkpoint, changed, moved)
    trainer.run.history, step = rewind_rows(folder, trainer.logged), trainer.run.steps
    if changed:
        say(f"Using the checkpoint in {folder} anyway, although:{listing(differences)}")
    elif unsure:
        say(f"These tensors are not trained, and take the values that the run started with:{listing(unsure, 5)}")
    if not changed:  # a crash may have come between the checkpoint and the weights
        write_if_changed(folder / WEIGHTS, encode_state(trainer.result()))
    if trainer.finished:
        return say(f"Nothing left to train: {folder} is finished, at step {step}. Its weights are loaded.")

    say(f"Resuming {folder} from step {step} of {trainer.total}.")
    config |= {key: old[key] for key in ("overridden", "fixed", "initial")}
    if changed:
        trainer.rescore_best()
        trainer.save()
        config["overridden"].append({"step": step, "differences": differences})
        config["fixed"] |= {key: identity.fixed[key] for key in moved}
    write_json(folder / CONFIG, config)


def _default_device(objective: nn.Module) -> torch.device:
    if device_of(objective).type != "cpu":
        return device_of(objective)
    device = pick_device()
    return torch.device("cpu") if device.type == "mps" and dtype_of(objective) == torch.float64 else device


def _check_numbers(counts: dict[str, int | None], lr: float | None, clip: float | None, average: float | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, Integral) or count < 1):
            raise ValueError(f"{name} must be a whole number of at least 1, got {count!r}.")
    if lr is not None and not 0 <= lr < math.inf:
        raise ValueError(f"lr must be a finite number of at least 0, got {lr!r}.")
    if clip is not None and not clip > 0:
        raise ValueError(f"clip must be a norm above 0, or None for no clipping, got {clip!r}.")
    if average is not None and not 0 < average < 1:
        raise ValueError(f"average must be a decay between 0 and 1, such as 0.999, or None, got {average!r}.")
