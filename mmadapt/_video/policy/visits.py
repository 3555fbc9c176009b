"""When a sample will be read from this folder.

The sampler moves a sample between ranks from epoch to epoch. Where each machine has a disk of its
own, a record is of use only if the sample comes back to this one. So a window counts the sample's
visits here, and not epochs: 2b + 1 of them fit the budget, however many machines there are.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
from mmengine.dataset import InfiniteSampler
from torch.utils.data import DataLoader

from mmadapt._engine.keyed_loader import SampleKey, epoch_orders, samples_like
from mmadapt._video.policy.windows import window_length
from mmadapt._video.storage.jobs import Job

# One sample waits for all of a window's records. With a few videos, a long run and a large budget
# that would take minutes, to save the last 1% of the decodes.
LONGEST_WINDOW = 128


class Visits:
    """The epochs in which the job's ranks that use this folder read each sample.

    Args:
        job: The job. If it names ``ranks``, the others have folders of their own.
        loader: Its training loader. Without one, every sample visits in every epoch.
    """

    def __init__(self, job: Job, loader: DataLoader | None = None) -> None:
        self._job = job
        self._bits = _visit_bits(job, loader) if loader is not None and job.world_size else None

    def of(self, sample: int) -> Sequence[int]:
        if self._bits is None:
            return range(self._job.end_epoch)
        return np.flatnonzero(self._bits[:, sample // 8] & (128 >> sample % 8)).tolist()

    def after(self, key: SampleKey) -> Sequence[int]:
        epochs = self.of(key.sample)
        return epochs[bisect.bisect(epochs, key.epoch) :]

    def to_serve(self, key: SampleKey, budget_epochs: float, mean_length: float) -> Sequence[int]:
        """A window, or the rest of the run if the budget holds it."""
        job = self._job
        if budget_epochs < (job.end_epoch - key.epoch - 1) * job.share:
            return self.window(key, min(mean_length, LONGEST_WINDOW))
        return self.after(key)[: LONGEST_WINDOW - 1]

    def window(self, key: SampleKey, mean_length: float) -> Sequence[int]:
        """The later epochs that a decode for ``key`` should serve too."""
        epochs = self.of(key.sample)
        visit = bisect.bisect_left(epochs, key.epoch)
        cold = visit == bisect.bisect_left(epochs, self._job.first_epoch)
        return epochs[visit + 1 : visit + window_length(key.sample, visit, mean_length, cold=cold)]


def _visit_bits(job: Job, loader: DataLoader) -> np.ndarray:
    """A bit for each epoch and sample: 3 MB for 100 epochs of Kinetics-400."""
    size = len(loader.dataset)  # type: ignore[arg-type]
    is_here = np.isin(np.arange(job.world_size), job.ranks)
    bits = np.zeros((job.end_epoch, -(-size // 8)), np.uint8)
    for epoch, order in enumerate(itertools.islice(epoch_orders(loader), job.end_epoch)):
        first = epoch * size if samples_like(loader, InfiniteSampler) else 0
        visits = np.zeros(size, bool)
        visits[order] = is_here[np.arange(first, first + len(order)) % job.world_size]
        bits[epoch] = np.packbits(visits)
    return bits
