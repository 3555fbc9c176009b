"""The ``mmadapt`` command.

A module in this package is a command if it has ``add_parser(subparsers)``, which adds its parser
and sets ``run`` as a default. ``run(args)`` returns an exit status, or None for success.

To report a user's mistake, raise ``AdaptError`` where it is found. The user sees its message on one
line, and the exit status is 1. Any other error keeps its traceback.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import mmadapt.compat
from mmadapt._cli.mistakes import describe_mistake, did_you_mean


class _Parser(argparse.ArgumentParser):
    """The class of every command's parser too: no abbreviations, and errors on one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{'allow_abbrev': False, **options})

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # argparse leaves these to the outermost parser, which does not know the command's flags.
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            typed, flags = unknown[0].partition('=')[0], list(self._option_string_actions)
            longer = [flag for flag in flags if flag.startswith(typed)]
            hint = did_you_mean(longer[0] if len(longer) == 1 else typed, flags)
            self.error(f'unrecognized arguments: {" ".join(unknown)}.{hint}')
        return parsed, unknown

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        try:
            super()._check_value(action, value)
        except argparse.ArgumentError as error:
            hint = did_you_mean(str(value), map(str, action.choices or ()))
            raise argparse.ArgumentError(action, f'{error.message}.{hint}') from None

    def error(self, message: str) -> NoReturn:
        self.exit(2, f'mmadapt: error: {message} (see `{self.prog} --help`)\n')


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog='mmadapt', description=(mmadapt.__doc__ or '').partition('\n')[0])
    parser.add_argument('--version', action='version', version=f'mmadapt {mmadapt.__version__}')
    subparsers = parser.add_subparsers(title='commands', metavar='COMMAND', required=True)
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f'{__name__}.{found.name}')
        if hasattr(module, 'add_parser'):
            module.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = build_parser().parse_args(argv)
    try:
        return args.run(args) or 0
    except Exception as error:
        mistake = describe_mistake(error)
        if mistake is None or os.environ.get('MMADAPT_TRACEBACK', '0') not in ('', '0'):
            raise
        print(f'mmadapt: error: {mistake}', file=sys.stderr)
        return 1
