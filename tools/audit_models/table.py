"""The audit's results as the tables of docs/models.md."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from tools.audit_models.checks import CHECKS, Result
from tools.audit_models.families import TOOLBOXES
from tools.audit_models.samples import BATCH_SIZE, STEPS

MARKER = '<!-- The audit writes the rest of this page. -->'
_TITLES = dict(exact='`exact`', auto='`auto`', remedies='Remedies', full='`full`')


def write_table(page: Path, results: Mapping[str, Result]) -> None:
    """Replace what follows the marker in the page."""
    audited = {family: each for family, each in results.items() if each.keys() & CHECKS.keys()}
    lines = [page.read_text().partition(MARKER)[0] + MARKER, '', '## Results', '']
    lines += [f'Of {len(results)} config folders, {len(audited)} were trained.', '']
    lines += _summary(audited)
    for toolbox in TOOLBOXES:
        own = {name: each for name, each in audited.items() if name.startswith(f'{toolbox}/')}
        lines += ['', f'### {toolbox}', '', *_families(own)] if own else []
    lines += ['', '### Reasons', '', *_reasons(audited)]
    left = {family: each for family, each in results.items() if family not in audited}
    lines += ['', '## Families that were not trained', '', *_left_out(left)]
    page.write_text('\n'.join(lines) + '\n')


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [f'| {" | ".join(row)} |' for row in (header, ['---'] * len(header), *rows)]


def _verdict(results: Result, check: str) -> str:
    return results.get(check, {}).get('verdict', 'not run').replace('sqrt(k)', '√k')


def _summary(audited: Mapping[str, Result]) -> list[str]:
    rows = []
    for check, title in _TITLES.items():
        counts = Counter(_verdict(each, check) for each in audited.values()).most_common()
        words = [f'{verdict}: {count} ({count / len(audited):.1%})' for verdict, count in counts]
        rows.append([title, ', '.join(words)])
    return _table(['Check', 'Families'], rows)


def _families(audited: Mapping[str, Result]) -> list[str]:
    rows = []
    for family, results in audited.items():
        cells = {check: _verdict(results, check) for check in _TITLES}
        if results.get('exact', {}).get('plan', {}).get('lockstep'):
            cells['exact'] += ', in lockstep'
        if 'merged_steps' in (auto := results.get('auto', {})):
            cells['auto'] += f', {_pieces(auto)}'
        name, config = family.partition('/')[2], results['config'].removesuffix('.py')
        rows.append([name, f'`{config}`', *cells.values()])
    return _table(['Family', 'Config', *_TITLES.values()], rows)


def _pieces(auto: Result) -> str:
    if auto['piece_size'] == BATCH_SIZE:
        return 'own micro-batches'
    return 'merged' if auto['merged_steps'] == STEPS else 'goes back'


def _reasons(audited: Mapping[str, Result]) -> list[str]:
    rows = [
        [family, title, _verdict(results, check), _short(reason)]
        for family, results in audited.items()
        for check, title in _TITLES.items()
        if (reason := results.get(check, {}).get('reason'))
    ]
    return _table(['Family', 'Check', 'Result', 'Reason'], rows)


def _left_out(left: Mapping[str, Result]) -> list[str]:
    by_reason = defaultdict(list)
    for family, results in left.items():
        by_reason[_why_left_out(results)].append(family)
    return _table(
        ['Reason', 'Families'], [[why, ', '.join(names)] for why, names in by_reason.items()]
    )


def _why_left_out(results: Result) -> str:
    reason = results.get('not_audited', 'It has not been run yet')
    if 'shrunk model' in reason:
        return "The audit's rules do not shrink it into a model that trains"
    if 'install clip' in reason:
        return 'It needs `clip`, which the stack lacks'
    if 'DRN' in reason:
        return "mmaction2's wheel lacks its code"
    if 'pip install -r' in reason:
        return "It needs its toolbox's optional packages, which the stack lacks"
    if package := re.search(r'pip install (?:-U )?"?([\w\-\[\]]+)', reason):
        return f'It needs `{package[1]}`, which the stack lacks'
    if 'device cpu not' in reason:
        return 'It has an operator that mmcv lacks on the CPU'
    return _short(re.sub(r'^\w+Error: ', '', reason))


def _short(reason: str) -> str:
    """One line, without the advice that a message ends in."""
    reason = ' '.join(reason.split()).replace('|', '/')
    reason = re.sub(
        r"^(mode='exact' cannot reproduce this recipe here|Unlike .*? devices)[:,] ", '', reason
    )
    return re.split(r'\. (?=[A-Z])', reason)[0].rstrip('.')
