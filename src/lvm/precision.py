"""bfloat16 for the networks inside lvm's parts, and for nothing else: probability arithmetic in it costs whole nats."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


class _Scope(threading.local):
    def __init__(self) -> None:
        self.mixed = False


_scope = _Scope()


@contextmanager
def mixed_precision(enabled: bool = True) -> Iterator[None]:
    """Run the networks inside lvm's parts under bfloat16 autocast, for the block and in this thread only.

    Use it around an objective in place of ``torch.autocast``. Passes without gradients stay in float32.

    Example:
        >>> with mixed_precision(), network_precision(x := torch.ones(2, 2)):
        ...     (x @ x).dtype
        torch.bfloat16
    """
    previous, _scope.mixed = _scope.mixed, enabled
    try:
        yield
    finally:
        _scope.mixed = previous


def network_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Return the context in which a part runs its network on x. The part widens the output afterwards."""
    return torch.autocast(x.device.type, torch.bfloat16) if _scope.mixed and torch.is_grad_enabled() else nullcontext()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Run a block without autocast, and without the TF32 that cuDNN uses by default in place of float32."""
    with ExitStack() as stack:
        stack.enter_context(mixed_precision(False))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        cudnn: Any = torch.backends.cudnn
        for kernels in (cudnn.conv, cudnn.rnn) if device.type == "cuda" else ():
            stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
            kernels.fp32_precision = "ieee"
        yield
