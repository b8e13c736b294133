"""Training curves."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from lvm.plot.canvas import Destination, figure, save

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def curves(history: Iterable[Mapping[str, Any]], path: Destination = None) -> "Figure":
    """Plot each metric against the step, training beside validation, from a run's ``history``."""
    series: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in history:
        for key, value in row.items():
            if key not in ("step", "epoch") and isinstance(value, int | float):
                split, name = key.split("/", 1) if key.startswith(("train/", "valid/")) else ("", key)
                series[name][split].append((row["step"], value))
    if not series:
        raise ValueError("The history has no metrics to plot.")
    page, panels = figure(len(series))
    for panel, (name, lines) in zip(panels, series.items(), strict=True):
        for split, points in lines.items():
            panel.plot(*zip(*points, strict=True), marker=".", label=split, color="C1" if split == "valid" else "C0")
        panel.set_title(name, parse_math=False)
        panel.set_xlabel("step")
        if any(lines):
            panel.legend()
    return save(page, path)
