"""Arrays of any layout and range, as uint8 images or as values that are kept as they came."""

from math import isqrt

import numpy as np
import torch
from torch import Tensor

from lvm.data.lazy import chunks
from lvm.data.naming import Part
from lvm.data.pixels import Target, allocate, conform, to_bytes

LAYOUTS = ("NCHW", "NHWC", "raw")


def convert(
    parts: dict[str, Part], target: Target, in_memory: bool
) -> tuple[dict[str, Part], int | None, float | None]:
    """Return the parts with tensors for values, their number of levels, and the value that was scaled to 255.

    Layout and range are decided once for all parts, so that a dark test set is read like the training set.
    """
    arrays = [_checked(part) for part in parts.values()]
    name = next(iter(parts.values())).name
    low, high = min(float(x.min()) for x in arrays), max(float(x.max()) for x in arrays)
    if not np.isfinite([low, high]).all() or any(x.dtype.kind == "f" and np.isnan(x.min()) for x in arrays):
        raise ValueError(f"{name} or another of its splits holds NaN or infinite values. Remove or fill them.")
    whole = all(_multiples(x, 1) for x in arrays)
    binary = whole and low >= 0 and high <= 1
    deep = all(x.dtype.kind in "iu" and x.itemsize == 2 for x in arrays)
    in_range = low >= -1e-4 and (high <= 1.0001 or (high <= 255.01 and (whole or high >= 32)) or deep)

    if target.like:
        as_images = len(target.like["shape"]) == 3 and target.like["source_levels"] is not None
    elif target.layout or target.white:
        as_images = target.layout != "raw"
    elif arrays[0].squeeze().ndim < 2 + (len(arrays[0]) > 1) and arrays[0].ndim < 4:
        as_images = in_range and _flattened_images(arrays[0], whole)
    else:
        as_images = in_range or not in_memory
    if not as_images:
        return _kept(parts, arrays, target, binary)

    white = target.white_for(high, deep, name) if target.white or any(x.dtype != np.uint8 for x in arrays) else None
    if target.like and white is None and (target.like["white"] or 255) < 255:
        white = target.white_for(high, deep, name)
    if low < -1e-4 or not (in_range or white):
        raise ValueError(
            f"{name} has values from {low:g} to {high:g}, but pixels lie in 0..1 or 0..255, or are uint16. Rescale "
            'them, pass white= with the value that stands for white, or pass layout="raw" to keep them as they are.'
        )
    binary = binary and not target.white and (not target.like or target.like["source_levels"] == 2)
    unit = binary or (high <= 1.0001 and arrays[0].dtype.kind in "bf")
    converted = {}
    for (split, part), array in zip(parts.items(), arrays, strict=True):
        array = _channels_first(array, target.layout, part.name)
        shape = (target.channels or array.shape[1], *(target.size or array.shape[2:]))
        converted[split] = part._replace(values=_images(array, shape, 1 if unit and not white else white, binary, name))
    return converted, 2 if binary else 256, None if binary else white


def _checked(part: Part) -> np.ndarray:
    array = part.values
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise ValueError(
            f"{part.name} holds {array.dtype} values shaped {array.shape}, but must hold numbers, with one or more "
            "examples of equal shape along the first axis."
        )
    return array[:, None] if array.ndim == 1 else array


def _multiples(array: np.ndarray, scale: int) -> bool:
    """Return whether all values are multiples of 1 / scale, up to rounding."""
    scaled = (array[chunk].astype(np.float64) * scale for chunk in chunks(array.shape))
    return array.dtype.kind != "f" or all((abs(x - np.rint(x)) <= 1e-6 * abs(x)).all() for x in scaled)


def _flattened_images(array: np.ndarray, whole: bool) -> bool:
    """Return whether rows in the range of pixels are images. Short rows of arbitrary reals are vectors."""
    length = array[0].size
    smallest = 8 if whole or _multiples(array, 255) else 28
    return any(length == channels * isqrt(length // channels) ** 2 >= channels * smallest**2 for channels in (1, 3))


def _channels_first(array: np.ndarray, layout: str | None, name: str) -> np.ndarray:
    """Return a view shaped (N, C, H, W)."""
    count, *axes = array.shape
    if len(axes) == 1 or (len(axes) == 2 and 1 in axes):
        length = array[0].size
        if isqrt(length) ** 2 == length:
            return array.reshape(count, 1, isqrt(length), -1)
        if layout and 3 * (side := isqrt(length // 3)) ** 2 == length:
            array = array.reshape((count, 3, side, side) if layout == "NCHW" else (count, side, side, 3))
    elif len(axes) == 2:
        one_colour_image = axes[1] in (3, 4) and axes[0] > 4 * axes[1]
        examples_last = count == axes[0] and axes[1] > 4 * count >= 64
        if layout or not (one_colour_image or examples_last):
            return array[:, None]
    elif len(axes) == 3 and not layout:
        first, last = axes[0] in (1, 3), axes[2] in (1, 3)
        if first != last or axes[0] == axes[2] == 1:
            layout = "NCHW" if first else "NHWC"
    if array.ndim != 4 or not layout:
        raise ValueError(
            f"{name} is shaped {array.shape}, which does not tell examples, channels, rows and columns apart. Reshape "
            'it to (N, H, W) or (N, H, W, 3), or pass layout="NCHW" or "NHWC", or layout="raw" if it is not images.'
        )
    return array if layout == "NCHW" else array.transpose(0, 3, 1, 2)


def _images(array: np.ndarray, shape: tuple[int, ...], white: float | None, binary: bool, name: str) -> Tensor:
    if array.dtype == np.uint8 and array.shape[1:] == shape and (binary or white is None) and array.flags.writeable:
        return torch.from_numpy(np.ascontiguousarray(array))
    images = allocate((len(array), *shape), name)
    for chunk in chunks(array.shape):
        pixels = conform(torch.from_numpy(to_bytes(array[chunk], white)), shape)
        images[chunk] = pixels >= 128 if binary else pixels
    return images


def _kept(
    parts: dict[str, Part], arrays: list[np.ndarray], target: Target, binary: bool
) -> tuple[dict[str, Part], int | None, None]:
    """Return values that are not images unchanged. They have levels only if they are 0/1 or bytes."""
    name, shape = next(iter(parts.values())).name, arrays[0].shape[1:]
    if target.like and list(shape) != target.like["shape"]:
        raise ValueError(f"{name} has examples shaped {shape}, but {tuple(target.like['shape'])} are needed.")
    if target.size and not target.like:
        raise ValueError(f"size= is for images, but {name} was read as values shaped {shape}. Leave it out.")
    dtype = np.result_type(*arrays).newbyteorder("=")
    levels = None if target.layout == "raw" else 2 if binary else 256 if dtype == np.uint8 else None
    if target.like and target.like["source_levels"] != levels:
        levels = target.like["source_levels"] and (256 if binary or levels else None)
        if target.like["source_levels"] and not levels:
            raise ValueError(f"{name} holds {dtype} values, but the training data was bytes. Convert it to uint8.")
    if levels or (dtype.kind == "u" and dtype.itemsize > 1):
        dtype = np.dtype(np.uint8 if levels else np.int64)  # torch has few operations on wider unsigned integers
    tensors = (torch.from_numpy(np.array(array, dtype, order="C")) for array in arrays)
    return (
        {split: part._replace(values=x) for (split, part), x in zip(parts.items(), tensors, strict=True)},
        levels,
        None,
    )
