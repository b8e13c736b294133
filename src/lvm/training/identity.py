"""What makes two runs the same run: a flat description of the data, the model, the objective and the settings."""

import argparse
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.optim import Optimizer

from lvm.training.files import raw_bytes
from lvm.training.weights import plain_name

IMPLEMENTATION = frozenset({"params", "param_names", "fused", "foreach", "capturable", "differentiable"})
"""The entries of an optimizer's groups that are not settings."""

_LIBRARIES = frozenset({"lvm", "torch", "torchvision", "numpy", *sys.stdlib_module_names})
_RECORDS = (argparse.Namespace, SimpleNamespace, Distribution, Transform)

# For each object that has been trained, the entries that training changed, as they were before (None if absent).
_UNTRAINED: WeakKeyDictionary[Any, dict[str, str | None]] = WeakKeyDictionary()


class Identity:
    """Describes named objects by short texts, under keys such as "model.prior.scale".

    A user's function is described by its bytecode, which is the code that runs whatever has happened to its file,
    and which lambdas and notebook cells have too. Its source text serves to compare across versions of Python.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self.roots = roots
        description = _Description(roots)
        self.sources, self._start = description.sources, description.entries
        entries: dict[str, str | None] = dict(self._start)
        for root in roots.values():
            if _trainable(root):
                entries |= _UNTRAINED.get(root, {})
        self.entries = {key: text for key, text in sorted(entries.items()) if text is not None}
        self.id = _digest(json.dumps(self.entries))[:8]

    def discount_changes(self) -> None:
        """Keep what has changed since this identity was taken out of later identities of the same objects."""
        now = _Description({name: root for name, root in self.roots.items() if _trainable(root)}).entries
        for key in now.keys() | self._start.keys():
            root = self.roots[re.split(r"\W", key)[0]]
            if _trainable(root) and now.get(key) != self._start.get(key):
                _UNTRAINED.setdefault(root, {}).setdefault(key, self._start.get(key))

    def differences(self, config: dict[str, Any], versions: dict[str, str], changing: set[str]) -> dict[str, str]:
        """Return, by key, how this identity differs from a run's. Training was seen to change the keys ``changing``."""
        old, new = config["identity"], self.entries
        if config["versions"]["python"] != versions["python"]:
            old, new = old | config["sources"], new | self.sources
        upgraded = any(config["versions"][name] != versions[name] for name in ("lvm", "torch"))
        found = {}
        for key in sorted(old.keys() | new.keys()):
            before, after = old.get(key), new.get(key)
            scratch = key in changing and before in (None, "None", "0", "False")  # a cache or a counter
            added = upgraded and None in (before, after) and key.startswith(("model.", "objective.", "optimizer"))
            if before != after and not scratch and not added:
                edited = key in self.sources and before is not None
                found[key] = (
                    f"{key} was edited" if edited else f"{key} was {before or 'absent'}, is {after or 'absent'}"
                )
        return found


def key_of(name: str) -> str:
    """Return the key of a submodule or tensor of the objective, from its dotted name."""
    name = plain_name(name)
    return name if name.partition(".")[0] == "model" else f"objective.{name}".rstrip(".")


def attributes_of(owner: Any) -> dict[str, Any]:
    """Return an object's public attributes, without its mode and its device."""
    slots = {name: getattr(owner, name, None) for name in getattr(type(owner), "__slots__", ())}
    found = slots | getattr(owner, "__dict__", {})
    return {name: value for name, value in found.items() if name[0] != "_" and name not in ("training", "device")}


def constants_of(state: Mapping[str, Any]) -> dict[str, str]:
    """Return the tensors that are filled with one number, and so are not random, by key."""
    tensors = {
        key_of(name): item.flatten() for name, item in state.items() if isinstance(item, Tensor) and item.numel()
    }
    return {key: repr(flat[0].item()) for key, flat in tensors.items() if (flat == flat[0]).all()}


class _Description:
    def __init__(self, roots: dict[str, Any]) -> None:
        self.entries: dict[str, str] = {}
        self.sources: dict[str, str] = {}
        self.seen: dict[int, tuple[str, Any]] = {}  # holds each object, so that no other gets its id
        for name, root in roots.items():
            self.add(name, root)

    def add(self, key: str, value: Any, named: frozenset[str] = frozenset()) -> None:
        """Describe a value. Of a record that a function reads from outside, only the fields ``named`` in it count."""
        if isinstance(value, nn.Module):
            value = getattr(value, "_orig_mod", value)
        if (text := _plain(value)) is not None:
            self.entries[key] = text if len(text) <= 80 else f"{text[:60]}… {_digest(text)}"
        elif isinstance(value, Tensor | np.ndarray):
            self.entries[key] = _array(value)
        elif id(value) in self.seen:
            self.entries[key] = (
                _name(value) if callable(value) and not _trainable(value) else f"= {self.seen[id(value)][0]}"
            )
        elif isinstance(value, ModuleType):
            for name in sorted(named & vars(value).keys()) if _origin(value.__name__) == "user" else ():
                if not isinstance(vars(value)[name], ModuleType):
                    self.add(f"{key}.{name}", vars(value)[name], named)
        else:
            fields = self._fields(key, value)
            if (
                not callable(value)
                and (read := named & fields.keys())
                and not named & vars(type(value)).keys() - read - {"get"}
            ):
                fields = {name: fields[name] for name in sorted(read)}
            else:
                self.seen[id(value)] = key, value
                self._code(key, value)
            for name, item in fields.items():
                self.add(f"{key}.{name}", item)

    def _fields(self, key: str, value: Any) -> dict[str, Any]:
        if isinstance(value, nn.Module):
            return attributes_of(value) | self._tensors(key, value) | dict(value._modules)
        if isinstance(value, Mapping):
            return {
                _plain(name) or _name(name) if not isinstance(name, str) else name: item for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            return {str(index): item for index, item in enumerate(value)}
        if isinstance(value, Optimizer):
            return {
                f"{index}.{name}": len(item) if name == "params" else item
                for index, group in enumerate(value.param_groups)
                for name, item in group.items()
                if name == "params" or name not in IMPLEMENTATION
            }
        if isinstance(value, functools.partial):
            return {"function": value.func, "args": value.args, **value.keywords}
        if isinstance(value, MethodType):
            return {"function": value.__func__, "self": value.__self__}
        if isinstance(value, type | FunctionType):
            return {}
        module = type(value).__module__
        known = isinstance(value, _RECORDS) or dataclasses.is_dataclass(value) or module.startswith("lvm.")
        return attributes_of(value) if known or _origin(module) == "user" else {}

    def _tensors(self, key: str, module: nn.Module) -> dict[str, Tensor]:
        """Describe the tensors that checkpoints hold by their form, and return the others, whose values count."""
        unsaved = {}
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name in module._non_persistent_buffers_set:
                unsaved |= {} if name[0] == "_" else {name: tensor}
            elif tensor is not None:
                first, _ = self.seen.setdefault(id(tensor), (f"{key}.{name}", tensor))
                form = _form(tensor) + " trained" * tensor.requires_grad
                self.entries[f"{key}.{name}"] = form if first == f"{key}.{name}" else f"= {first}"
        return unsaved

    def _code(self, key: str, value: Any) -> None:
        if isinstance(value, Mapping | list | tuple) and type(value).__module__ == "builtins":
            return
        self.entries[key] = _name(value)
        if isinstance(value, FunctionType):
            return self._function(key, value)
        if (
            wrapped := getattr(type(value), "__dict__", {}) and getattr(value, "__dict__", {}).get("__wrapped__")
        ) is not None:
            self.add(f"{key}.wrapped", wrapped)
        for cls in (value if isinstance(value, type) else type(value)).__mro__:
            if _origin(cls.__module__) == "library" or (cls is not value and id(cls) in self.seen):
                continue
            self.seen[id(cls)] = key, cls
            for name, member in vars(cls).items():
                for accessor in ("fget", "__func__", "__wrapped__") if not isinstance(member, FunctionType) else ():
                    member = getattr(member, accessor, member)
                if (isinstance(member, FunctionType) and name not in ("__repr__", "__annotate_func__")) or name[
                    0
                ] != "_":
                    self.add(f"{key}: {cls.__name__}.{name}", member)

    def _function(self, key: str, function: FunctionType) -> None:
        origin = _origin(function.__globals__.get("__name__"))
        if origin == "library" and hasattr(function, "__wrapped__"):
            return self.add(key, function.__wrapped__)
        steps = list(_instructions(function.__code__))
        outside = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != type(cell)() and name != "__class__":
                outside[name] = cell.cell_contents
        if origin != "library":
            self.entries[key] = "code " + _digest(str([(step, _plain(argument)) for step, argument in steps]))
            self.sources[key] = _source(function) or self.entries[key]
            outside |= {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
        if origin == "user":
            loaded = [name for step, name in steps if step in ("LOAD_GLOBAL", "LOAD_NAME")]
            outside |= {name: function.__globals__[name] for name in loaded if name in function.__globals__}
        named = frozenset(argument for _, argument in steps if isinstance(argument, str))
        written = {name for step, name in steps if step == "STORE_GLOBAL"}
        for name, value in outside.items():
            log = isinstance(value, list) and "append" in named
            if value is not None and not log and name not in written and name.lower() != "device":
                self.add(f"{key}({name})", value, named)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield what a function and the functions inside it do, without line numbers, comments and docstrings."""
    yield "arguments", code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)
        elif instruction.opname == "KW_NAMES":  # which Python 3.11 does not resolve
            yield instruction.opname, code.co_consts[instruction.arg or 0]
        else:
            yield instruction.opname, instruction.argval


def _source(function: FunctionType) -> str | None:
    try:
        return None if function.__name__ == "<lambda>" else "text " + _digest(inspect.getsource(function.__code__))
    except (OSError, SyntaxError):
        return None


def _origin(module: str | None) -> str:
    """Return whose code a module holds: a "library" that lvm knows, another "installed" one, or the "user"."""
    if (module or "").partition(".")[0] in _LIBRARIES:
        return "library"
    folders = PurePath(getattr(sys.modules.get(module or ""), "__file__", None) or "").parts
    return "installed" if {"site-packages", "dist-packages"} & set(folders) else "user"


def _plain(value: Any) -> str | None:
    """Return the text of a plain value or a collection of them, or None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, torch.device):
        return "a device"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, enum.Enum | PurePath | torch.dtype | torch.memory_format):
        return str(value)
    if isinstance(value, int | float | complex | str | bytes | range | slice | None) or value is Ellipsis:
        return repr(value)
    if isinstance(value, list | tuple | set | frozenset):
        texts = [text for item in value if (text := _plain(item)) is not None]
        if len(texts) == len(value):
            return f"[{', '.join(texts if isinstance(value, list | tuple) else sorted(texts))}]"
    return None


def _array(value: Tensor | np.ndarray) -> str:
    if isinstance(value, np.ndarray):
        return (
            f"{value.dtype} {value.shape} {_digest(str(value.tolist()) if value.dtype == object else value.tobytes())}"
        )
    if value.requires_grad or value.is_sparse:
        return _form(value)
    return str(value.tolist()) if value.numel() <= 3 else f"{_form(value)} {_digest(raw_bytes(value))}"


def _form(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"


def _name(value: Any) -> str:
    return value.__name__ if isinstance(value, type) or inspect.isroutine(value) else type(value).__name__


def _trainable(root: Any) -> bool:
    return isinstance(root, Optimizer) or (
        callable(root) and type(root).__hash__ is not None and hasattr(root, "__dict__")
    )


def _digest(content: str | bytes | memoryview) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:16]
