"""How the cache and its policy name a record in the store."""

from typing import NamedTuple


class Address(NamedTuple):
    namespace: str
    epoch: int
    sample: int
