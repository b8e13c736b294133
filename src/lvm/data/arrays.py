"""Arrays of any layout and range, as uint8 images or as values that are kept as they came."""

from math import isqrt
from typing import NamedTuple

import numpy as np
import torch

from lvm.data.lazy import chunks
from lvm.data.naming import Part
from lvm.data.pixels import Target, allocate, conform, to_bytes

LAYOUTS = ("NCHW", "NHWC", "raw")
_ONE = 1.0001  # and the rounding error that resizing leaves

Converted = tuple[dict[str, Part], int | None, float | None]


class _Range(NamedTuple):
    """What the values of all splits have in common, so that a dark test set is read like the training set."""

    low: float
    high: float
    whole: bool
    dtype: np.dtype

    @property
    def binary(self) -> bool:
        return self.whole and self.low >= 0 and self.high <= 1

    @property
    def deep(self) -> bool:
        return self.dtype.kind in "iu" and self.dtype.itemsize == 2

    @property
    def pixels(self) -> bool:
        """Whether the values are in 0..1, in 0..255 or of 16 bits. Fractions that end a little over 1 are none."""
        eight_bit = self.high <= 255 * _ONE and (self.whole or self.high >= 32)
        return self.low >= 1 - _ONE and (self.high <= _ONE or eight_bit or self.deep)


def convert(parts: dict[str, Part], target: Target, in_memory: bool) -> Converted:
    """Return the parts with tensors for values, their number of levels, and the value that was scaled to 255."""
    parts = {split: part._replace(values=_checked(part)) for split, part in parts.items()}
    span, first = _range(list(parts.values())), next(iter(parts.values()))
    if target.like:
        are_images = len(target.like["shape"]) == 3 and target.like["source_levels"] is not None
    elif target.layout or target.white:
        are_images = target.layout != "raw"
    elif _is_flat(first.values):
        are_images = span.pixels and _are_flattened_images(first.values)
    else:
        are_images = span.pixels or not in_memory
    if not are_images:
        levels = _kept_levels(first, span, target)
        return {split: _kept(part, span.dtype, levels) for split, part in parts.items()}, levels, None
    binary = span.binary and target.keeps_binary
    white = 1 if binary else _white(list(parts.values()), span, target)
    images = {split: _images(part, target, white, binary) for split, part in parts.items()}
    return images, 2 if binary else 256, target.white or (None if white == 1 else white)


def _range(parts: list[Part]) -> _Range:
    ends = np.array([(part.values.min(), part.values.max()) for part in parts], dtype=float)
    for part, pair in zip(parts, ends, strict=True):
        if not np.isfinite(pair).all():
            raise ValueError(f"{part.name} holds NaN or infinite values. Remove or fill them.")
    whole = all(_are_multiples(part.values, 1, tolerance=0) for part in parts)
    return _Range(float(ends.min()), float(ends.max()), whole, np.result_type(*(part.values for part in parts)))


def _white(parts: list[Part], span: _Range, target: Target) -> float | None:
    """Return the value that becomes level 255, or None for values that are levels already."""
    if span.high > _ONE and span.pixels and not target.white:
        for part in parts:
            if 0 < part.values.max() <= _ONE:
                raise ValueError(f"{part.name} lies in 0..1, but another split reaches {span.high:g}. Save them alike.")
    recorded = (target.like or {}).get("white") or 255
    if span.pixels and span.high <= _ONE and span.dtype.kind in "bf" and not target.white and recorded >= 255:
        return 1
    white = target.white_for(span.high, span.deep, parts[0].name)
    if span.low < 1 - _ONE or not (span.pixels or white):
        fix = "Rescale them" if span.low < 0 else "Pass white= with the value that stands for white"
        raise ValueError(
            f"{parts[0].name} has values from {span.low:g} to {span.high:g}, but pixels lie in 0..1 or 0..255, or are "
            f'uint16. {fix}, or pass layout="raw" to keep them as they are.'
        )
    return white


def _checked(part: Part) -> np.ndarray:
    array = part.values
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise ValueError(
            f"{part.name} holds {array.dtype} values shaped {array.shape}, but must hold numbers, with one or more "
            "examples of equal shape along the first axis."
        )
    return array[:, None] if array.ndim == 1 else array


def _are_multiples(array: np.ndarray, scale: int, tolerance: float) -> bool:
    """Return whether all values are multiples of 1 / scale."""
    scaled = (array[chunk].astype(np.float64) * scale for chunk in chunks(array.shape))
    return array.dtype.kind != "f" or all((abs(x - np.rint(x)) <= tolerance).all() for x in scaled)


def _is_flat(array: np.ndarray) -> bool:
    return array.ndim == 2 or (array.ndim == 3 and 1 in array.shape[1:])


def _are_flattened_images(array: np.ndarray) -> bool:
    """Return whether rows in the range of pixels are square images. Short rows of arbitrary reals are vectors."""
    length = array[0].size
    smallest = 8 if _are_multiples(array, 255, tolerance=1e-4) else 28
    return any(length == channels * isqrt(length // channels) ** 2 >= channels * smallest**2 for channels in (1, 3))


def _channels_first(part: Part, layout: str | None) -> np.ndarray:
    """Return a view shaped (N, C, H, W)."""
    array = part.values
    count, *axes = array.shape
    if _is_flat(array):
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
        elif first:
            layout = part.usual_layout
    if array.ndim != 4 or not layout:
        raise ValueError(
            f"{part.name} is shaped {array.shape}, which leaves the meaning of its axes open. Reshape "
            'it to (N, H, W) or (N, H, W, 3), or pass layout="NCHW" or "NHWC", or layout="raw" if it is not images.'
        )
    return array if layout == "NCHW" else array.transpose(0, 3, 1, 2)


def _images(part: Part, target: Target, white: float | None, binary: bool) -> Part:
    array = _channels_first(part, target.layout)
    shape = (target.channels or array.shape[1], *(target.size or array.shape[2:]))
    if array.dtype == np.uint8 and array.shape[1:] == shape and (binary or white is None):
        return part._replace(values=torch.from_numpy(np.require(array, requirements=["C", "W"])))
    images = allocate((len(array), *shape), part.name)
    for chunk in chunks(array.shape):
        pixels = conform(torch.from_numpy(to_bytes(array[chunk], white)), shape)
        images[chunk] = pixels >= 128 if binary else pixels
    return part._replace(values=images)


def _kept_levels(part: Part, span: _Range, target: Target) -> int | None:
    """Return the levels of values that are not images: they have some only if they are 0/1 or bytes."""
    shape = part.values.shape[1:]
    if not target.like:
        if target.size:
            raise ValueError(f"size= is for images, but {part.name} was read as values shaped {shape}. Leave it out.")
        return None if target.layout == "raw" else 2 if span.binary else 256 if span.dtype == np.uint8 else None
    levels, needed = target.like["source_levels"], tuple(target.like["shape"])
    if shape != needed or (levels and not (span.whole and span.low >= 0 and span.high < levels)):
        raise ValueError(
            f"{part.name} has examples shaped {shape} with values from {span.low:g} to {span.high:g}, but the training "
            f"data had {needed}{f' and {levels} levels' if levels else ''}. Convert it to that form."
        )
    return 2 if levels and span.binary and target.keeps_binary else levels


def _kept(part: Part, dtype: np.dtype, levels: int | None) -> Part:
    if levels or (dtype.kind == "u" and dtype.itemsize > 1):
        dtype = np.dtype(np.uint8 if levels else np.int64)  # torch has few operations on wider unsigned integers
    return part._replace(values=torch.from_numpy(np.require(part.values, dtype.newbyteorder("="), ["C", "W"])))
