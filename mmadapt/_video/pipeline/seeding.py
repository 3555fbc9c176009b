"""A random stream for each stage of each key, so that any sample can be made at any time."""

from __future__ import annotations

import hashlib
import random

import numpy as np
import torch

from mmadapt._engine.keyed_loader import SampleKey


def seed_stage(seed: int, key: SampleKey, stage: str) -> None:
    """Seed Python's, NumPy's and torch's CPU generators, each independently of the others."""
    name = f'{seed} {key.sample} {key.epoch} {key.repeat} {stage}'
    digest = hashlib.blake2b(name.encode(), digest_size=40).digest()
    random.seed(int.from_bytes(digest[:16], 'little'))
    np.random.seed(np.frombuffer(digest[16:32], '<u4'))
    torch.default_generator.manual_seed(int.from_bytes(digest[32:], 'little'))
