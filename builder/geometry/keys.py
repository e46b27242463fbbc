"""How the fields of a geometry are told apart, in the arrays of a view and in the paths of a row."""

from typing import NamedTuple


class Item(NamedTuple):
    """One field of a role that takes a list, such as the second of `masks`."""

    role: str
    number: int


Key = str | Item  # The name of a role, or an item of one that takes a list.


def role_name(key: Key) -> str:
    return key.role if isinstance(key, Item) else key
