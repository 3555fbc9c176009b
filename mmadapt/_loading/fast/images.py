"""Images whose pixels are computed only when they are needed, and only where."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from mmadapt._loading.fast.deferred import Deferred

_FLIP_CODES = {frozenset({0}): 0, frozenset({1}): 1, frozenset({0, 1}): -1}
# Elsewhere OpenCV hands a resize to a vendor's library, which picks its method by the sizes.
_HAS_OWN_RESIZE = platform.machine().lower() in ('x86_64', 'amd64') and not any(
    name.startswith('OPENCV_IPP') for name in os.environ
)
# The source pixels beyond a window's own that bilinear interpolation may read, and some to spare.
_MARGIN = 4


class Window(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int

    def of(self, array: np.ndarray) -> np.ndarray:
        return array[self.top : self.bottom, self.left : self.right]

    def moved(self, down: int, right: int) -> Window:
        return Window(self.top + down, self.bottom + down, self.left + right, self.right + right)


@dataclass(frozen=True, eq=False, repr=False)
class DeferredImage(Deferred):
    """An 8-bit image with three channels. Stock code can measure, slice and flip it.

    Stock crops and flips are views, and some of OpenCV's functions round a view differently. So
    the image also tracks the memory layout that stock's array would have.

    Attributes:
        draw: Gives the pixels of a window, which nobody may write to.
        row_length: The width of the array of which stock's would be a view.
        flipped: The axes along which that view would run backwards.
    """

    height: int
    width: int
    draw: Callable[[Window], np.ndarray]
    row_length: int = 0
    flipped: frozenset[int] = frozenset()

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3

    def pixels(self) -> np.ndarray:
        """All of them, for reading only."""
        return self.draw(Window(0, self.height, 0, self.width))

    def drawn(self) -> DeferredImage:
        """The same image, which from now on costs nothing to read."""
        pixels = self.pixels()
        return replace(self, draw=lambda window: window.of(pixels))

    def settle(self) -> np.ndarray:
        array = np.empty((self.height, self.row_length or self.width, 3), np.uint8)[:, : self.width]
        if not self.flipped:
            array[:] = self.pixels()
            return array
        array[:] = cv2.flip(self.pixels(), _FLIP_CODES[self.flipped])
        return np.flip(array, tuple(self.flipped))

    def __deepcopy__(self, memo: dict) -> DeferredImage:
        return DeferredImage(self.height, self.width, self.draw)

    def __getitem__(self, key: tuple) -> Any:
        """Takes ``[rows, columns, ...]``, as the stock crops write it."""
        rows, columns = range(self.height)[key[0]], range(self.width)[key[1]]
        if not rows or not columns:
            return self.settle()[key]
        return DeferredImage(
            len(rows),
            len(columns),
            lambda window: self.draw(window.moved(rows.start, columns.start)),
            self.row_length or self.width,
            self.flipped,
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is not np.flip:
            return NotImplemented
        axis = kwargs['axis']
        axes = frozenset(axis if isinstance(axis, tuple) else [axis])

        def draw(window: Window) -> np.ndarray:
            top, bottom, left, right = window
            if 0 in axes:
                top, bottom = self.height - bottom, self.height - top
            if 1 in axes:
                left, right = self.width - right, self.width - left
            return cv2.flip(self.draw(Window(top, bottom, left, right)), _FLIP_CODES[axes])

        return replace(self, draw=draw, flipped=self.flipped ^ axes)


def is_deferrable(image: Any) -> bool:
    """Whether it is a ``DeferredImage``, or an array that one can stand for."""
    if type(image) is not np.ndarray:
        return isinstance(image, DeferredImage)
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        return False
    row_length, rest = divmod(image.strides[0], 3)
    return image.strides[1:] == (3, 1) and not rest and row_length >= image.shape[1]


def defer(image: Any) -> DeferredImage:
    """An array is copied, since whoever made it may write to it again."""
    if isinstance(image, DeferredImage):
        return image
    return replace(take_over(image.copy()), row_length=image.strides[0] // 3)


def take_over(array: np.ndarray) -> DeferredImage:
    """Defer a new array that nobody else holds."""
    return DeferredImage(array.shape[0], array.shape[1], lambda window: window.of(array))


def pixels_of(image: Any) -> Any:
    """An array for reading only, in any layout."""
    return image.pixels() if isinstance(image, DeferredImage) else image


def resized(source: DeferredImage, width: int, height: int) -> DeferredImage:
    """What ``cv2.resize`` makes of it, with bilinear interpolation."""
    if width < 1 or height < 1:
        return take_over(cv2.resize(source.pixels(), (width, height)))  # It raises, as in stock.
    if (width, height) == (source.width, source.height):
        return DeferredImage(height, width, source.draw)
    fx, fy = width / source.width, height / source.height

    def draw(window: Window) -> np.ndarray:
        # Given factors and no size, OpenCV samples the top left part of an image at the very
        # points at which it samples the whole. No other part has that property.
        rows = min(int(window.bottom / fy) + _MARGIN, source.height)
        columns = min(int(window.right / fx) + _MARGIN, source.width)
        is_halved = fx == fy == 0.5  # which OpenCV does by another method
        is_copied = (round(rows * fy), round(columns * fx)) == (rows, columns)
        if is_halved or is_copied or not _HAS_OWN_RESIZE:
            return window.of(cv2.resize(source.pixels(), (width, height)))
        top = max(int(window.top / fy) - _MARGIN, 0)
        left = max(int(window.left / fx) - _MARGIN, 0)
        needed = Window(top, rows, left, columns)
        part = source.draw(needed)
        if top or left:  # What lies above and to the left reaches no pixel of the window.
            drawn, part = part, np.empty((rows, columns, 3), np.uint8)
            needed.of(part)[:] = drawn
        return window.of(cv2.resize(part, None, fx=fx, fy=fy))

    return DeferredImage(height, width, draw)


def filled(height: int, width: int, colour: Any) -> np.ndarray:
    canvas = np.empty((height, width, 3), np.uint8)
    canvas[:] = np.full((width, 3), colour, np.uint8)  # NumPy repeats a row faster than a pixel.
    return canvas
