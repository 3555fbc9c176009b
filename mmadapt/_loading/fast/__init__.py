"""Faster versions of stock transforms. This package needs mmcv and OpenCV."""
