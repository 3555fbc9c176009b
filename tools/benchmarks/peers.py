"""Compare mmadapt's batch-size search with OTX's, Lightning's and accelerate's.

All of them search on the same simulated device; nothing here runs on a GPU. The first call
installs the peers into .envs/peers, and leaves the stack as it is. Prints Markdown tables, and
exits with 1 if mmadapt misses one of its targets.

Usage: .envs/modern/bin/python tools/benchmarks/peers.py [--cases-per-kind N] [--csv FILE]
"""

from __future__ import annotations

import argparse
import csv
import gc
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from peers_device import (
    KINDS,
    UNFORESEEABLE,
    Case,
    Device,
    NoAnswerError,
    draw_case,
    worked_examples,
)
from peers_finders import CAN_GROW, FINDERS

sys.path.append(str(Path(__file__).resolve().parents[1]))
from setup_env import ROOT, STACKS, pip_install, run_step

COLUMNS = ['Search', 'Trials', 'Samples', 'OOMs', 'Memory used', 'Runs that die']


class Outcome(NamedTuple):
    kind: str
    case: str
    finder: str
    batch_size: int | None
    trials: int
    samples: int
    ooms: int
    # The run's peak, as a share of the available memory. None if the run dies or never starts.
    memory: float | None


def install_peers() -> None:
    if sys.version_info < (3, 11):
        sys.exit('The peers need Python 3.11 and a recent torch: use the modern stack.')
    folder, pins = ROOT / '.envs' / 'peers', STACKS / 'peers.txt'

    def install() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        pip_install(sys.executable, '--no-deps', '--no-compile', '--target', folder, '-r', pins)

    run_step(folder / '.stamp', [pins], install)
    sys.path.insert(0, str(folder))


def run_case(kind: str, case: Case, finder: str) -> Outcome:
    device, run = Device(case), Device(case)
    try:
        size = FINDERS[finder](device)
    except NoAnswerError:
        size = None
    memory = None
    if size:
        try:
            run.train(size)
            memory = run.peak / case.available
        except RuntimeError:
            pass
    return Outcome(
        kind, case.name, finder, size, device.trials, device.samples, device.ooms, memory
    )


def summarise(outcomes: Iterable[Outcome]) -> list[list[str]]:
    outcomes, rows = list(outcomes), []
    for finder in FINDERS:
        own = [each for each in outcomes if each.finder == finder]
        shares = [each.memory for each in own if each.memory is not None]
        rows.append(
            [
                finder,
                f'{mean(each.trials for each in own):.1f}',
                f'{mean(each.samples for each in own):,.0f}',
                str(sum(each.ooms for each in own)),
                f'{mean(shares):.1%}' if shares else '-',
                str(len(own) - len(shares)),
            ]
        )
    return rows


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f'\n{title}\n')
    for row in (header, ['---'] * len(header), *rows):
        print(f'| {" | ".join(row)} |')


def check_targets(outcomes: Sequence[Outcome]) -> bool:
    own = {finder: [each for each in outcomes if each.finder == finder] for finder in FINDERS}
    trials = {finder: mean(each.trials for each in own[finder]) for finder in CAN_GROW}
    ooms = {finder: sum(each.ooms for each in own[finder]) for finder in FINDERS}
    peers = [finder for finder in FINDERS if not finder.startswith('mmadapt')]
    ours, theirs = ([each.memory for each in own[name]] for name in ('mmadapt full', 'OTX Full'))
    both = [pair for pair in zip(ours, theirs) if None not in pair]
    paired = [mean(shares) for shares in zip(*both)]
    targets = {
        'fewest trials of the searches that can grow': min(trials, key=trials.get) == CAN_GROW[0],
        'fewest OOMs': ooms['mmadapt full'] < min(ooms[finder] for finder in peers),
        'no run dies': None not in ours + [each.memory for each in own['mmadapt safe']],
        'as much memory as OTX Full': mean(filter(None, ours)) >= mean(filter(None, theirs)),
        f'and in the {len(both)} cases that both survive ({paired[0]:.1%}, {paired[1]:.1%})': (
            paired[0] >= paired[1]
        ),
    }
    print()
    for target, met in targets.items():
        print(f'{"met   " if met else "MISSED"} {target}')
    return all(targets.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--cases-per-kind', type=int, default=25, metavar='N')
    parser.add_argument('--first-seed', type=int, default=0, metavar='N')
    parser.add_argument('--csv', type=Path, metavar='FILE', help='write every case to this file')
    args = parser.parse_args()
    if args.cases_per_kind < 1:
        parser.error('--cases-per-kind must be 1 or more')
    install_peers()

    examples = [[run_case('', case, finder) for finder in CAN_GROW] for case in worked_examples()]
    print_table(
        'Worked examples',
        ['Case', *CAN_GROW],
        (
            [row[0].case, *(f'{each.batch_size} in {each.trials}' for each in row)]
            for row in examples
        ),
    )
    # The peers collect garbage around every trial; spare them a walk over all that is imported.
    gc.freeze()

    seeds = range(args.first_seed, args.first_seed + args.cases_per_kind)
    outcomes, rows = [], []
    for kind in (*KINDS, UNFORESEEABLE):
        print(f'{kind} ...', file=sys.stderr, flush=True)
        found = [run_case(kind, draw_case(kind, seed), name) for seed in seeds for name in FINDERS]
        outcomes += found
        rows += [[kind if index == 0 else '', *row] for index, row in enumerate(summarise(found))]
    counted = [each for each in outcomes if each.kind != UNFORESEEABLE]
    print_table(f'All {len(KINDS) * len(seeds)} foreseeable cases', COLUMNS, summarise(counted))
    print_table(f'By kind, {len(seeds)} cases each', ['Kind', *COLUMNS], rows)
    if args.csv:
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        with args.csv.open('w', newline='') as file:
            csv.writer(file).writerows([Outcome._fields, *outcomes])
    sys.exit(0 if check_targets(counted) else 1)


if __name__ == '__main__':
    main()
