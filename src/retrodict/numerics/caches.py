"""A mixin that excludes cached properties from copies and pickles."""

from functools import cached_property
from typing import Any


class DropsCaches:
    """Omits cached properties from its state.

    Compiled functions cannot be pickled, and are cheap to rebuild.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
