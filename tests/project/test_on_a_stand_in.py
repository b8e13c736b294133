"""The manual's pages and the examples run on a stand-in device, which computes real values and refuses mixed devices.

The pages get MPS, which has no float64, and the examples CUDA. LVM_STAND_IN=cuda or mps gives both that one.
An example that never calls `fit` stays on the CPU, and is left out.
"""

import dataclasses
import importlib
import os

import numpy as np
import pytest
from commands import ROOT
from PIL import Image
from project.test_docs import RUNNABLE, run_page
from stand_in import stand_in

import lvm
from lvm.training import fitting, options

EXAMPLES = sorted(path.stem for path in ROOT.glob("examples/*.py") if "fit(" in path.read_text("utf-8"))
BRIEF = {"steps": 2, "batch_size": 4, "eval_size": 2, "valid_size": 2, "eval_samples": 2, "prior_steps": 2}
BRIEF |= {"channels": 8, "width": 8, "size": None}


def from_two_samples(model, data, samples=None, *args, **options):
    return lvm.evaluation.log_likelihood(model, data, 2, *args, **options)


@pytest.fixture(autouse=True)
def brief(monkeypatch, tmp_path):
    """`fit` picks the device by itself, and stops after two steps. Curves are drawn from plain numbers, and slowly."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fitting, "default_device", options.default_device)
    monkeypatch.setattr(lvm.training.trainer.Trainer, "_end", lambda *_: 2)
    monkeypatch.setattr(lvm, "log_likelihood", from_two_samples)
    monkeypatch.setattr(lvm.plot, "curves", lambda *_, **__: Image.new("L", (1, 1)))


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_page_runs(page, monkeypatch):
    with stand_in(os.environ.get("LVM_STAND_IN", "mps")):
        run_page(page, monkeypatch)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path):
    example = importlib.import_module(name)
    kind = getattr(example, "Settings", lvm.experiment.ToySettings)
    flags = {field.name: BRIEF[field.name] for field in dataclasses.fields(kind) if field.name in BRIEF}
    if isinstance(widths := getattr(kind, "channels", None), tuple):
        flags["channels"] = (BRIEF["channels"],) * len(widths)
    if issubclass(kind, lvm.experiment.Settings):
        x, y = np.random.default_rng(0).integers(256, size=(240, 8, 8), dtype=np.uint8), np.arange(240) % 3
        np.savez(tmp_path / "images.npz", x_train=x[:220], y_train=y[:220], x_test=x[220:], y_test=y[220:])
        flags |= {"data": str(tmp_path / "images.npz"), "levels": 2 if kind.binarize_grey else None}
    with stand_in(os.environ.get("LVM_STAND_IN", "cuda")) as device:
        example.main(kind(out=tmp_path / "run", **flags))
    assert (tmp_path / "run" / "result.json").exists()
    assert device.waits["to the device"]
