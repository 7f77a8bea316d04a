"""Names a user's CompileCache by a number, since a traced product is described by text alone."""

import itertools
import weakref

from .._native import CompileCache

_tokens: weakref.WeakKeyDictionary[CompileCache, int] = weakref.WeakKeyDictionary()
_counter = itertools.count()


def token_of(cache: object, name: str) -> int | None:
    if cache is None:
        return None
    if not isinstance(cache, CompileCache):
        raise TypeError(f"{name} is a {type(cache).__name__}; it must be a fewbits.CompileCache")
    return _tokens.setdefault(cache, next(_counter))


def cache_of(token: int | None) -> CompileCache | None:
    """Returns None for a cache that is gone, as it is where an exported program is loaded."""
    return next((cache for cache, own in list(_tokens.items()) if own == token), None)
