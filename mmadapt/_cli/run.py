"""``mmadapt run``: any script, with the repairs applied before its first import."""

from __future__ import annotations

import argparse
import multiprocessing.spawn
import runpy
import sys
from typing import Any

from mmengine.config.utils import MODULE2PACKAGE

from mmadapt import compat
from mmadapt._cli.launcher import close_process_group
from mmadapt._cli.paths import locate, locate_config
from mmadapt._engine.patch import Patch


def add_parser(subparsers: Any) -> None:
    summary = 'run a Python script with the compatibility repairs applied'
    parser = subparsers.add_parser('run', help=summary, description=summary)
    parser.add_argument(
        'script', metavar='SCRIPT', help="a file, or one of a toolbox's own: mmdet::tools/test.py"
    )
    # As a positional, REMAINDER counts as required, and would be named beside a missing SCRIPT.
    parser.add_argument(
        'arguments', nargs=argparse.REMAINDER, metavar='ARG', help='passed to the script'
    ).required = False
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    script = locate(args.script, 'script')
    stock_preparation = multiprocessing.spawn.get_preparation_data

    def preparation(name: str) -> dict[str, Any]:
        # A spawned process imports the script before it unpickles anything but this.
        return {**stock_preparation(name), compat.__name__: compat.ImportOnUnpickling()}

    with (
        Patch(sys, 'argv', [str(script), *map(_resolve_config, args.arguments)]),
        Patch(sys, 'path', [str(script.resolve().parent), *sys.path]),
        Patch(multiprocessing.spawn, 'get_preparation_data', preparation),
    ):
        runpy.run_path(str(script), run_name='__main__')
    close_process_group()


def _resolve_config(argument: str) -> str:
    toolbox, separator, _ = argument.partition('::')
    return str(locate_config(argument)) if separator and toolbox in MODULE2PACKAGE else argument
