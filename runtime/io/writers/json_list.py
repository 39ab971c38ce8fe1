"""Streams a JSON object with one long list, which is never held in memory."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import Any


@contextmanager
def open_json_list(
    path: Path, header: Mapping[str, Any], key: str, footer: Callable[[], Mapping[str, Any]] = dict
) -> Iterator[Callable[[Any], None]]:
    """Write a JSON object to `path`, and yield a function that appends an item to its list `key`.

    The fields of `header` precede the list. Those of `footer()`, called on exit, follow it. An item
    that contains NaN raises `ValueError`.
    """
    separators = chain(["\n"], repeat(",\n"))

    def append(item: Any) -> None:
        file.write(next(separators) + json.dumps(item, allow_nan=False))

    with path.open("w", encoding="ascii") as file:
        file.write(json.dumps({**header, key: []})[:-2])
        yield append
        trailing_fields = (
            f",\n{json.dumps(name)}: {json.dumps(x)}" for name, x in footer().items()
        )
        file.write("\n]" + "".join(trailing_fields) + "}\n")


def drop_none(**fields: Any) -> dict[str, Any]:
    """Return the `fields` whose value is not None."""
    return {name: value for name, value in fields.items() if value is not None}
