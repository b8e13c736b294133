"""What every layer needs: modes, devices, dtypes and seeds that leave no trace, and the check of a count."""

import math
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def device_of(module: nn.Module) -> torch.device:
    """Return the device of a module's first tensor, or the CPU if it has none."""
    for tensor in chain(module.parameters(), module.buffers()):
        return tensor.device
    return torch.device("cpu")


class Composite(nn.Module):
    """A module whose parts can be swapped. One that is assigned from the CPU joins it on its accelerator."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module) and "_modules" in vars(self):
            device, tensors = device_of(self), chain(value.parameters(), value.buffers())
            if device.type not in ("cpu", "meta") and any(tensor.is_cpu for tensor in tensors):
                with torch.inference_mode(False):
                    value.to(device)
        super().__setattr__(name, value)


def dtype_of(module: nn.Module, default: torch.dtype | None = None) -> torch.dtype:
    """Return the dtype of a module's first floating-point tensor; if it has none, ``default`` or torch's default."""
    found = _first_dtype(module, "_parameters") or _first_dtype(module, "_buffers")
    return found or default or torch.get_default_dtype()


def _first_dtype(module: nn.Module, kind: str) -> torch.dtype | None:
    for _, tensor in getattr(module, kind).items():
        if tensor is not None and tensor.is_floating_point():
            return tensor.dtype
    for _, child in module._modules.items():
        if child is not None and (found := _first_dtype(child, kind)) is not None:
            return found
    return None


def modules_in(root: nn.Module) -> list[nn.Module]:
    """Return a module and all inside it, several times faster than ``modules()``, since every step asks."""
    if torch.compiler.is_compiling():
        return list(root.modules())
    found: list[Any] = [root]
    seen = {root, None}
    for module in found:
        if module._modules:
            for _, child in module._modules.items():
                if child not in seen:
                    seen.add(child)
                    found.append(child)
    return found


def wide_dtype_of(module: nn.Module) -> torch.dtype:
    """Return the dtype for a module's probability arithmetic: its own, but at least float32."""
    return torch.promote_types(dtype_of(module), torch.float32)


def widen(tensor: Tensor) -> Tensor:
    """Return the tensor in at least float32, as probability arithmetic needs."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.to(torch.float32)


def free_to_read(tensor: Tensor) -> bool:
    """Return whether branching on the tensor's values would neither stall a device nor break a compiled graph."""
    return not torch.compiler.is_compiling() and tensor.device.type == "cpu" and has_values(tensor)


def has_values(tensor: Tensor) -> bool:
    """Return whether the tensor's numbers can be read, unlike those of a meta, fake, traced or vmapped one."""
    if torch.compiler.is_compiling() or tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        return False
    return not torch._C._are_functorch_transforms_active()


def channels_last(x: Tensor) -> Tensor:
    """Return images in the layout in which convolutions need no reordering. ``vmap`` has no such layout."""
    vmapped = not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
    return x if vmapped else x.contiguous(memory_format=torch.channels_last)


def fast_exp(x: Tensor, factor: float = 1) -> Tensor:
    """Return exp(factor · x). On a CPU ``exp2`` takes half the time of ``exp``, and a tenth where it underflows."""
    return (x * (factor / math.log(2))).exp2_()


def log_sum_exp(x: Tensor, axis: int) -> Tensor:
    """Return ``x.logsumexp(axis)`` by `fast_exp`, which its gradient does not repeat."""
    top = x.detach().amax(axis, keepdim=True).nan_to_num(posinf=0.0, neginf=0.0)
    return fast_exp(x - top).sum(axis).log() + top.squeeze(axis)


def is_recomputing() -> bool:
    """Return whether a forward pass runs inside a backward pass, as activation checkpointing makes it."""
    return backward_pass() != -1


def backward_pass() -> int:
    """Return the number of the backward pass under way, or −1."""
    return -1 if torch.compiler.is_compiling() else torch._C._current_graph_task_id()


def nan_unless(valid: Tensor, scores: Tensor, message: str) -> Tensor:
    """Refuse the scores of examples that are not valid: by a ``ValueError`` where reading is free, and else by NaN."""
    if not free_to_read(valid):
        return scores.where(valid, torch.nan)
    if not valid.all():
        raise ValueError(message)
    return scores


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode for the block, then give each submodule the mode that it had."""
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    module.eval()
    try:
        with backward_in_eval_mode([submodule for submodule, _ in modes] if torch.is_grad_enabled() else ()):
            yield
    finally:
        for submodule, training in modes:
            submodule.training = training


@contextmanager
def backward_in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Do without cuDNN for the block if one of these is an RNN in eval mode, for which cuDNN has no backward pass."""
    if not any([isinstance(module, nn.RNNBase) and not module.training for module in modules]):  # noqa: C419  (for compile)
        yield
        return
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of one device for the block, then put their states back."""
    accelerated = device.type in ("cuda", "mps")
    with torch.random.fork_rng([device] if accelerated else [], device_type=device.type if accelerated else "cuda"):
        torch.default_generator.manual_seed(seed)
        if accelerated:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


@contextmanager
def private_noise(device: torch.device) -> Iterator[None]:
    """Put back after the block the generators of torch, NumPy and Python."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with seeded(0, device):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def check_counts(**counts: object) -> None:
    """Refuse, by its name, any of these that is not a whole number from 1 up."""
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, got {count!r}.")


def check_weights(**values: float) -> None:
    """Refuse, by its name, a weight or a rate that is negative or not finite."""
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number of at least 0, got {value}.")


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside a ``torch.compile`` wrapper, and any other as it is."""
    return getattr(module, "_orig_mod", module)


def plain_name(name: str) -> str:
    """Return a dotted name as it would be without ``torch.compile`` wrappers."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
