"""Images that are too many to hold or to copy, and are computed when indexed."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

EAGER_VALUES = 2**28
"""A derived set of images with more values than this is lazy."""


class LazyImages:
    """Stands for a uint8 tensor shaped (N, C, H, W). Indexing it gives a tensor; ``images[:]`` gives all of it."""

    dtype = torch.uint8

    def __init__(self, shape: tuple[int, ...], fetch: Callable[[Tensor], Tensor]) -> None:
        self.shape, self.ndim = torch.Size(shape), len(shape)
        self._fetch, self._rows = fetch, torch.arange(shape[0])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Tensor:
        first, *rest = index if isinstance(index, tuple) else (index,)
        rows = self._rows[first]
        images = torch.empty((rows.numel(), *self.shape[1:]), dtype=self.dtype)
        for chunk in chunks(images.shape):
            images[chunk] = self._fetch(rows.reshape(-1)[chunk])
        return images.view(*rows.shape, *self.shape[1:])[*[slice(None)] * rows.ndim, *rest]

    def __repr__(self) -> str:
        return f"LazyImages{tuple(self.shape)}"


Images = Tensor | LazyImages


def chunks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Yield slices of the first axis that each hold few enough values to stay in the processor's cache."""
    step = max(1, 2**18 // prod(shape[1:]))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def take(images: Images, rows: Tensor) -> Images:
    """Return ``images[rows]``, without a copy if that would be large."""
    shape = (len(rows), *images.shape[1:])
    if isinstance(images, Tensor) and (prod(shape) <= EAGER_VALUES or images.dtype != torch.uint8):
        return images[rows]
    return LazyImages(shape, partial(_taken, images, rows))


def transform(images: Images, function: Callable[[Tensor, Tensor], Tensor]) -> Images:
    """Return ``function(images[rows], rows)`` for all rows, lazily if that is large. It must keep the shape."""
    result = LazyImages(images.shape, partial(_transformed, images, function))
    return result[:] if prod(result.shape) <= EAGER_VALUES else result


def _taken(images: Images, chosen: Tensor, rows: Tensor) -> Tensor:
    return images[chosen[rows]]


def _transformed(images: Images, function: Callable[[Tensor, Tensor], Tensor], rows: Tensor) -> Tensor:
    return function(images[rows], rows)
