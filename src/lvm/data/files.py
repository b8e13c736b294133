"""Arrays from .npy, .npz and IDX files. Nothing is ever unpickled."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from lvm.data.naming import Part, parse

IDX_NAME = re.compile(r"(?P<stem>.*(?:images|labels))[-._]idx\d[-._]u?byte(?:\.gz)?", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

Readers = dict[str, Callable[[], np.ndarray]]


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, MemoryError, ValueError, LookupError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                f"{name} holds Python objects, which are never unpickled. Save it again as a plain array of numbers "
                "or text, with examples of equal shape."
            ) from None
        raise ValueError(f"Cannot read {name} ({error}). If it is damaged or cut short, save it again.") from error


def read_npy(path: Path) -> np.ndarray:
    """Return the array in a .npy file."""
    with _reading(path), path.open("rb") as file:
        return np.lib.format.read_array(file)


def count_rows(path: Path) -> int:
    """Return how many examples a .npy file could hold, without reading them."""
    try:
        shape = np.lib.format.open_memmap(path, "r").shape
    except (OSError, ValueError):
        return 0
    return shape[0] if len(shape) > 1 else 0


def read_idx(path: Path) -> np.ndarray:
    """Return the array in an IDX file, the format of MNIST, whether or not it is gzipped."""
    with _reading(path):
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):  # browsers unpack such files without renaming them
            content = gzip.decompress(content)
        if content[:2] != b"\0\0":
            raise ValueError("it does not start like an IDX file")
        shape = np.frombuffer(content, ">u4", content[3], offset=4)
        return np.frombuffer(content, _IDX_TYPES[content[2]], offset=4 + shape.nbytes).reshape(shape)


def read_idx_files(paths: list[Path]) -> dict[str, Part]:
    """Return the splits in IDX files. Of a file that is there twice, gzipped or in a subfolder too, one is read."""
    chosen: dict[str, tuple[Path, str]] = {}
    for path in sorted(paths, key=lambda path: len(path.parts)):
        stem = IDX_NAME.sub(r"\g<stem>", path.name).casefold()
        key = "-".join(re.split("[-_]", stem)[-2:])  # emnist-digits-train-images is train-images
        other, other_stem = chosen.setdefault(key if parse(key) else key[-6:], (path, stem))
        if other_stem != stem or other.parent not in path.parents:
            raise ValueError(f"{other} and {path} belong to different data sets. Give a folder with only one.")
    return assemble({key: partial(read_idx, path) for key, (path, _) in chosen.items()}, paths[0].parent)


def read_npz(path: Path) -> dict[str, Part]:
    """Return the splits in an .npz file. Entries that hold Python objects are ignored, unless they are the data."""

    @cache
    def read(entry: str) -> np.ndarray:
        with _reading(f"{path}[{entry.removesuffix('.npy')}]"), archive.open(entry) as file:
            return np.lib.format.read_array(file)

    with _reading(path):
        archive = zipfile.ZipFile(path)
    with archive:
        entries = [entry for entry in archive.namelist() if entry.endswith(".npy")]
        return assemble({entry.removesuffix(".npy"): partial(read, entry) for entry in entries}, path)


def assemble(readers: Readers, where: Path) -> dict[str, Part]:
    """Sort named arrays into splits of examples and labels, refusing to leave out any that look like examples."""
    keys: dict[tuple[str, str], str] = {}
    others = {}
    for key, read in readers.items():
        if (meaning := parse(key)) and meaning not in keys:
            keys[meaning] = key
        else:
            try:
                others[key] = read()
            except ValueError:
                if len(readers) == 1 or key.startswith("arr_"):
                    raise
    stacks = [key for key, array in others.items() if array.ndim > 1 or len(readers) == 1]
    if len(stacks) == 1 and not any(role == "x" for _, role in keys):
        keys["unsplit", "x"] = stacks.pop()
        if set(readers) == {"arr_0", "arr_1"}:  # np.savez(file, x, y)
            keys["unsplit", "y"] = (set(readers) - set(keys.values())).pop()
    parts = {
        split: Part(f"{where}[{key}]", readers[key](), readers[keys[split, "y"]]() if (split, "y") in keys else None)
        for (split, role), key in keys.items()
        if role == "x"
    }
    shapes = {part.values.shape[1:] for part in parts.values()}
    unclaimed = any(parse(key) or (others[key].shape[1:] in shapes and len(others[key]) > 1) for key in stacks)
    if not parts or unclaimed or ("unsplit" in parts and len(parts) > 1):
        raise ValueError(
            f"Cannot tell which arrays of {where} are the examples, among {list(readers)}. Name them x_train, y_train, "
            "x_test, y_test (and x_valid, y_valid), or x and y, or save a single array."
        )
    if "latents_classes" in others and "unsplit" in parts:  # dSprites, whose first factor is a constant colour
        factors = others["latents_classes"][:, 1:].astype(np.int64)
        parts["unsplit"] = parts["unsplit"]._replace(labels=factors[:, 0], factors=torch.from_numpy(factors))
    return parts
