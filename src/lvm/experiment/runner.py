"""One run of an example that trains on images, from its flags to its report."""

import io
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lvm import plot, ranks
from lvm._files import write_atomically
from lvm._torch import device_of, seeded
from lvm.batching import Batch, Examples, for_model
from lvm.data import NAMES, Data, Split, load
from lvm.evaluation import LogLikelihood, activity, independent_pixels, latent_usage, log_likelihood
from lvm.experiment.settings import Settings
from lvm.protocols import Reconstructs, Represents, arguments_of, has_random_latents, offers, takes_context
from lvm.training import SOAP, LatentMonitor, Run, TensorBoard, fit, load_weights, pick_device, read_config, write_json
from lvm.training.options import OptimizerLike, can_fuse, make_optimizer

Model = TypeVar("Model", bound=nn.Module)

_FOR_LOAD = ("layout", "white", "value_range", "labels", "augment", "first")
_FOR_FIT: tuple[str, ...] = ("epochs", "batch_size", "lr", "clip", "average", "seed", "accumulate", "bf16", "compile")
_FOR_FIT += ("fast", "cuda_graphs", "skip_above", "valid_every", "resume_anyway", "restart", "check")


class Experiment:
    """Loads the data that the flags ask for; then `build`, `fit` and `report` do the rest.

    Args:
        name: of the example. It starts the name of the default folder.
        settings: its flags.
    """

    run: Run
    """The record of the first `fit`, whose folder is the experiment's."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self.arguments: dict[str, Any] = {}
        self.runs: list[Run] = []
        try:
            self.device = pick_device(settings.device)
            if settings.cuda_graphs and self.device.type != "cuda":
                raise ValueError(f"--cuda-graphs needs a CUDA device, got {self.device}. Use --compile.")
            self._mirrors = [TensorBoard()] if settings.tensorboard else []
            ranks.join(self.device)
            with ranks.taking_turns():
                reading = {name: value for name in _FOR_LOAD if (value := getattr(settings, name)) is not None}
                data = load(settings.data, settings.size, **reading)
            self.data = _with_levels(data, settings)
        except (ValueError, OSError, ImportError) as error:  # the cause is in the flags: a traceback would hide it
            raise SystemExit(f"error: {error}") from error
        self.held_out: Split = getattr(self.data, settings.split)
        """The whole split that the report is about: the test data, unless --split says otherwise."""
        self.valid, self.test = self.data.valid.subset(settings.valid_size), self.held_out.subset(settings.eval_size)
        print(f"{settings.data}: {len(self.data.train):,} training examples shaped {self.data.shape}, {self.form}")

    @property
    def form(self) -> str:
        """How the pixels were prepared, in words. Likelihoods under different forms cannot be compared."""
        if self.data.levels == 2:
            return "dynamically binarized" if self.data.preprocessing["binarization"] else "binary"
        return "real-valued" if self.data.levels is None else f"{self.data.levels} levels"

    @property
    def classes(self) -> int | None:
        """The number of classes, or None for data without labels."""
        return len(self.data.classes) if self.data.classes and self.data.test.labels is not None else None

    def path(self, name: str) -> Path:
        """Return the path of a file in the run folder, once `fit` has made it.

        Under torchrun, the processes after the first get a folder that is thrown away, so that only one writes.
        """
        assert self.run.folder is not None
        return (self.run.folder if ranks.index() == 0 else Path(self._scratch.name)) / name

    @cached_property
    def _scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="lvm-")

    def build(self, make_model: Callable[..., Model], **arguments: Any) -> Model:
        """Return the model that a function makes from the seed, and record its arguments for `restore`.

        An argument that is not given here is the data's ``shape`` or ``levels``, or else the flag of its name.
        """
        known = asdict(self.settings) | {"shape": self.data.shape, "levels": self.data.levels}
        self.arguments = arguments = {
            name: known[name] for name in arguments_of(make_model) if name in known
        } | arguments
        torch.manual_seed(self.settings.seed)
        return make_model(**arguments)

    def fit(
        self,
        objective: nn.Module,
        data: tuple[Examples, Examples] | None = None,
        stage: str = "",
        rates: Mapping[nn.Module, float] | None = None,
        **options: Any,
    ) -> Run:
        """Call `lvm.fit` as the flags say.

        Args:
            objective: what to train.
            data: the training and validation data, if not the experiment's.
            stage: the subfolder of a fit after the first.
            rates: the parts that have another learning rate than --lr, each with its own. One inside another wins.
            options: for `lvm.fit`. They override the flags.
        """
        flags = self.settings
        defaults = {name: getattr(flags, name) for name in _FOR_FIT} | {
            "out": self.path(stage) if stage else flags.out or f"runs/{self.name}-{{id}}",
            "steps": flags.default_steps if flags.epochs is None and flags.steps is None else flags.steps,
            "device": self.device,
            "optimizer": _optimizer(flags),
            "settings": {"example": self.name, "arguments": self.arguments},
            "notes": {"flags": asdict(flags)},
        }
        model = objective.get_submodule("model")
        if has_random_latents(model) and offers(model, Represents):
            # Every pair of examples costs a hierarchy a pass of its networks.
            layers = len(activity(model, self.valid.subset(2), samples=2, check=False))
            defaults["callbacks"] = [LatentMonitor(self.valid.subset(100 if layers == 1 else 32))]
        options = defaults | options
        if rates:
            options |= {"optimizer": make_optimizer(objective, options["optimizer"], options["lr"], rates), "lr": None}
        options["callbacks"] = [*options.get("callbacks", ()), *self._mirrors]
        self.runs.append(fit(objective, *(data or (self.data.train, self.valid)), **options))
        self.run = self.runs[0]
        return self.runs[-1]

    def examples(self, model: nn.Module, n: int = 32) -> Batch:
        """Return some test examples on the model's device, with their labels if it is conditional."""
        split = self.held_out.subset(n)
        return for_model(model, split.batch(torch.arange(len(split))), device_of(model))

    def report(self, model: nn.Module, *, likelihood: bool = True, **extra: Any) -> dict[str, Any]:
        """Evaluate the test data, write the pictures and result.json, print the result, and return it.

        Args:
            model: the trained model.
            likelihood: False for a model that claims none, which is neither evaluated nor sampled.
            extra: more entries for result.json.
        """
        flags = self.settings
        result: dict[str, Any] = dict.fromkeys(("nll", "nll_stderr", "bits_per_dim"))
        result |= {
            "conditional": takes_context(model),
            "test_examples": len(self.test),
            "split": flags.split,
            "form": self.form,
        }
        result |= {"train_seconds": sum(run.train_seconds for run in self.runs), "steps": self.run.steps}
        self._draw(model, likelihood)
        if likelihood:
            result |= self._score(model)
        write_json(self._of_split("result", "json"), result | {"seed": flags.seed, "device": str(self.device)} | extra)
        print(f"Pictures, weights and results are in {self.path('')}{os.sep}")
        return result | extra

    def log_likelihood(self, model: nn.Module) -> LogLikelihood:
        """Evaluate the test data as the flags say. Under torchrun each process takes a part, and all get the whole."""
        samples, seed, check = self.settings.eval_samples, self.settings.seed, self.settings.check
        if ranks.count() == 1 or len(self.test) < ranks.count():
            return log_likelihood(model, self.test, samples, seed, check=check)
        rows = torch.arange(len(self.test))[ranks.share(len(self.test))]
        part = log_likelihood(model, self.test.select(rows), samples, seed * ranks.count() + ranks.index(), check=check)
        sizes = None if part.effective_sample_size is None else _joined(part.effective_sample_size)
        part = replace(part, values=_joined(part.values), effective_sample_size=sizes, data_digest=None)
        if part.dimensions is None:
            return part
        # Under a mask, the parts differ in how many values they observe.
        return replace(part, dimensions=sum(ranks.gathered(round(part.dimensions * len(rows)))) / len(self.test))

    def _of_split(self, stem: str, suffix: str) -> Path:
        """Return a path for a report, so that one on the validation data never replaces one on the test data."""
        return self.path(f"{stem}{'-valid' * (self.settings.split == 'valid')}.{suffix}")

    def _score(self, model: nn.Module) -> dict[str, Any]:
        start = time.monotonic()
        score = self.log_likelihood(model)
        print(f"{self.settings.split.capitalize()}, {self.form}: {score}")
        np.save(content := io.BytesIO(), score.values.numpy())
        write_atomically(self._of_split("scores", "npy"), content.getvalue())
        entries: dict[str, Any] = score.summary() | {"score_seconds": time.monotonic() - start}
        if self.data.levels is not None and score.bits_per_dim is not None:
            baseline = independent_pixels(self.data.train.subset(10_000), self.test, self.data.levels)
            print(f"Independent pixels: {baseline.nll:.2f} nats, {baseline.bits_per_dim:.4f} bits/dim")
            entries["independent_pixels_nll"] = baseline.nll
        if has_random_latents(model):
            samples = min(-(-self.settings.eval_samples // 16), 8)
            usage = latent_usage(model, self.test.subset(1000), samples, check=self.settings.check)
            entries |= {"kl": [layer.kl for layer in usage], "active_units": [layer.active_units for layer in usage]}
            kl, units = (" + ".join(f"{round(v, 2):g}" for v in entries[key]) for key in ("kl", "active_units"))
            print(f"Latents: {kl} nats in {units} active units")
        return entries

    def _draw(self, model: nn.Module, sample: bool) -> None:
        plot.curves(self.run.history, self.path("curves.png"))
        x, context = self.examples(model)
        with seeded(self.settings.seed, self.device):
            if offers(model, Reconstructs):
                plot.reconstructions(model, x, self.path("reconstructions.png"), context=context)
            if sample:
                rows = None if context is None else self._rows()
                plot.samples(model, self.path("samples.png"), context=rows, means=True)

    def _rows(self) -> Tensor:
        """Return labels for a row of 8 samples of each class, up to 20 classes."""
        return torch.arange(min(self.classes or 1, 20)).repeat_interleave(8)


def _optimizer(flags: Settings) -> OptimizerLike | None:
    if flags.optimizer == "soap":
        return partial(SOAP, weight_decay=flags.weight_decay)
    return partial(_adamw, flags.weight_decay) if flags.weight_decay else None


def _adamw(decay: float, parameters: list[Tensor]) -> torch.optim.Optimizer:
    """Like SOAP, it shrinks matrices and spares vectors."""
    matrices, vectors = ([item for item in parameters if (item.ndim > 1) == wanted] for wanted in (True, False))
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, weight_decay=decay, fused=can_fuse(parameters) or None)


def _joined(part: Tensor) -> Tensor:
    """Return the vectors of all processes, one after another."""
    return torch.cat([part.new_tensor(values) for values in ranks.gathered(part.tolist())])


def _with_levels(data: Data, settings: Settings) -> Data:
    levels = settings.levels
    if levels is None:
        grey = data.preprocessing["source"] in NAMES and data.shape[0] == 1
        return data.binarize() if grey and settings.binarize_grey else data
    return data.binarize() if levels == 2 else data.quantize(levels)


def restore(make_model: Callable[..., Model], folder: str | os.PathLike[str]) -> Model:
    """Rebuild the model of an example's run with the example's model function, and load its weights."""
    arguments = read_config(folder)["settings"].get("arguments")
    if arguments is None:
        raise ValueError(f"{folder} is not the run of an example. Build its model yourself and use lvm.load_weights.")
    model = make_model(**arguments)
    load_weights(model, folder)
    return model
