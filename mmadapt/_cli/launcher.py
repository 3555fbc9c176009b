"""The flags and the process group of a command that can run on several ranks."""

from __future__ import annotations

import argparse
import os

import torch
from mmengine.config import Config
from mmengine.dist import is_distributed

from mmadapt._core.errors import AdaptError
from mmadapt._faults.restarts import avoid_dead_ranks

_LAUNCHER_VARIABLES = {
    'pytorch': ('RANK', 'torchrun'),
    'slurm': ('SLURM_PROCID', 'srun'),
    'mpi': ('OMPI_COMM_WORLD_LOCAL_RANK', 'mpirun'),
}


def add_launcher_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--launcher', choices=['none', *_LAUNCHER_VARIABLES], help='what started the ranks'
    )
    parser.add_argument(
        '--local-rank',
        '--local_rank',
        type=int,
        default=0,
        metavar='N',
        help='set by torch.distributed.launch',
    )


def apply_launcher_arguments(cfg: Config, args: argparse.Namespace) -> None:
    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    cfg.launcher = args.launcher or cfg.launcher
    if cfg.launcher in _LAUNCHER_VARIABLES:
        variable, starter = _LAUNCHER_VARIABLES[cfg.launcher]
        if variable not in os.environ:
            raise AdaptError(
                f'--launcher {cfg.launcher} needs {variable} to be set. Start it through {starter}.'
            )
        avoid_dead_ranks()


def close_process_group() -> None:
    """Left to the interpreter's exit, the group's threads can abort a run that has succeeded."""
    if is_distributed():
        torch.distributed.destroy_process_group()
