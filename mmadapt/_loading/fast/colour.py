"""The colour jitters, on bytes, where stock converts every pixel to a wider type and back.

OpenCV's conversion from HSV rounds by a pixel's place in its row, so these always work on the
whole image, and no later crop reaches back through them.
"""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np

from mmadapt._loading.fast.deferred import settle
from mmadapt._loading.fast.images import is_deferrable, pixels_of
from mmadapt._loading.fast.twin import Twin, twin_of

_LEVELS = np.arange(256, dtype=np.uint8)
_HUES = 180


def _shift(hsv: np.ndarray, hue: int, saturation: int = 0, value: int = 0) -> None:
    """Add to each channel. The hue goes round, and the others stop at 0 and 255.

    NumPy is fastest on whole rows of bytes: these passes together take less than one lookup.
    """
    rows = hsv.reshape(len(hsv), -1)

    def row(pixel: Any) -> np.ndarray:
        return np.tile(np.asarray(pixel).astype(np.uint8), hsv.shape[1])

    def add(*amounts: int) -> None:
        steps = np.clip(amounts, -255, 255)
        np.maximum(rows, row(np.maximum(-steps, 0)), out=rows)
        np.minimum(rows, row(np.minimum(255 - steps, 255)), out=rows)
        np.add(rows, row(steps), out=rows)  # Bytes wrap, so this subtracts too.

    if saturation or value:
        add(0, saturation, value)
    # Where the sum stays under 180, this difference wraps around 256 and is the larger.
    difference = rows - row([_HUES - hue % _HUES, 0, 0])
    add(hue % _HUES, 0, 0)
    np.minimum(rows, difference, out=rows)


class _OnColourImages(Twin):
    def accepts(self, results: dict) -> bool:
        return is_deferrable(results.get('img'))


@twin_of('mmdet.YOLOXHSVRandomAug')
class HsvJitter(_OnColourImages):
    def transform(self, results: dict) -> dict:
        hue, saturation, value = self._get_hsv_gains().tolist()
        image = settle(results, 'img')['img']  # Stock writes into the image that it is given.
        hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
        _shift(hsv, hue, saturation, value)
        cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR, dst=image)
        return results


@twin_of('mmseg.PhotoMetricDistortion')
class PhotometricJitter(_OnColourImages):
    def convert(self, image: Any, **options: Any) -> np.ndarray:
        return cv2.LUT(pixels_of(image), super().convert(_LEVELS, **options))

    def saturation(self, image: Any) -> Any:
        if not np.random.randint(2):
            return image
        factor = np.random.uniform(self.saturation_lower, self.saturation_upper)
        hsv = cv2.cvtColor(pixels_of(image), cv2.COLOR_BGR2HSV)
        cv2.insertChannel(self.convert(cv2.extractChannel(hsv, 1), alpha=factor), hsv, 1)
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)

    def hue(self, image: Any) -> Any:
        if not np.random.randint(2):
            return image
        hsv = cv2.cvtColor(pixels_of(image), cv2.COLOR_BGR2HSV)
        _shift(hsv, np.random.randint(-self.hue_delta, self.hue_delta))
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
