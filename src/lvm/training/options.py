"""The choices that ``fit`` takes, with their defaults and their checks: device, optimizer and numbers."""

from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lvm import ranks
from lvm._torch import check_counts, check_weights, device_of
from lvm.runs.recipe import IMPLEMENTATION

OptimizerLike = Optimizer | Callable[[list[Tensor]], Optimizer]


def count_devices() -> dict[str, int]:
    """Return how many devices of each kind this process can use, the fastest kind first."""
    return {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available() and ranks.local_rank() is None),
        "cpu": 1,
    }


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """Return the named device, having checked that it is there. For None or "auto": CUDA, else MPS, else the CPU.

    Under ``torchrun``, each process gets the GPU of its local rank, and MPS is not on offer.
    """
    local, counts = ranks.local_rank(), count_devices()
    present = [kind for kind, number in counts.items() if number]
    kind, _, index = (present[0] if name in (None, "auto") else str(name)).partition(":")
    if kind == "cuda" and kind in present and not index:
        own = local is None or counts["cuda"] == 1  # a scheduler may show each process only its own GPU
        index = str(torch.cuda.current_device() if own else local)
    if kind not in present or (index and not (index.isdigit() and int(index) < counts[kind])):
        listed = ", ".join(f"{counts[kind]} × {kind}" for kind in present)
        raise ValueError(f"The device {kind}{':' * bool(index)}{index} is not available. This machine has {listed}.")
    return torch.device(kind, int(index)) if kind == "cuda" else torch.device(kind)


def default_device(objective: nn.Module) -> torch.device:
    """Return the accelerator that the objective is on, or else the best device that can hold it."""
    present = device_of(objective)
    if present.type != "cpu" and ranks.local_rank() is None:
        return present
    best = pick_device()
    return torch.device("cpu") if best.type == "mps" and _float64_in(objective) else best


def move(objective: nn.Module, device: torch.device) -> None:
    """Put an objective on a device, unless that cannot hold it."""
    if device.type == "mps" and (name := _float64_in(objective)):
        raise ValueError(f'{name} is float64, which MPS lacks. Use model.float(), or device="cpu".')
    objective.to(device)


def _float64_in(module: nn.Module) -> str | None:
    tensors = chain(module.named_parameters(), module.named_buffers())
    return next((name for name, tensor in tensors if tensor.dtype == torch.float64), None)


def what_pays(device: torch.device) -> dict[str, bool]:
    """Return ``bf16`` where the hardware multiplies it, since emulation is far slower, and ``compile`` but for MPS."""
    if device.type == "cuda":
        return {"bf16": torch.cuda.get_device_capability(device) >= (8, 0), "compile": True}
    return {"bf16": device.type == "cpu" and torch.cpu._is_avx512_bf16_supported(), "compile": device.type == "cpu"}


def make_optimizer(
    objective: nn.Module, given: OptimizerLike | None, lr: float | None, rates: Mapping[nn.Module, float] | None = None
) -> Optimizer:
    """Return Adam, the given optimizer, or what a given function makes. ``rates`` replace ``lr`` for some parts."""
    check_weights(lr=lr or 0)
    parameters: list[Tensor] = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError(f"This {type(objective).__name__} has no parameters to train.")
    if any(parameter.dtype == torch.float16 for parameter in parameters):
        raise ValueError(
            "The model has float16 weights, in which gradients and an optimizer's moments underflow, so it would learn "
            "garbage. Train model.float(), with bf16=True for speed, and cast it afterwards."
        )
    if given is None:
        given = torch.optim.Adam(parameters, 1e-3, fused=can_fuse(parameters) or None)
    optimizer = given if isinstance(given, Optimizer) else given(parameters)
    known = set(objective.parameters())
    if not all(parameter in known for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError("The optimizer has parameters that the objective lacks. Build it from objective.parameters().")
    if any(_left_behind(parameter, state) for parameter, state in optimizer.state.items()):
        optimizer.load_state_dict(optimizer.state_dict())  # which puts each state beside its parameter
    if lr is not None:
        if len({float(group["lr"]) for group in optimizer.param_groups}) > 1:
            raise ValueError("The optimizer's groups have different learning rates, so lr= is ambiguous. Leave it out.")
        for group in optimizer.param_groups:
            group["lr"] = lr
    if rates:
        _split_groups(optimizer, rates, known)
    return optimizer


def _split_groups(optimizer: Optimizer, rates: Mapping[nn.Module, float], known: set[nn.Parameter]) -> None:
    """Move these parts to groups of their own. The rest come first, since the log shows the first group's rate."""
    own: dict[nn.Parameter, float] = {}
    for part in sorted(rates, key=lambda part: -len(list(part.modules()))):  # a part inside another has the last word
        check_weights(**{f"The learning rate of the {type(part).__name__}": rates[part]})
        own |= dict.fromkeys(part.parameters(), rates[part])
    if not own.keys() <= known:
        raise ValueError("rates names a part that the objective lacks. Pass modules of its model.")
    groups, optimizer.param_groups = optimizer.param_groups, []
    for rate in (None, *dict.fromkeys(rates.values())):
        for group in groups:
            if chosen := [index for index, item in enumerate(group["params"]) if own.get(item) == rate]:
                members = {key: [group[key][i] for i in chosen] for key in ("params", "param_names") if key in group}
                optimizer.add_param_group(group | members | ({} if rate is None else {"lr": rate}))


def load_optimizer(optimizer: Optimizer, saved: dict[str, Any], kept: Collection[str]) -> None:
    """Load an optimizer's state. It keeps its kernels, which depend on the device, and the settings in ``kept``."""
    groups = optimizer.state_dict()["param_groups"]
    for group, old in zip(groups, saved["param_groups"], strict=True):
        group.update({name: value for name, value in old.items() if name not in {*IMPLEMENTATION, *kept}})
    optimizer.load_state_dict({**saved, "param_groups": groups})
    # Files hold row-major tensors, but a fused kernel pairs a moment with its parameter by place in memory.
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.ndim > 1 and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _left_behind(parameter: Tensor, state: Any) -> bool:
    """An optimizer may have made its state before the model moved, as Adagrad does. A step count may stay behind."""
    values = [value for name, value in state.items() if name != "step"] if isinstance(state, dict) else []
    return any(isinstance(value, Tensor) and value.device != parameter.device for value in values)


def can_fuse(parameters: list[Tensor]) -> bool:
    """Return whether fused Adam takes them. It walks memory in order, so a tensor must have no gaps."""
    return all(item.is_floating_point() and torch.empty_like(item).stride() == item.stride() for item in parameters)


def check_numbers(average: float | None, norms: dict[str, Any], **counts: int | None) -> None:
    """Refuse a number that is out of its range, by name."""
    check_counts(**{name: count for name, count in counts.items() if count is not None})
    for name, norm in norms.items():
        if norm is not None and not norm > 0:
            raise ValueError(f"{name} must be a norm above 0, or None, got {norm!r}.")
    if average is not None and not 0 < average < 1:
        raise ValueError(f"average must be a decay between 0 and 1, such as 0.999, or None, got {average!r}.")
