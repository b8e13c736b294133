"""Batches and noise as functions of (seed, epoch, position), so that a resumed run gets the very same ones."""

import hashlib
import math
import random
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, TensorDataset

from lvm.batching import Batch, Examples, as_source, batches, check_levels, for_model, unpack
from lvm.distributions import check_pixels
from lvm.protocols import levels_of
from lvm.runtime import seeded
from lvm.training.files import raw_bytes

CPU = torch.device("cpu")
FINGERPRINTED = 10_000
"""How many examples stand for data that has to be loaded to be read."""


def reseed(device: torch.device, *key: int | str) -> int:
    """Seed the global generators of torch, NumPy and Python from a key, and return the seed."""
    seed = int.from_bytes(hashlib.sha256("/".join(map(str, key)).encode()).digest()[:7], "little")
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    return seed


@contextmanager
def private_noise(device: torch.device) -> Iterator[None]:
    """Put back after the block every generator that ``reseed`` sets."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with seeded(0, device):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Feed:
    """Gives a model its training or validation data. It reseeds the global generators."""

    def __init__(self, data: Examples, model: nn.Module, batch_size: int, seed: int, device: torch.device) -> None:
        self.data: Any = data
        self.model, self.batch_size, self.seed, self.device = model, batch_size, seed, device
        self.source = as_source(data)
        self.levels, self.checked = levels_of(model), False
        check_levels(model, data)
        if isinstance(data, Iterator):
            raise TypeError(f"fit reads data many times, but a {type(data).__name__} runs once. Give a loader or list.")
        if self.length(1) == 0:
            raise ValueError("fit was given data with no examples.")

    def length(self, limit: int | None) -> int:
        """Return the batches in an epoch. A stream is counted, but not far past ``limit``, since it may be endless."""
        if self.source is not None:
            return math.ceil(len(self.source) / self.batch_size)
        if isinstance(self.data, Sized) and not isinstance(getattr(self.data, "dataset", None), IterableDataset):
            return len(self.data)
        return sum(1 for _ in islice(self._loaded(self.seed, 0), None if limit is None else limit + 1))

    def epoch(self, epoch: int, start: int) -> Iterator[Batch]:
        """Yield an epoch's shuffled batches from a position on, with the generators seeded for each one's step."""
        if self.source is None:
            yield from map(self._prepared, islice(self._loaded(self.seed, epoch), start, None))
            raise ValueError("The loader ended early. It must give equally many batches in each epoch.")
        generator = torch.Generator().manual_seed(reseed(self.device, self.seed, epoch))
        order = torch.randperm(len(self.source), generator=generator, device=CPU)
        for position in count(start):
            reseed(self.device, self.seed, epoch, position)
            yield self._prepared(self.source.batch(order[position * self.batch_size :][: self.batch_size]))

    def fixed(self) -> Iterator[Batch]:
        """Yield every example once, with the same noise on each call."""
        reseed(self.device, "valid")
        yield from map(self._prepared, batches(self.data if self.source else self._loaded("valid", 0), self.batch_size))
        self.checked = True

    def record(self) -> dict[str, Any]:
        """Return the size, levels and fingerprint of the data."""
        fingerprint = getattr(self.data, "fingerprint", None)
        if not isinstance(fingerprint, str):
            repeatable = self._digest(1) == self._digest(1)  # not so if the data has a generator of its own
            fingerprint = self._digest(FINGERPRINTED) if repeatable else "unrepeatable"
        sized = self.source or getattr(self.data, "dataset", None)
        return {
            "examples": len(sized) if isinstance(sized, Sized) else None,
            "batch_size": self.batch_size if self.source else getattr(self.data, "batch_size", None),
            "levels": levels_of(self.data),
            "fingerprint": fingerprint,
        }

    def _digest(self, limit: int) -> str:
        whole = limit > 1 and isinstance(self.data, Tensor | np.ndarray | tuple | list | TensorDataset)
        reseed(self.device, "fingerprint")
        if self.source is None:
            stream = self._loaded("fingerprint", 0)
        else:
            stride = 1 if whole else math.ceil(len(self.source) / limit)
            stream = map(self.source.batch, torch.arange(0, len(self.source), stride).split(256))
        digest, seen = hashlib.sha256(), 0
        for batch in stream:
            for tensor in for_model(self.model, batch, CPU):
                if tensor is not None:
                    digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
                    digest.update(raw_bytes(tensor))
            seen += len(batch[0])
            if seen >= limit and not whole:
                break
        return digest.hexdigest()

    def _loaded(self, seed: int | str, epoch: int) -> Iterator[Batch]:
        """Yield a loader's batches in the order that it has for this seed and epoch."""
        epoch_seed = reseed(self.device, seed, epoch)
        inner = getattr(getattr(self.data, "batch_sampler", None), "sampler", None)
        for owner in (self.data, getattr(self.data, "sampler", None), inner):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                generator.manual_seed(epoch_seed)
            if owner is not None and hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        loader = iter(self.data)
        for position in count():
            reseed(self.device, seed, epoch, position)
            if (batch := next(loader, None)) is None:
                return
            yield unpack(batch)

    def _prepared(self, batch: Batch) -> Batch:
        x, context = for_model(self.model, batch, batch[0].device)
        # On a CPU the likelihood checks. Reading a batch that is on the device already stalls it, so do that only once.
        if self.levels is not None and self.device.type != "cpu" and (x.is_cpu or not self.checked):
            check_pixels(x, self.levels)
        return self._moved(x), None if context is None else self._moved(context)

    def _moved(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda" and tensor.is_cpu:  # a copy from pageable memory would wait for the device
            return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)
