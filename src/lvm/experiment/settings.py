"""The flags of the examples."""

import io
import linecache
import math
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import torch

from lvm import ranks
from lvm._torch import check_weights


@dataclass
class Settings:
    """The flags of every example that trains on images. An example adds its own, and its defaults, in a subclass."""

    default_steps: ClassVar[int] = 1000
    """How long to train if neither --epochs nor --steps is given, so that the time does not depend on the data."""
    binarize_grey: ClassVar[bool] = True
    """Whether the named grey sets are binarized if --levels is not given."""

    data: str = "fashion-mini"
    """A name (fashion-mini, sprites, mnist, fashion-mnist, cifar10, svhn, omniglot), or a path to your own."""
    size: tuple[int, int] | None = None
    """Crop and resize the images to this height and width."""
    layout: Literal["NCHW", "NHWC", "HWCN", "NL", "NLC", "NDHW", "raw"] | None = None
    """The axes of an array where they are ambiguous. raw keeps its shape and values."""
    white: float | None = None
    """The value that becomes level 255, where the range is ambiguous."""
    value_range: tuple[float, float] | None = None
    """The values that stand for black and white, such as -1 1. They are rounded to 256 levels."""
    labels: str | None = None
    """The column of a CSV file (a name, or a number from 0), or the array of a file, that holds the labels."""
    augment: str | None = None
    """Data augmentation: flip, crop or flip,crop, drawn anew for each training batch."""
    first: tuple[int, int] | None = None
    """The numbers of training and test examples to keep from the start, such as 10000 1000 of cifar10."""
    levels: int | None = None
    """Values that a pixel can take; 2 binarizes. Your data keeps its own; most examples binarize named grey sets."""
    out: Path | None = None
    """The run folder. By default one under runs/, named after the example and the run's identity."""
    epochs: int | None = None
    """The number of passes over the data."""
    steps: int | None = None
    """The number of updates."""
    batch_size: int = 100
    """Examples in an update, over all processes."""
    lr: float = 2e-3
    """The learning rate, with cosine decay to 0."""
    optimizer: Literal["adam", "soap"] = "adam"
    """SOAP's updates cost more and go much further. It likes a larger batch, and a learning rate near 0.01."""
    weight_decay: float = 0.0
    """Decoupled weight decay, as in AdamW: each update shrinks the weight matrices by this times the learning rate."""
    clip: float | None = None
    """Gradient clipping: the largest norm of the gradient."""
    skip_above: float | None = None
    """Skip an update whose gradient has a larger norm than this."""
    average: float | None = None
    """Validate and keep an exponential moving average (EMA) of the weights with this decay, such as 0.999."""
    seed: int = 0
    """Fixes the initial weights, the order of the data and the noise of training."""
    device: str = "auto"
    """cpu, cuda, cuda:1 or mps. By default CUDA, else MPS, else the CPU."""
    accumulate: int = 1
    """Gradient accumulation: micro-batches in each batch, to save memory."""
    fast: bool = False
    """Turn on --bf16 and --compile, each on the devices where it pays in a long run."""
    bf16: bool = False
    """Mixed precision: train the networks in bfloat16. Probabilities and all evaluation stay float32."""
    compile: bool = False
    """Train through torch.compile."""
    cuda_graphs: bool = False
    """Compile, and replay each step's passes as CUDA graphs."""
    tensorboard: bool = False
    """Also write the log for TensorBoard, inside the run folder."""
    valid_size: int | None = 1000
    """Validation examples that choose the best weights. None takes all."""
    valid_every: int | None = None
    """Validate after this many updates, in place of after each epoch."""
    split: Literal["test", "valid"] = "test"
    """The split of the final report. Compare recipes on valid, then rerun the best with test, which trains no more."""
    eval_size: int | None = None
    """The number of examples to evaluate, chosen at random but always the same. None takes all."""
    eval_samples: int = 1000
    """Importance samples for each evaluated example, where the model has latents."""
    resume_anyway: bool = False
    """Resume from --out even though the data, the model or the settings have changed."""
    restart: bool = False
    """Start over in a used folder. Its old run moves to a subfolder."""
    check: bool = True
    """Test parts of your own by their behaviour, and refuse impossible results."""

    def __post_init__(self) -> None:
        for name in ("epochs", "steps", "batch_size", "accumulate", "valid_size", "eval_size", "eval_samples"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise ValueError(f"--{name.replace('_', '-')} must be at least 1, got {count}.")
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"--seed must be from 0 to {2**32 - 1}, got {self.seed}.")
        check_weights(**{"--weight-decay": self.weight_decay})
        if self.size is not None and not (min(self.size) >= 1 and math.prod(self.size) <= 2048**2):
            raise ValueError(f"--size takes sides from 1 up, and at most 2048 × 2048 pixels in all, got {self.size}.")


Flags = TypeVar("Flags")


def launch(main: Callable[[Flags], object], flags: type[Flags]) -> None:
    """Fill a dataclass from the command line, and call ``main`` with it. Under torchrun, one process prints.

    A bad flag, and a refusal by lvm or the script, end it with a message alone. Any other error keeps its traceback.
    """
    settings = None
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":  # cp1252 has no β, for one
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with ExitStack() as stack:
            torch.set_flush_denormal(True)  # the gradients of saturated pixels underflow, which is slow on a CPU
            stack.callback(torch.set_flush_denormal, False)
            if ranks.local_rank() is not None and int(os.environ["RANK"]) > 0:  # an error still shows, after the block
                nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
                stack.enter_context(redirect_stdout(nowhere))
                stack.enter_context(redirect_stderr(nowhere))
            main(settings := _parsed(flags, sys.modules[main.__module__].__doc__))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        raised = linecache.getline(frame.f_code.co_filename, line).lstrip().startswith("raise ")
        if raised and str(frame.f_globals.get("__name__")).partition(".")[0] in ("lvm", main.__module__):
            raise SystemExit(f"error: {_with_flags(str(error))}") from error
        if suspects := ", ".join(_too_small(settings)):
            raise SystemExit(f"error: {suspects} is too small ({type(error).__name__}: {error}).") from error
        raise


def _too_small(settings: object) -> Iterator[str]:
    """Yield the flags that were given a negative number, or a count of 0, in place of a positive default."""
    for name, value in getattr(settings, "__dict__", {}).items():
        default: Any = getattr(type(settings), name, None)
        numbers = isinstance(default, int | float) and isinstance(value, int | float) and not isinstance(value, bool)
        if numbers and (value < 0 <= default or (value == 0 < default and isinstance(default, int))):
            yield f"--{name.replace('_', '-')} {value}"


def _parsed(flags: type[Flags], description: str | None) -> Flags:
    import tyro

    with redirect_stderr(shown := io.StringIO()):
        try:
            return tyro.cli(flags, description=description)
        except SystemExit as error:
            if not error.code:  # --help
                raise
    words = re.sub(r"\x1b\[[\d;]*m|[─-╿]", " ", shown.getvalue()).split()  # tyro draws a box around its message
    raise SystemExit(f"error: {' '.join(words)}")


def _with_flags(message: str) -> str:
    """Spell the arguments of ``fit`` as their flags."""
    for argument, flag in {"restart=True": "--restart", "resume_anyway=True": "--resume-anyway"}.items():
        message = message.replace(argument, flag)
    return message.replace("pass check=False", "pass --no-check")
