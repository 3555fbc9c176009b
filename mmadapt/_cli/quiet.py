"""Showing a command's progress and its answer, and not the Runner's whole log."""

from __future__ import annotations

import logging
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO

import mmadapt

_PACKAGE = os.path.join(os.path.dirname(os.path.realpath(mmadapt.__file__)), '')


class Progress(logging.Handler):
    """One line on stderr. It has a dot for each message of mmadapt, or on a terminal the latest.

    Attributes:
        warnings: Those that mmadapt has logged and that nobody has seen, ready to print.
    """

    def __init__(self, *, is_verbose: bool) -> None:
        super().__init__()
        self._is_shown = not is_verbose and os.environ.get('RANK', '0') == '0'
        self._is_verbose = is_verbose
        self.warnings: list[str] = []

    def say(self, text: str) -> None:
        if self._is_shown:
            print(text, end='', file=sys.stderr, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        if os.path.realpath(record.pathname).startswith(_PACKAGE) and not self._is_verbose:
            self.say(_in_place(record.getMessage()) if sys.stderr.isatty() else '.')
            if record.levelno >= logging.WARNING:
                self.warnings.append(f'Warning: {record.getMessage()}')

    @contextmanager
    def following(self, logger: logging.Logger) -> Iterator[None]:
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)

    @contextmanager
    def hiding_output(self) -> Iterator[None]:
        """A Runner that is built inside still writes its log file."""
        if self._is_verbose:
            yield
            return
        try:
            with redirect_stdout(StringIO()), warnings.catch_warnings():
                warnings.simplefilter('ignore')
                yield
        except BaseException:
            # No answer will carry them now, and one of them may name the cause.
            self.say(''.join(f'\n{text}' for text in self.warnings))
            raise
        finally:
            self.say('\n')


def _in_place(message: str) -> str:
    """What overwrites a terminal's line. It is cut short, since a wrapped line would stay."""
    line = ' '.join(['Measuring:', *message.split()])
    return f'\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K'


def within_lines(sections: list[list[str]], most: int) -> list[str]:
    """All lines, less the ends of the longest sections if there are too many."""
    longest = max(map(len, sections), default=0)
    while longest > 2 and sum(min(len(each), longest) for each in sections) > most:
        longest -= 1
    lines = []
    for each in sections:
        more = f'  ... and {len(each) - longest + 1} more lines, which --verbose shows'
        lines += each if len(each) <= longest else [*each[: longest - 1], more]
    return lines
