from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overriding(owner: object, replacement: Callable[..., Any], method: str = "forward") -> Iterator[None]:
    """Replaces a method of this one object for a while."""
    earlier = vars(owner).get(method)
    vars(owner)[method] = replacement
    try:
        yield
    finally:
        vars(owner).pop(method, None)
        if earlier is not None:
            vars(owner)[method] = earlier
