"""One way to read batches from a split, a tensor, a data set or a loader."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from lvm.protocols import BatchSource, levels_of, takes_context

Batch = tuple[Tensor, Tensor | None]
Examples = BatchSource | Tensor | np.ndarray | tuple[Tensor, Tensor] | Dataset | Iterable[Any]
"""A split, a tensor of examples, a pair (examples, contexts), a data set, or a loader of batches."""


def unpack(batch: Any) -> Batch:
    """Return x and y, or x and None, from a batch that is ``x``, ``(x,)`` or ``(x, y)``."""
    x, *rest = batch if isinstance(batch, tuple | list) else (batch,)
    if not isinstance(x, Tensor) or len(rest) > 1:
        came = f"{len(rest) + 1} items" if len(rest) > 1 else f"a {type(x).__name__}"
        raise TypeError(f"A batch must be a tensor x or a pair (x, y), got {came}.")
    return x, rest[0] if rest else None


class _Indexed:
    """Gives batches of a map-style data set."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: Tensor) -> Batch:
        if type(self.dataset) is TensorDataset:
            return unpack([tensor.index_select(0, indices.to(tensor.device)) for tensor in self.dataset.tensors])
        return unpack(default_collate([self.dataset[index] for index in indices.tolist()]))


def as_source(data: Examples) -> BatchSource | None:
    """Return the data as a source of batches by index, or None for a loader, which keeps its own order."""
    if isinstance(data, BatchSource):
        return data
    if isinstance(data, Tensor | np.ndarray):
        return _Indexed(TensorDataset(torch.as_tensor(data)))
    if isinstance(data, tuple) and all(isinstance(item, Tensor | np.ndarray) for item in data):
        if len({len(item) for item in data}) > 1:
            raise ValueError(f"Examples and contexts must be equally many, got {[len(item) for item in data]}.")
        return _Indexed(TensorDataset(*map(torch.as_tensor, data)))
    if isinstance(data, IterableDataset):
        raise TypeError("An IterableDataset gives single examples. Wrap it in a DataLoader to give batches.")
    if isinstance(data, Dataset):
        return _Indexed(data)
    if isinstance(data, Iterable) and not isinstance(data, str):
        return None
    hint = " Pass one of its splits, such as data.train." if hasattr(data, "train") else ""
    raise TypeError(f"Data must be a split, a tensor, a data set or a loader, got a {type(data).__name__}.{hint}")


def batches(data: Examples, size: int) -> Iterator[Batch]:
    """Yield every example once, in order, in batches of at most ``size``."""
    source = as_source(data)
    if source is not None:
        for start in range(0, len(source), size):
            yield source.batch(torch.arange(start, min(start + size, len(source))))
        return
    assert isinstance(data, Iterable)
    for x, y in map(unpack, data):
        for start in range(0, len(x), size):
            yield x[start : start + size], y[start : start + size] if isinstance(y, Tensor) else None


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Return data on a device. NumPy's usual float64 becomes float32 on MPS, which has no float64."""
    return (tensor.float() if device.type == "mps" and tensor.dtype == torch.float64 else tensor).to(device)


def for_model(model: Any, batch: Batch, device: torch.device) -> Batch:
    """Move a batch to the device. Its y is the context of a conditional model, and is dropped for any other."""
    x, y = batch
    if not takes_context(model):
        return moved(x, device), None
    if not isinstance(y, Tensor):
        raise ValueError(
            f"This {type(model).__name__} is conditional, but the data has no labels. Give batches of (x, context)."
        )
    return moved(x, device), moved(y, device)


def check_levels(model: Any, data: Examples) -> None:
    """Refuse a split whose number of levels is not the likelihood's, since its scores would be on another scale."""
    expected, came = levels_of(model), levels_of(data)
    if None not in (expected, came) and expected != came:
        convert = "data.binarize()" if expected == 2 else f"data.quantize({expected})"
        fix = f"Use {convert}, or a likelihood" if (came or 0) > (expected or 0) else "Use a likelihood"
        raise ValueError(f"The likelihood has {expected} levels, but the data has {came}. {fix} with {came} levels.")
