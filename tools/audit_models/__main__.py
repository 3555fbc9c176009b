"""Train one shrunk config of every model family, and check what mmadapt does to it.

Each result is saved as it is found, and a later call goes on from there. docs/models.md has the
method.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import resource
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import mmadapt.compat  # noqa: F401
from tools.audit_models.checks import CHECKS, CONTROLS, PASSES, NoReferenceError, Result
from tools.audit_models.families import NotAuditedError, folders
from tools.audit_models.processes import ChildError, import_toolboxes, in_child
from tools.audit_models.subject import Subject
from tools.audit_models.table import write_table

_ALL = {**CHECKS, **CONTROLS}
_FAMILY_SECONDS = 900


def read(folder: Path) -> Result:
    path = folder / 'result.json'
    return json.loads(path.read_text()) if path.exists() else {}


def audit(family: str, folder: Path, checks: Sequence[str]) -> None:
    results = read(folder)

    def save(**found: object) -> None:
        results.update(found)
        (folder / 'result.part').write_text(json.dumps(results, indent=1) + '\n')
        (folder / 'result.part').rename(folder / 'result.json')

    try:
        subject = Subject(family, folder)
    except NotAuditedError as error:
        save(not_audited=str(error))
        return
    results.pop('not_audited', None)
    save(config=subject.config_name, weights=subject.weights)
    for name in checks:
        start = _children_seconds()
        try:
            result = _ALL[name](subject)
        except NoReferenceError as error:
            result = dict(verdict='no reference', reason=str(error))
            (folder / f'{name}.txt').write_text(getattr(error.__cause__, 'details', ''))
        except ChildError as error:
            kind, _, reason = str(error).partition(': ')
            stops = kind == 'AdaptError' and name == 'exact'
            result = dict(
                verdict='stops' if stops else 'fails', reason=reason if stops else str(error)
            )
            (folder / f'{name}.txt').write_text(error.details)
        save(**{name: dict(result, cpu_seconds=round(_children_seconds() - start, 1))})


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog='python -m tools.audit_models', description=__doc__)
    add = parser.add_argument
    add(
        'names',
        nargs='*',
        metavar='FAMILY',
        help="as in mmdet/fcos or 'mmseg/*'; by default, all. mmdet/fcos:auto names one check",
    )
    add('--part', default='1/1', metavar='I/N', help='the I-th of N equal parts of those')
    add('--checks', nargs='*', choices=_ALL, default=[*CHECKS])
    add(
        '--again',
        choices=('failed', 'checks', 'all'),
        help='repeat the checks that failed or stopped, every check, or the references too',
    )
    add('--out', type=Path, default=Path('work_dirs/model-audit'), help='keeps the results')
    add('--table', type=Path, metavar='PAGE', help='only write the saved results into this page')
    args = parser.parse_args()
    known = [*folders()]
    chosen: dict[str, list[str]] = {}
    for name in args.names or ['*']:
        pattern, _, check = name.partition(':')
        if not fnmatch.filter(known, pattern):
            parser.error(f'no family is named {pattern!r}. Names are as in {known[0]}.')
        if check and check not in _ALL:
            parser.error(f'{check!r} in {name} must be one of {", ".join(_ALL)}.')
        for family in fnmatch.filter(known, pattern):
            checks = [*chosen.get(family, ()), *([check] if check else args.checks)]
            chosen[family] = [*dict.fromkeys(checks)]
    part, _, parts = args.part.partition('/')
    if not (part.isdigit() and parts.isdigit() and 1 <= int(part) <= int(parts)):
        parser.error(f'--part {args.part} must be as in 1/4, with the first number from 1 to N.')
    args.families = dict([*chosen.items()][int(part) - 1 :: int(parts)])
    return args


def _pending(results: Result, checks: list[str], again: str | None) -> list[str] | None:
    """The checks to run; ``None`` if there is nothing to do for the family."""
    if again in ('checks', 'all') or not results:
        return checks
    if 'not_audited' in results:
        return checks if again else None
    verdicts = {name: results.get(name, {}).get('verdict') for name in checks}
    settled = {*PASSES} - {'stops'}
    return [n for n, v in verdicts.items() if not v or (again and v not in settled)] or None


def _describe(results: Result, checks: Sequence[str]) -> str:
    if 'not_audited' in results:
        return f'not audited: {results["not_audited"][:200]}'
    words = [f'{results["weights"] / 1e6:.2f}M weights']
    for name in filter(results.get, checks):
        verdict, reason = results[name]['verdict'], results[name].get('reason')
        words.append(f'{name} {verdict}' + (f' ({reason[:200]})' if reason else ''))
    return ', '.join(words)


def main() -> int:
    args = _parse()
    out = args.out.resolve()
    if args.table:
        write_table(args.table, {family: read(out / family) for family in folders()})
        return 0
    import_toolboxes({family.split('/')[0] for family in args.families})
    has_failed = False
    for family, wanted in args.families.items():
        folder = out / family
        if args.again == 'all':
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        if (checks := _pending(read(folder), wanted, args.again)) is not None:
            start = _children_seconds()
            try:
                in_child(partial(audit, family, folder, checks), _FAMILY_SECONDS)
                outcome = _describe(read(folder), wanted)
            except ChildError as error:
                has_failed, outcome = True, f'the audit itself failed. {error.details or error}'
            print(f'{family} [{_children_seconds() - start:.1f} s]: {outcome}', flush=True)
        results = read(folder)
        has_failed |= any(
            results[name]['verdict'] not in PASSES for name in CHECKS.keys() & results
        )
    return int(has_failed)


if __name__ == '__main__':
    sys.exit(main())
