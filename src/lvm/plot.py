"""Pictures of samples, latents and training curves.

Each function returns its picture (a Pillow image or a Matplotlib figure), and also saves it if given a path. Images may
be grey or colour; other channels lie side by side, and a vector is drawn as a strip.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lvm.functional import repeat_batch
from lvm.protocols import levels_of
from lvm.runtime import device_of, evaluating

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from PIL.Image import Image

__all__ = ["curves", "figure", "grid", "interpolations", "reconstructions", "samples", "save", "traversals"]

Destination = str | Path | None
_GAP = 2
_GAP_SHADE = 96


def save(picture: Any, path: Destination) -> Any:
    """Write an image or a figure to a path, if there is one, and return it."""
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        (picture.savefig if hasattr(picture, "savefig") else picture.save)(path)
    return picture


def figure(panels: int = 1, columns: int = 3) -> tuple["Figure", list["Axes"]]:
    """Return a figure and its panels. It does not go through pyplot, so it needs no screen and leaves no state."""
    from matplotlib.figure import Figure

    columns = min(columns, panels)
    rows = -(-panels // columns)
    page = Figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
    return page, [page.add_subplot(rows, columns, number + 1) for number in range(panels)]


def grid(images: Tensor, path: Destination = None, *, levels: int | None = None, columns: int = 8) -> "Image":
    """Lay a batch out in rows. Small images are enlarged by repeating pixels.

    Args:
        images: (N, C, H, W), (N, H, W) or (N, D).
        path: where to save the picture.
        levels: 0 is black and levels − 1 is white. With None, the batch's own range is stretched.
        columns: images in a row.
    """
    import PIL.Image

    if images.ndim not in (2, 3, 4) or images.numel() == 0:
        raise ValueError(f"Expected a batch shaped (N, C, H, W), (N, H, W) or (N, D), got {tuple(images.shape)}.")
    x = images.detach().cpu().double()
    x = x.reshape(len(x), *[1] * (4 - x.ndim), *x.shape[1:])
    if x.shape[1] not in (1, 3):
        x = torch.cat(x.split(1, 1), 3)
    low, high = (x.min().item(), x.max().item()) if levels is None else (0, levels - 1)
    x = ((x - low) * 255 / ((high - low) or 1)).round().clamp(0, 255).byte()
    zoom = max(1, 64 // max(x.shape[2:]))
    x = x.repeat_interleave(zoom if images.ndim > 2 else max(zoom, 8), 2).repeat_interleave(zoom, 3)
    columns = min(columns, len(x))
    x = torch.nn.functional.pad(x, (0, _GAP, 0, _GAP, 0, 0, 0, -len(x) % columns), value=_GAP_SHADE)
    sheet = x.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)[:-_GAP, :-_GAP]
    return save(PIL.Image.fromarray(sheet.squeeze(2).numpy()), path)


def _on_device(model: Any, *tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.to(device_of(model)) for tensor in tensors]


@torch.no_grad()
def samples(
    model: Any, path: Destination = None, n: int = 64, *, context: Tensor | None = None, columns: int = 8
) -> "Image":
    """Draw n samples from a model, or one for each row of a context."""
    with evaluating(model):
        images = (
            model.sample(n) if context is None else model.sample(len(context), context=_on_device(model, context)[0])
        )
    return grid(images, path, levels=levels_of(model), columns=columns)


def reconstructions(
    model: Any, x: Tensor, path: Destination = None, *, context: Tensor | None = None, columns: int = 8
) -> "Image":
    """Show each row of examples above the row of its reconstructions."""
    x, context = _on_device(model, x, context)
    columns = min(columns, len(x))
    pairs = torch.stack([x.float(), model.reconstruct(x, context=context).float()])
    pairs = torch.cat([pairs, pairs.new_zeros(2, -len(x) % columns, *x.shape[1:])], 1)
    rows = pairs.unflatten(1, (-1, columns)).transpose(0, 1).flatten(0, 2)
    return grid(rows, path, levels=levels_of(model), columns=columns)


def interpolations(
    model: Any, start: Tensor, end: Tensor, path: Destination = None, steps: int = 10, *, context: Tensor | None = None
) -> "Image":
    """Decode the straight line between the latents of each pair of examples, a pair in each row, under one context."""
    if start.shape != end.shape:
        raise ValueError(f"start and end must have one shape, got {tuple(start.shape)} and {tuple(end.shape)}.")
    start, end, context = _on_device(model, start, end, context)
    first, last = model.embed(start, context), model.embed(end, context)
    line = torch.stack([first.lerp(last, share) for share in torch.linspace(0, 1, steps).tolist()], 1)
    context = None if context is None else context.repeat_interleave(steps, 0)
    return grid(model.render(line.flatten(0, 1), context), path, levels=levels_of(model), columns=steps)


def traversals(
    model: Any,
    x: Tensor,
    path: Destination = None,
    dimensions: Iterable[int] | None = None,
    *,
    span: float = 2.5,
    steps: int = 9,
    context: Tensor | None = None,
) -> "Image":
    """Move one latent dimension in each row from −span to span, holding the others where x puts them.

    Args:
        model: a model with latents.
        x: a batch, of which the first example is used.
        path: where to save the picture.
        dimensions: indices into the flattened latent; the first 10 by default.
        span: how far to go on each side of 0.
        steps: pictures in a row.
        context: that of x.
    """
    x, context = _on_device(model, x[:1], None if context is None else context[:1])
    z = model.embed(x, context)
    chosen = list(range(min(z.numel(), 10)) if dimensions is None else dimensions)
    moved = z.flatten().repeat(len(chosen), steps, 1)
    for row, dimension in enumerate(chosen):
        moved[row, :, dimension] = torch.linspace(-span, span, steps)
    context = None if context is None else repeat_batch(context, len(chosen) * steps)
    return grid(model.render(moved.reshape(-1, *z.shape[1:]), context), path, levels=levels_of(model), columns=steps)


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
