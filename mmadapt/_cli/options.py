"""``--cfg-options``: mmengine's syntax, plus dicts. Values are parsed, never evaluated."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from typing import Any

from mmengine.config import DictAction

_HOLDS_A_DICT = re.compile(r"""(^['"]?|[\[(,])\s*(dict\(|\{\s*['"])""")
_QUOTED = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)")""")
_BARE = re.compile(r"""\s*([^\s,()\[\]{}='"][^,()\[\]{}='"]*)""")
_KEYWORD = re.compile(r'\s*(\w+)\s*=')


class OptionsAction(argparse.Action):
    """Collects ``KEY=VALUE`` pairs in a dict, over any number of uses of the option."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        options = dict(getattr(namespace, self.dest, None) or {})
        for pair in values:
            key, equals, text = pair.partition('=')
            if not equals or not re.fullmatch(r'[^\s.()\[\]]+(\.[^\s.()\[\]]+)*', key):
                raise argparse.ArgumentError(
                    self, f'{pair!r} is not KEY=VALUE; put quotes around a pair that has spaces'
                )
            try:
                options[key] = parse_value(text)
            except ValueError as error:
                raise argparse.ArgumentError(self, f'cannot read {pair!r}: {error}') from None
        setattr(namespace, self.dest, options)


def parse_value(text: str) -> Any:
    """Read a value as mmengine does, unless it holds a dict, which mmengine reads as text."""
    if not _HOLDS_A_DICT.search(text):
        return _parse_as_upstream(text)
    text = text.strip()
    if text[0] == text[-1] and text[0] in '\'"':
        text = text[1:-1]
    reader = _Reader(text)
    values = [reader.value()]
    while reader.take(','):
        values.append(reader.value())
    if reader.rest.strip():
        raise reader.expected('the end')
    return values if len(values) > 1 else values[0]


def _parse_as_upstream(text: str) -> Any:
    parsed = argparse.Namespace()
    try:
        DictAction([], 'options')(None, parsed, [f'value={text}'])
    except (AssertionError, RecursionError):
        raise ValueError('its brackets do not match') from None
    return parsed.options['value']


class _Reader:
    """Reads nested literals in which strings need no quotes, since a shell strips them."""

    def __init__(self, text: str) -> None:
        self.rest = text

    def value(self) -> Any:
        if self.take('dict('):
            return dict(self._items(self._keyword_item, ')'))
        if self.take('{'):
            return dict(self._items(self._mapping_item, '}'))
        if self.take('['):
            return self._items(self.value, ']')
        if self.take('('):
            return tuple(self._items(self.value, ')'))
        if (text := self._match(_QUOTED)) is not None:
            return text
        if (text := self._match(_BARE)) is not None:
            value = _parse_as_upstream(text)
            if isinstance(value, str):
                return None if value == 'null' else text.strip()
            return value
        raise self.expected('a value')

    def take(self, token: str) -> bool:
        rest = self.rest.lstrip()
        if rest.startswith(token):
            self.rest = rest[len(token) :]
        return rest.startswith(token)

    def expected(self, what: str) -> ValueError:
        place = f'before {self.rest.strip()!r}' if self.rest.strip() else 'at the end'
        return ValueError(f'expected {what} {place}')

    def _items(self, read_item: Callable[[], Any], closer: str) -> list[Any]:
        items = []
        while not self.take(closer):
            items.append(read_item())
            if not self.take(',') and not self.rest.lstrip().startswith(closer):
                raise self.expected(f"',' or {closer!r}")
        return items

    def _keyword_item(self) -> tuple[str, Any]:
        key = self._match(_KEYWORD)
        if key is None:
            raise self.expected('name=value')
        return key, self.value()

    def _mapping_item(self) -> tuple[str, Any]:
        key = self._match(_QUOTED)
        if key is None or not self.take(':'):
            raise self.expected("'name': value")
        return key, self.value()

    def _match(self, pattern: re.Pattern[str]) -> str | None:
        match = pattern.match(self.rest)
        if match is None:
            return None
        self.rest = self.rest[match.end() :]
        return match[match.lastindex or 0]
