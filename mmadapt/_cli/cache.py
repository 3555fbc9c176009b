"""``mmadapt cache``: fill, inspect and clear a frame cache."""

from __future__ import annotations

import argparse
import json
import os
from typing import Any

from mmadapt._cli.config import add_config_arguments, load_config
from mmadapt._core.errors import AdaptError
from mmadapt._core.sizes import format_bytes
from mmadapt._video.fill.filler import Filler, Outcome
from mmadapt._video.fill.from_config import build_filler
from mmadapt._video.inventory import inventory
from mmadapt._video.loading.statistics import describe
from mmadapt._video.options import parse_folder
from mmadapt._video.storage import layout, version
from mmadapt._video.storage.folder import FolderStore

_ENDINGS = {
    Outcome.FULL: 'The folder is full.',
    Outcome.RUN_ENDED: 'The run has ended.',
}


def add_parser(subparsers: Any) -> None:
    summary = "fill, inspect or clear FrameCacheHook's folder"
    parser = subparsers.add_parser('cache', help=summary, description=summary)
    actions = parser.add_subparsers(title='actions', metavar='ACTION', required=True)

    def add_action(run: Any) -> argparse.ArgumentParser:
        action = actions.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        action.set_defaults(run=run)
        return action

    add_config_arguments(add_action(fill))
    for run in (info, clear):
        action = add_action(run)
        action.add_argument('dir', metavar='DIR', help="the hook's cache_dir")
        if run is info:
            action.add_argument('--json', action='store_true', help='print it as JSON')


def fill(args: argparse.Namespace) -> None:
    """Make a run's records ahead of it, before it starts or while it trains."""
    cfg = load_config(args)
    num_workers = (cfg.get('train_dataloader') or {}).get('num_workers', 0)
    filler = build_filler(cfg, num_workers)
    budget = filler.budget
    seeds = 'every seed' if budget.job.reads_proxies else f'the seed {budget.job.seed}'
    print(f'Filling {budget.store.root}/{budget.job.namespace} for {seeds}.')
    ending = _run_with_progress(filler, num_workers)
    budget.refresh(now=True)
    if budget.fault:
        raise AdaptError(f'Cannot write to {budget.store.root}: {budget.fault}')
    print(ending)
    if shortage := budget.shortage():
        print(f'It is short of room: {shortage}.')
    _print_namespaces(inventory(budget.store))


def _run_with_progress(filler: Filler, num_workers: int) -> str:
    from rich import progress

    job = filler.budget.job
    columns = (*progress.Progress.get_default_columns(), progress.TimeElapsedColumn())
    # No refresh thread: the workers are forked while the bar is up.
    with progress.Progress(*columns, auto_refresh=False) as display:
        bar = display.add_task('Starting', total=None)
        shown_at = 0.0
        for task, outcome in filler.run(num_workers):
            if outcome in _ENDINGS:
                return _ENDINGS[outcome]
            if task.for_val and filler.val:
                name, done = 'Validation', (task.key.sample + 1) / filler.val.namespace.size
            else:
                name = (
                    'Proxies'
                    if job.reads_proxies
                    else f'Epoch {task.key.epoch + 1}/{job.end_epoch}'
                )
                done = task.deadline % 1 + 1 / filler.train.namespace.size
            display.update(bar, description=name, completed=done, total=1)
            if display.get_time() - shown_at > 0.1:
                shown_at = display.get_time()
                display.refresh()
    return 'Went through every video.' if job.reads_proxies else 'Reached the end of the run.'


def info(args: argparse.Namespace) -> None:
    """Show what a folder holds, and how it has served its runs."""
    store = _open(args.dir)
    try:
        version.folder_name(store.root)
    except OSError as error:
        raise AdaptError(f'Cannot read {store.root}: {error}') from error
    found = inventory(store)
    if args.json:
        print(json.dumps(found, indent=2))
        return
    print(f'{found["folder"]}: {describe(found, found["used_bytes"], found["max_size_bytes"])}')
    _print_namespaces(found)
    for run in found['runs']:
        print(
            f'  {run["work_dir"]} ({run["state"]}, seed {run["seed"]}): '
            f'hit rate {run["hit_rate"]:.1%} over {run["samples"]:.0f} samples'
        )


def clear(args: argparse.Namespace) -> None:
    """Delete what the cache wrote, and nothing else."""
    store = _open(args.dir)
    try:
        freed = store.clear() if os.path.isdir(store.root) else 0
    except OSError as error:
        raise AdaptError(f'Cannot clear {store.root}: {error}') from error
    print(f'Freed {format_bytes(freed)} in {os.path.dirname(store.root)}.')


def _open(name: str) -> FolderStore:
    folder = parse_folder(name, 'DIR')
    if not os.path.isdir(folder):
        raise AdaptError(f'There is no folder {name}.')
    # The log names the inner folder, so people will paste that too.
    inner = os.path.basename(folder) == layout.ROOT_NAME and not os.path.isdir(
        FolderStore(folder).root
    )
    return FolderStore(os.path.dirname(folder) if inner else folder)


def _print_namespaces(found: dict[str, Any]) -> None:
    for namespace in found['views']:
        size = format_bytes(namespace['bytes'])
        kind = 'proxies' if layout.holds_proxies(namespace['name']) else 'records'
        line = f'  {namespace["name"]}: {namespace["records"]} {kind}, {size}'
        if namespace['epochs'] and namespace['name'].startswith('train'):
            line += f', for epochs {namespace["epochs"][0] + 1} to {namespace["epochs"][-1] + 1}'
        print(line)
