"""One file for each family of ops that `verify` can run."""

from importlib import import_module
from pkgutil import iter_modules

from tolmodel.empirical.family import FAMILIES as FAMILIES

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
