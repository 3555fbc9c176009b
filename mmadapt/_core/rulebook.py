"""Finding the rules of a class: in the table, in its ``batch_size_rules``, and in ``rules=``."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from mmadapt._core import rules
from mmadapt._core.errors import AdaptError
from mmadapt._core.rules import Field, Row
from mmadapt._core.sizes import is_unset

# By class name, the word for each of its settings.
UserRules = Mapping[str, Mapping[str, str]]

_TABLES = {
    'hook': rules.HOOKS,
    'scheduler': rules.SCHEDULERS,
    'model': rules.MODELS,
    'constructor': rules.CONSTRUCTORS,
}


@dataclass(frozen=True)
class ClassFacts:
    """What the rules need to know of a class.

    Attributes:
        names: Its name and those of its bases, nearest first.
        declarations: The ``batch_size_rules`` of those of them that have one.
        arguments: Its constructor's arguments, each with its default or ``None``.
        unaudited: The arguments that code outside the audited packages adds.
    """

    names: Sequence[str]
    declarations: Mapping[str, Any] = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)
    unaudited: Sequence[str] = ()


def parse_rules(value: Any) -> dict[str, dict[str, str]]:
    """The option ``rules``, checked and in one spelling."""
    if is_unset(value):
        return {}
    if not isinstance(value, Mapping):
        raise AdaptError(
            f"rules={value!r} must be a dict by class name, as in dict(MyHook=dict(start='"
            "iterations'))."
        )
    parsed = {}
    for key, settings in value.items():
        name = getattr(key, '__name__', str(key)).strip().rsplit('.', 1)[-1]
        parsed[name] = _parse_settings(settings, f'rules.{name}')
    return parsed


def _parse_settings(settings: Any, source: str) -> dict[str, str]:
    if not isinstance(settings, Mapping):
        raise AdaptError(f"{source}={settings!r} must be a dict, as in dict(start='iterations').")
    parsed = {}
    for name, typed in settings.items():
        word = parsed[str(name)] = str(typed).strip().lower()
        if word not in rules.WORDS:
            close = get_close_matches(word, rules.WORDS, n=1)
            raise AdaptError(
                f'{source}.{name}={typed!r} must be one of {", ".join(map(repr, rules.WORDS))}.'
                + (f' Did you mean {close[0]!r}?' if close else '')
            )
    return parsed


def table_row(role: str, names: Sequence[str]) -> Row | None:
    """The table's row for the nearest of these classes that has one."""
    if role == 'scheduler':
        names = [re.sub(f'({"|".join(rules.SCHEDULER_SUFFIXES)})$', '', name) for name in names]
    return next((_TABLES[role][name] for name in names if name in _TABLES[role]), None)


@dataclass(frozen=True)
class RuleBook:
    """The table with what a run adds to it.

    Attributes:
        user_rules: From :func:`parse_rules`. They win over a class's own, and those over the table.
        counts_iterations: Whether the run's loop does.
    """

    user_rules: UserRules = field(default_factory=dict)
    counts_iterations: bool = True

    def row(self, role: str, facts: ClassFacts) -> Row:
        row = table_row(role, facts.names) or Row()
        fields = dict(row.fields) if self.counts_iterations or not row.iteration_loop_only else {}
        for name, word in self._declared(facts).items():
            kind = rules.WORDS[word]
            if name in fields:
                fields[name] = replace(fields[name], kind=kind, only_if=None)
            else:
                fields[name] = Field(kind, facts.arguments.get(name), declared=True)
        return replace(row, fields=fields)

    def gap(self, role: str, facts: ClassFacts) -> str | None:
        """Words for a class that may have settings which no rule covers."""
        name = facts.names[0]
        if facts.declarations or name in self.user_rules or table_row(role, [name]):
            return None
        if role == 'model':
            covered = self.row(role, facts).fields
            suspects = filter(rules.LOOKS_BATCH_DEPENDENT.search, facts.unaudited)
            arguments = ', '.join(each for each in suspects if each not in covered)
            return f'the module {name} ({arguments})' if arguments else None
        if role == 'scheduler':
            known = next((base for base in facts.names if table_row(role, [base])), None)
            shared = f'what it shares with {known} is' if known else 'its begin and end are'
            return f'the scheduler {name} (only {shared} rescaled)'
        return f'the {"hook" if role == "hook" else "optimizer constructor"} {name}'

    def _declared(self, facts: ClassFacts) -> dict[str, str]:
        declared = {}
        for name in reversed(facts.names):
            own = facts.declarations.get(name, {})
            declared.update(_parse_settings(own, f'{name}.batch_size_rules'))
        for name in reversed(facts.names):
            declared.update(self.user_rules.get(name, {}))
        return declared


def describe_gaps(gaps: Mapping[str, str]) -> str:
    """One warning, from the words for each class by its name."""
    *words, last = map(repr, rules.WORDS)
    return (
        f'The run is rescaled, but mmadapt has no rule for {", ".join(gaps.values())}. Any '
        'iteration count, LR or momentum of theirs stays as it is. Declare such settings in the '
        "class, as in batch_size_rules = dict(start='iterations'), or give AutoBatchSizeHook "
        f"rules=dict({next(iter(gaps))}=dict(start='iterations')). A setting is "
        f'{", ".join(words)} or {last}, and an empty dict says that the class has none.'
    )
