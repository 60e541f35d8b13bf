"""Infer a simulation's unknown inputs from measurements, with checked uncertainty.

The public names are listed in `__init__.pyi`. Each is loaded on first use, since JAX takes a
second to import and a black box never needs it. Every public function is wrapped here in
`convert_errors`, so that it raises only `RetrodictError`.
"""

from types import FunctionType as _FunctionType

import lazy_loader

from retrodict.errors import convert_errors as _convert_errors

_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    attribute = _import_attribute(name)
    if isinstance(attribute, _FunctionType):
        attribute = _convert_errors(attribute)
        attribute.__module__ = __name__  # pickle finds a function by its module and name
    globals()[name] = attribute
    return attribute
