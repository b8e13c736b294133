"""Small models and objectives for the tests of training."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

import lvm
from lvm.protocols import Estimate
from lvm.training import fit

X = torch.arange(120.0).reshape(40, 3).sin()
PIXELS = (torch.arange(40 * 16.0).reshape(40, 1, 4, 4).sin() > 0).to(torch.uint8)


class Denoise(nn.Module):
    """Has all that a resume could lose: noise, dropout, running statistics, and counters in and outside buffers."""

    def __init__(self, model=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.model = model or nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3))
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))
        self.noise = 0.5
        self._calls, self._faults = 0, {}

    def forward(self, x, context=None):
        self._calls += self.training
        x = self._faults.get(self._calls * self.training, lambda x: x)(x)
        error = (self.model(x + self.noise * torch.randn_like(x)) - x).square().flatten(1).sum(1)
        return Estimate(error.mean(), -error.detach(), {"error": error.mean().detach(), "one": torch.tensor(1.0)})

    def advance(self):
        self.updates += 1
        self.noise *= 0.99

    def at(self, calls, fault):
        """Pass the batch of these training calls, counted from 1, through a function."""
        self._faults |= dict.fromkeys(calls, fault)
        return self


class Location(nn.Module):
    """The squared distance of the data from one learned number, which starts at 0.

    The folder format-1 records the source of these methods, so they must stay as they are.
    """

    def __init__(self):
        super().__init__()
        self.model = nn.ParameterDict({"loc": torch.zeros(())})

    def forward(self, x, context=None):
        error = (x - self.model["loc"]).square().sum(1)
        return Estimate(error.mean(), -error.detach(), {"x": x.mean()})


class Augmented(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + torch.rand(()) + random.random() + float(np.random.rand())


def vae(prior=None, likelihood=None, seed=0):
    torch.manual_seed(seed)
    return lvm.VAE(
        lvm.GaussianEncoder(lvm.nn.MLP((1, 4, 4), [8], 4)),
        lvm.Decoder(lvm.nn.MLP(2, [8], (1, 4, 4)), likelihood or lvm.likelihoods.Bernoulli()),
        prior or lvm.StandardNormal(2),
    )


def train(objective, data=X, valid=None, **options):
    """Fit for 3 epochs of 8 steps, unless told otherwise."""
    return fit(objective, data, valid, **{"epochs": 3, "batch_size": 5, "device": "cpu", "progress": False} | options)


def interrupt(x):
    raise KeyboardInterrupt


def poison(x):
    return x * torch.nan


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lvm-lock"}
