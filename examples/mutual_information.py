"""Two lower bounds on mutual information, trained on correlated Gaussians and plotted against the truth.

y = ρx + √(1 − ρ²) ε in 20 dimensions, with ρ stepped so that I(x; y) is 2, 4, 6, 8 and 10 nats (Poole et al., 2019).
"""

import math

import torch
from torch import nn

import lvm
from lvm.information import BarberAgakov, InfoNCE

DIMENSIONS, BATCH, STEPS = 20, 128, 200
TRUTHS = (2, 4, 6, 8, 10)


def pairs(nats: float) -> tuple[torch.Tensor, torch.Tensor]:
    noise = math.exp(-nats / DIMENSIONS)  # I = −10 ln(1 − ρ²)
    x = torch.randn(BATCH, DIMENSIONS)
    return x, math.sqrt(1 - noise**2) * x + noise * torch.randn_like(x)


def train(bound: nn.Module) -> torch.Tensor:
    """Return the estimate at each step, from a fresh batch and before the update, shaped (truths, steps)."""
    optimizer, estimates = torch.optim.Adam(bound.parameters(), 1e-2, fused=True), []
    for nats in TRUTHS:
        for _ in range(STEPS):
            estimate = bound(*pairs(nats)).mean()
            optimizer.zero_grad()
            (-estimate).backward()
            optimizer.step()
            estimates.append(estimate.item())
    return torch.tensor(estimates).reshape(len(TRUTHS), STEPS)


def main(settings: lvm.experiment.ToySettings) -> None:
    toy = lvm.experiment.Toy("mutual_information", settings)
    conditional = lvm.GaussianEncoder(nn.Linear(DIMENSIONS, 2 * DIMENSIONS))
    bounds = {
        "Barber-Agakov": BarberAgakov(conditional, lvm.StandardNormal(DIMENSIONS)),
        "InfoNCE": InfoNCE(*(lvm.nn.MLP(DIMENSIONS, [64], 32) for _ in "xy")),
    }
    figure, panels = lvm.plot.figure(2)
    result = {"truth": TRUTHS}
    for panel, (name, bound) in zip(panels, bounds.items(), strict=True):
        estimates = train(bound)
        result[name] = estimates[:, -50:].mean(1).tolist()
        print(
            f"{name:>14}:",
            ", ".join(f"{found:.2f} of {nats}" for found, nats in zip(result[name], TRUTHS, strict=True)),
        )
        panel.plot(estimates.flatten(), linewidth=0.6, label="estimate")
        panel.stairs(
            TRUTHS, range(0, STEPS * len(TRUTHS) + 1, STEPS), baseline=None, color="black", label="I(x; y)", zorder=3
        )
        panel.set(title=name, xlabel="step", ylabel="nats", ylim=(0, 11))
    panels[1].axhline(math.log(BATCH), color="C3", linestyle=":", label="ln(batch size)")
    panels[1].legend()
    toy.report(result, bounds=figure)


if __name__ == "__main__":
    lvm.experiment.launch(main, lvm.experiment.ToySettings)
