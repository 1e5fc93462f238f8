"""The line that names the data, in a figure or a terminal. It needs no matplotlib."""

from collections.abc import Mapping
from typing import Any


def data_caption(data: Mapping[str, Any]) -> str:
    """Name the data, its classes if there are two, and n."""
    classes = data["classes"]
    which = f"{len(classes)} classes" if classes else "measurements"
    if classes and len(classes) == 2:
        which = f"{classes[0]} versus {classes[1]}"
    return f"{data['name']}, {which}, n = {data['n']:,}"
