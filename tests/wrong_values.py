"""A JSON document with each of its values, in turn, of a wrong type."""

WRONG = (None, "x", -1, 10**400, [1], [[None]], {"a": 1})


def mutations(value):
    """Of a list, only the first item is changed."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: wrong} for wrong in (*WRONG, *mutations(item)))
    elif isinstance(value, list) and value:
        yield from ([wrong, *value[1:]] for wrong in (*WRONG, *mutations(value[0])))
