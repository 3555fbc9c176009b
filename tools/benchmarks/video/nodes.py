"""A simulation of the decodes per sample when each node has a disk of its own.

    python tools/benchmarks/video/nodes.py [--nodes 1 2 4 8] [--budget 11] [--epochs 256]

It uses mmengine's sampler and the cache's own windows, but no videos and no files.
tests/video/policy/test_nodes.py compares it with two real ranks.
"""

from __future__ import annotations

import argparse
import itertools

from mmengine.dataset import DefaultSampler
from torch.utils.data import DataLoader

from mmadapt._engine.keyed_loader import SampleKey, epoch_orders
from mmadapt._video.policy.visits import Visits
from mmadapt._video.policy.windows import mean_window
from mmadapt._video.storage.jobs import Job


def decodes_per_sample(nodes: int, budget: float, epochs: int, videos: int, seed: int = 0) -> float:
    """Each node has one rank, and room for ``budget`` records per video of the dataset."""
    samples = range(videos)
    loader = DataLoader(samples, sampler=DefaultSampler(samples, seed=seed))
    orders = list(itertools.islice(epoch_orders(loader), epochs))
    decodes = 0
    for rank in range(nodes):
        job = Job(0, end_epoch=epochs, ranks=[rank], world_size=nodes)
        visits, held = Visits(job, loader), set()
        for epoch, order in enumerate(orders):
            for sample in order[rank::nodes]:
                key = SampleKey(sample, epoch)
                if key in held:
                    held.remove(key)
                    continue
                decodes += 1
                later = visits.to_serve(key, budget, mean_window(budget))
                room = int(budget * videos) - len(held)
                held.update(SampleKey(sample, coming) for coming in later[:room])
    return decodes / (epochs * videos)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('--nodes', type=int, nargs='+', default=[1, 2, 4, 8])
    parser.add_argument('--budget', type=float, nargs='+', default=[3.5, 11], help='b, per node')
    parser.add_argument('--epochs', type=int, default=256)
    parser.add_argument('--videos', type=int, default=1600)
    args = parser.parse_args()
    for budget in args.budget:
        shares = [decodes_per_sample(each, budget, args.epochs, args.videos) for each in args.nodes]
        for nodes, share in zip(args.nodes, shares):
            print(f'b = {budget}, {nodes} nodes: {share:.3f} ({share / shares[0]:.2f}x), simulated')


if __name__ == '__main__':
    main()
