"""A random stream for each stage of each visit, so that any sample can be made at any time."""

from __future__ import annotations

import hashlib
import random

import numpy as np
import torch

from mmadapt._engine.visits import Visit


def start_stream(seed: int, visit: Visit, stage: str) -> None:
    """Seed Python's, NumPy's and torch's CPU generators, each independently of the others."""
    name = f'{seed} {visit.sample} {visit.epoch} {visit.repeat} {stage}'
    digest = hashlib.blake2b(name.encode(), digest_size=40).digest()
    random.seed(int.from_bytes(digest[:16], 'little'))
    np.random.seed(np.frombuffer(digest[16:32], '<u4'))
    torch.default_generator.manual_seed(int.from_bytes(digest[32:], 'little'))
