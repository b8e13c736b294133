"""``fit``: check the arguments, open the folder, train, and leave the best weights."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lvm import ranks
from lvm._calling import spare_labels
from lvm._provenance import codebook_of, expect
from lvm._torch import private_noise
from lvm.batching import Batch, Examples
from lvm.checks import check_model, fixed_supports
from lvm.objectives.kl_weights import coupling
from lvm.objectives.objective import wants_labels
from lvm.objectives.variational import Variational
from lvm.runs.folder import Run
from lvm.runs.identity import Identity
from lvm.runs.modes import training
from lvm.runs.probe import code_prior, form_of
from lvm.runs.serialization import jsonable
from lvm.runs.weights import note_preprocessing, note_used, notes_of
from lvm.training.console import say
from lvm.training.feed import Feed
from lvm.training.fingerprints import describe_data, few_examples
from lvm.training.labels import LabelCheck
from lvm.training.options import (
    OptimizerLike,
    check_numbers,
    default_device,
    make_optimizer,
    move,
    pick_device,
    what_pays,
)
from lvm.training.passes import Passes, call_objective, compiled
from lvm.training.rates import Rates, Schedule, cosine
from lvm.training.resuming import follow_first, opened
from lvm.training.stepper import Stepper, descend_once
from lvm.training.trainer import Callback, Trainer, Update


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
    valid_every: int | None = None,
    schedule: Schedule | LRScheduler | None = cosine,
    clip: float | None = None,
    skip_above: float | None = None,
    average: float | None = None,
    optimizer: OptimizerLike | None = None,
    update: Update | None = None,
    callbacks: Iterable[Callback | LRScheduler] = (),
    seed: int = 0,
    device: str | torch.device | None = None,
    accumulate: int = 1,
    fast: bool = False,
    bf16: bool = False,
    compile: bool = False,
    cuda_graphs: bool = False,
    settings: Mapping[str, Any] | None = None,
    notes: Mapping[str, Any] | None = None,
    resume_anyway: bool = False,
    restart: bool = False,
    progress: bool = True,
    check: bool = True,
) -> Run:
    """Train an objective's model, and leave it in eval mode with the weights of the best validation, else the last.

    The same call with the same ``out`` resumes, bit for bit on a CPU. Without ``out``, a further call goes on
    to new batches. Frozen parts stay in eval mode. A step that is not finite is skipped. Under ``torchrun``, the
    processes share each batch by DistributedDataParallel (DDP), and the first one writes.

    Args:
        objective: A module with ``.model`` that returns an ``Estimate``, such as ``ELBO(model)``.
        train: A split, a tensor, a pair of tensors, a `lvm.Batch`, a data set or a loader. Labels go to an
            objective that declares a context.
        valid: Validation data. It is evaluated with fixed noise after each epoch and after the last step.
        out: The run folder. "{id}" in it becomes a digest of the run's identity. With None, nothing is written.
        epochs: Passes over the data. The run ends with ``epochs`` or ``steps``, whichever is first; with neither,
            after 10 epochs.
        steps: Batches to train on, counted from the start of the run.
        batch_size: Examples in a batch, over all processes. A training loader keeps its own.
        lr: The learning rate before the schedule. By default 1e-3, or that of a given optimizer.
        valid_every: Validate after this many steps, in place of after each epoch.
        schedule: Maps the fraction of the run that is done, in [0, 1), to a factor of ``lr``. None is ``constant``. A
            scheduler of torch's is stepped after each update, and ``ReduceLROnPlateau`` after each validation.
        clip: Gradient clipping: the largest norm of the gradient.
        skip_above: Skip a step whose gradient has a larger norm than this, before clipping.
        average: The decay of an exponential moving average (EMA) of the weights, such as 0.999. The average is
            validated and kept.
        optimizer: An optimizer, or a function from parameters to one. By default Adam.
        update: ``update(stepper, x, context)`` in place of one ``stepper.descend(x, context)`` for each batch.
            For data with a mask, it also declares ``mask``.
        callbacks: Each ``callback(run, row)`` sees a row of the log before it is written, and may add to it.
            A scheduler among them is stepped after each epoch.
        seed: Decides the order of the data and all noise in training, but not the initial weights.
        device: By default the accelerator that the model is on, or else ``pick_device()``.
        accumulate: Gradient accumulation: the number of micro-batches that each batch is cut into, to save memory.
        fast: Turn on ``bf16`` and ``compile``, each on the devices where it pays in a long run.
        bf16: Mixed precision: train the networks inside lvm's parts in bfloat16. Probabilities and validation stay
            float32.
        compile: Train through ``torch.compile`` of the whole objective, as one graph.
        cuda_graphs: Compile, and replay the forward and backward passes as CUDA graphs.
        settings: Recorded in config.json, and part of the run's identity.
        notes: Only recorded in config.json.
        resume_anyway: Resume even though the data, the model or the settings have changed.
        restart: Start over in a used folder. Its old run moves to a subfolder.
        progress: Show a progress bar.
        check: Test your own parts by their behaviour before and after training, and refuse impossible bounds.
    """
    model = _model_of(objective)
    epochs = 10 if epochs is None and steps is None else epochs
    limits = {"clip": clip, "skip_above": skip_above}
    counts = {"epochs": epochs, "steps": steps, "batch_size": batch_size, "accumulate": accumulate}
    check_numbers(average, limits, **counts, valid_every=valid_every)
    update, helpers = update or descend_once, list(callbacks)
    device = pick_device(default_device(objective) if device is None else device)
    if fast:
        pays = what_pays(device)
        bf16, compile = bf16 or pays["bf16"], compile or pays["compile"]
    if cuda_graphs and device.type != "cuda":
        raise ValueError(f"CUDA graphs need a CUDA device, got {device}. Leave them out, or only compile.")
    if (coupled := coupling(objective)) and accumulate > 1:
        raise ValueError(
            f"{coupled} couples the examples of a batch, so accumulate={accumulate} would change the loss. Use a "
            "smaller batch, or more processes. A linear KLWeight of your own declares couples_examples = False."
        )
    if schedulers := [item for item in (schedule, *helpers) if isinstance(item, LRScheduler)]:
        if lr is not None:
            raise ValueError("A scheduler starts from its optimizer's learning rate. Set it there, and leave out lr=.")
        if valid is None and any(isinstance(item, ReduceLROnPlateau) for item in schedulers):
            raise ValueError("ReduceLROnPlateau follows the validation bound. Give fit validation data.")
        optimizer = optimizer or schedulers[0].optimizer
    preprocessing = getattr(getattr(train, "dataset", train), "preprocessing", None)
    if preprocessing := preprocessing if isinstance(preprocessing, dict) else None:
        note_preprocessing(model, preprocessing)
    ranks.join(device)
    move(objective, device)
    generator = torch.get_rng_state()

    with private_noise(device), spare_labels(), training(objective, model), ExitStack() as stack:
        pairs = bool(coupled) or any(isinstance(part, _BatchNorm) and part.training for part in objective.modules())
        feeding = (model, batch_size, seed, device, accumulate, wants_labels(objective))
        feed = Feed(train, *feeding, pairs, LabelCheck(objective, device) if compile or device.type != "cpu" else None)
        held_out = None if valid is None else Feed(valid, *feeding, bool(coupled))
        example, known = feed.example(), notes_of(model)
        if check:
            _check_parts(objective, example)
        expect(model, codebook_of(train))
        passes = Passes(objective, bf16, compiled(cuda_graphs) if compile or cuda_graphs else None)
        optimizer = make_optimizer(objective, optimizer, lr)
        stepper = Stepper(objective, optimizer, device, clip, average, passes, skip_above)
        rates = Rates(optimizer, schedule, [update, *helpers])
        cursor = known.cursor[1:] if out is None and known.cursor and known.cursor[0] == seed else (0, 0)
        called = [item for item in helpers if not isinstance(item, LRScheduler)]
        trainer = Trainer(stepper, feed, held_out, epochs, steps, valid_every, rates, update, called, *cursor)
        trainer.run.checked, known.form = check, form_of(example)
        if out is not None and ranks.index() == 0:
            data = {"train": describe_data(feed), "valid": held_out and describe_data(held_out)}
            counted = {"seed": seed, **limits, "average": average, "bf16": bf16, "valid_every": valid_every}
            counted = jsonable(counted | {"settings": settings or {}})
            config = counts | counted | {"lr": trainer.lr, "device": str(device), "ranks": ranks.count()}
            config |= {"compile": compile, "cuda_graphs": cuda_graphs, "checked": check, "notes": notes or {}}
            config |= {"data": data, "preprocessing": preprocessing}
            rules = {"optimizer": optimizer, "update": update, "accumulate": accumulate, **rates.describe()}
            few, roots = few_examples(feed), rules | data | counted
            identity = Identity(objective, roots, lambda trial: call_objective(trial, *few.map(torch.clone)), generator)
            if identity.first is None:
                say("A copy of the objective does not run on the CPU, so an edit of its code will not be noticed.")
            stack.enter_context(opened(out, trainer, identity, jsonable(config), resume_anyway, restart))
        follow_first(trainer)
        if not trainer.finished:
            trainer.train_to_end(progress)
        trainer.finish()
        note_used(model, but=code_prior(model))

    run, known.cursor = trainer.run, (seed, trainer.first_epoch + trainer.epoch, trainer.position)
    if check:  # a layer that started at zero may have hidden a leak
        check_model(model, example)
    if skipped := sum(row.get("train/skipped", 0) for row in run.history):
        cause = "were not finite" if skip_above is None else f"had a gradient above {skip_above:g} or were not finite"
        say(f"{skipped} of {run.steps} steps {cause}, and were skipped.")
    if valid is not None and run.best is None:
        say("No validation was finite, so the model has its last weights.")
    return run


def _check_parts(objective: nn.Module, example: Batch) -> None:
    """Refuse a wrong part, and tell each objective whether its posterior allows more than the pathwise gradient."""
    check_model(_model_of(objective), example)
    for inner in objective.modules():
        if isinstance(inner, Variational) and inner.gradient != "pathwise":
            inner.note_supports(fixed_supports(_model_of(inner), example))


def _model_of(objective: nn.Module) -> nn.Module:
    model = getattr(objective, "model", None)
    if not isinstance(model, nn.Module):
        raise TypeError(f"fit takes an objective, got a {type(objective).__name__}. Pass ELBO(model) or the like.")
    if any(map(nn.parameter.is_lazy, objective.parameters())):
        raise ValueError("The model has lazy layers with no weights yet. Call the objective on one batch before fit.")
    return model
