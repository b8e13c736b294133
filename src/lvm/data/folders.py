"""Folders of images, of .npy files or of IDX files, with the splits and classes that their subfolders stand for."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from lvm.data.files import IDX_NAME, assemble, count_rows, read_idx_files, read_npy
from lvm.data.naming import Part, fold, natural, parse, split_named

# The last few need a plugin for Pillow. They are listed so that such images are refused rather than skipped.
IMAGE_SUFFIX = re.compile(r"\.(png|jp[e2g]|jpeg|jfif|bmp|gif|tiff?|webp|avif|tga|p[bgpn]m|hei[cf]|dcm)", re.IGNORECASE)

Folders = dict[Path, tuple[str, ...]]
"""For each file, the names of the folders that lead to it."""


def read_folder(root: Path, known: list[str] | None) -> dict[str, Part]:
    """Return the splits in a folder. For images, the values are the paths, which are still to be decoded."""
    files = list(_walk(root, frozenset()))
    images = [path for path in files if IMAGE_SUFFIX.fullmatch(path.suffix)]
    arrays = [path for path in files if path.suffix.lower() == ".npy"]
    idx = [path for path in files if IDX_NAME.fullmatch(path.name)]
    if not (images or arrays or idx):
        example = f" Give one file, such as {files[0]}, if that is the data." if files else " Check the path."
        raise ValueError(f"{root} holds no images, .npy files or IDX files.{example}")
    if idx:
        return read_idx_files(idx)
    chosen = images if len(images) >= max([1, *map(count_rows, arrays)]) else arrays
    folders = {path: path.parts[len(root.parts) : -1] for path in chosen}
    for name in {path.name for path in root.iterdir() if path.is_dir()} - {n[0] for n in folders.values() if n}:
        if split_named(name) and parse(name):
            raise ValueError(f"{root / name} holds no data. Fill it, or remove it to cut that split from train.")
    if chosen is images:
        arranged = _arrange(folders, known)
        return {split: Part(str(root), paths, labels, paths) for split, (paths, labels) in arranged.items()}
    common = Path(os.path.commonpath([path.parent for path in arrays]))
    keys = {path.relative_to(common).with_suffix("").as_posix(): path for path in arrays}
    if all(map(parse, keys)):  # x_train.npy or train/x.npy
        return assemble({key: partial(read_npy, path) for key, path in keys.items()}, common)
    arranged = _arrange({path: (*names, path.stem) for path, names in folders.items()}, known)
    return {split: _join(paths, labels) for split, (paths, labels) in arranged.items()}


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Yield the files that are not hidden, in an order that is the same on every system, following links."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: (natural(entry.name), entry.name)):
        if not entry.name.startswith((".", "__MACOSX", "@eaDir")):
            yield from _walk(Path(entry), above | {real}) if entry.is_dir() else [Path(entry)]


def _arrange(folders: Folders, known: list[str] | None) -> dict[str, tuple[list[Path], np.ndarray | None]]:
    """Return each split's files and their class names. A split whose files are in no class folder has no labels."""
    groups = _by_split(folders)
    classes = {fold(name) for name in known or ()}
    distinct = {names for group in groups.values() for names in group.values() if names}
    for depth in range(max(map(len, distinct), default=0) + 1):  # pass folders that hold everything, such as images/
        level = {fold(names[depth]) if depth < len(names) else None for names in distinct}
        if len(level) > 1 or level & classes:
            break
    arranged = {}
    for split, group in groups.items():
        loose = [path for path, names in group.items() if len(names) <= depth]
        if loose and len(loose) < len(group):
            raise ValueError(f"{loose[0]} lies beside class folders. Move it into one, or out of the folder.")
        arranged[split] = list(group), None if loose else np.array([names[depth] for names in group.values()])
    return arranged


def _by_split(folders: Folders) -> dict[str, Folders]:
    """Group files by the level of folders at which every name is a split's. Beside "bus", "train" is a class."""
    for depth in range(max(map(len, folders.values()))):
        splits = {name: split_named(name) for name in {names[depth] for names in folders.values() if names[depth:]}}
        plain = {split for name, split in splits.items() if split and parse(name)}
        if len(plain) < 2 and not (all(splits.values()) and len(set(splits.values())) > 1):
            continue
        if len({fold(name) for name, split in splits.items() if split}) > len(set(splits.values()) - {None}):
            where = next(path.parents[len(names) - depth] for path, names in folders.items() if names[depth:])
            raise ValueError(f"{where} has several folders for one split, among {sorted(splits)}. Keep one for each.")
        groups: dict[str, Folders] = defaultdict(dict)
        for path, names in folders.items():
            if depth >= len(names) or not (split := splits[names[depth]]):
                raise ValueError(
                    f"{path} lies outside the train, valid and test folders. Move it into one, or out of the folder."
                )
            groups[split][path] = names[:depth] + names[depth + 1 :]
        return {split: _unwrapped(group, split) for split, group in groups.items()}
    return {"unsplit": folders}


def _unwrapped(group: Folders, split: str) -> Folders:
    """Pass the second folder of train/train/..., which unpacking an archive leaves."""
    outer = {names[:1] for names in group.values()}
    repeated = len(outer) == 1 and split_named("".join(*outer)) == split
    return {path: names[repeated:] for path, names in group.items()}


def _join(paths: list[Path], classes: np.ndarray | None) -> Part:
    """Return the examples of files that each hold one class."""
    arrays = [np.atleast_1d(read_npy(path)) for path in paths]
    arrays = [array[:, 0] if array.ndim == 3 and array.shape[1] == 1 else array for array in arrays]
    for path, array in zip(paths, arrays, strict=True):
        if (array.shape[1:], array.dtype.kind) != (arrays[0].shape[1:], arrays[0].dtype.kind):
            raise ValueError(
                f"{paths[0]} holds {arrays[0].dtype} shaped {arrays[0].shape}, but {path} holds {array.dtype} shaped "
                f"{array.shape}. Save every class in the same form, with the examples along the first axis."
            )
    if all(array.ndim == 2 and array.shape[0] == array.shape[1] for array in arrays):
        raise ValueError(f"{paths[0]} looks like one image, but each .npy file must hold a whole class. Stack them.")
    labels = None if classes is None else classes.repeat([len(array) for array in arrays])
    return Part(str(paths[0]), np.concatenate(arrays), labels)
