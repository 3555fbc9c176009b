"""Instance masks that are drawn once, at their final size, and only inside their boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cv2
import mmcv
import numpy as np

from mmadapt._loading.fast.deferred import Deferred

_PADDING = -1


class Patch(NamedTuple):
    """The part of a mask that is not zero. It is stored transposed, as COCO's masks decode."""

    top: int
    left: int
    columns: np.ndarray

    @classmethod
    def of_columns(cls, columns: np.ndarray, first: int = 0) -> Patch:
        top, left, height, width = cv2.boundingRect(columns)
        return cls(top, first + left, columns[left : left + width, top : top + height].copy())

    @classmethod
    def of_runs(cls, code: bytes, height: int) -> Patch:
        """Decode only the columns that hold something."""
        runs = _run_lengths(code)
        runs = runs[: len(runs) // 2 * 2]  # pairs of zeros and ones
        if not runs[1::2].any():
            return cls(0, 0, np.zeros((0, 0), np.uint8))
        first, runs[0] = divmod(runs[0], height)
        runs = np.append(runs, -runs.sum() % height)
        values = (np.arange(len(runs)) % 2).astype(np.uint8)
        return cls.of_columns(values.repeat(runs).reshape(-1, height), first)


def _run_lengths(code: bytes) -> np.ndarray:
    """Read COCO's compressed counts.

    A number is written five bits to a character, the lowest first, and a sixth bit says that more
    follow. From the fourth on, each is the signed difference from the count two before it.
    """
    characters = np.frombuffer(code, np.uint8).astype(np.int64) - ord('0')
    ends = np.flatnonzero(characters < 32)
    lengths = np.diff(ends, prepend=-1)
    starts = ends - lengths + 1
    places = np.arange(len(characters)) - starts.repeat(lengths)
    numbers = np.add.reduceat((characters & 31) << 5 * places, starts)
    numbers -= (characters[ends] >> 4) << 5 * lengths
    numbers[1::2], numbers[2::2] = numbers[1::2].cumsum(), numbers[2::2].cumsum()
    return numbers


@dataclass(frozen=True, eq=False, repr=False)
class DeferredMasks(Deferred):
    """Stands in for mmdet's ``BitmapMasks``, with the methods that the known transforms call.

    Nearest resizing, flipping, cropping and padding only choose rows and columns.

    Attributes:
        kind: ``BitmapMasks``.
        rows: For each row of the result, the row of the source that it shows.
        columns: Likewise.
    """

    kind: Any
    patches: Sequence[Patch]
    height: Any
    width: Any
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, kind: Any, patches: Sequence[Patch], height: int, width: int) -> DeferredMasks:
        return cls(kind, patches, height, width, np.arange(height), np.arange(width))

    def settle(self) -> Any:
        masks = self.kind([], self.height, self.width)
        # The constructor would copy them.
        masks.masks = np.zeros((len(self), self.height, self.width), np.uint8)
        for plane, patch in zip(masks.masks, self.patches):
            top, left, part = self._draw(patch)
            plane[top : top + part.shape[0], left : left + part.shape[1]] = part
        return masks

    def _draw(self, patch: Patch) -> tuple[int, int, np.ndarray]:
        width, height = patch.columns.shape
        rows, columns = self.rows - patch.top, self.columns - patch.left
        ys = np.flatnonzero((rows >= 0) & (rows < height))
        xs = np.flatnonzero((columns >= 0) & (columns < width))
        if not len(ys) or not len(xs):
            return 0, 0, np.zeros((0, 0), np.uint8)
        # Whole rows copy fastest, so each axis is chosen while it is the first.
        return ys[0], xs[0], cv2.transpose(patch.columns[columns[xs]])[rows[ys]]

    def __len__(self) -> int:
        return len(self.patches)

    def __getitem__(self, index: np.ndarray) -> DeferredMasks:
        return replace(self, patches=[self.patches[at] for at in np.arange(len(self))[index]])

    @property
    def areas(self) -> np.ndarray:
        return np.array([self._draw(patch)[2].sum() for patch in self.patches], np.uint)

    def get_bboxes(self, box_type: Any) -> Any:
        return self.settle().get_bboxes(box_type)

    def rescale(self, scale: Any) -> Any:
        return self.resize(mmcv.rescale_size((self.width, self.height), scale)[::-1])

    def resize(self, shape: tuple[int, int]) -> Any:
        height, width = shape
        if height < 1 or width < 1:
            return self.settle().resize(shape)
        # OpenCV itself says which row or column it would take.
        rows = _nearest(self.rows[:, None], (1, height))
        columns = _nearest(self.columns[None], (width, 1))
        return replace(self, height=height, width=width, rows=rows, columns=columns)

    def flip(self, direction: str) -> DeferredMasks:
        rows = self.rows if direction == 'horizontal' else self.rows[::-1]
        columns = self.columns if direction == 'vertical' else self.columns[::-1]
        return replace(self, rows=rows, columns=columns)

    def crop(self, box: np.ndarray) -> Any:
        left, top, right, bottom = np.clip(box, 0, [self.width, self.height] * 2)
        if left >= right or top >= bottom:
            return self.settle().crop(box)
        rows, columns = self.rows[top:bottom], self.columns[left:right]
        return replace(self, height=bottom - top, width=right - left, rows=rows, columns=columns)

    def pad(self, shape: tuple[int, int], pad_val: Any) -> Any:
        height, width = shape
        if height < self.height or width < self.width or pad_val != 0:
            return self.settle().pad(shape, pad_val=pad_val)
        rows = np.append(self.rows, np.full(height - self.height, _PADDING))
        columns = np.append(self.columns, np.full(width - self.width, _PADDING))
        return replace(self, height=height, width=width, rows=rows, columns=columns)


def _nearest(indices: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(indices.astype(np.int32), size, interpolation=cv2.INTER_NEAREST).ravel()
