"""The ways to choose which weights go and where new ones grow. Each file registers one."""

import importlib
import pkgutil

from sparselayers.pruning.methods.base import GROWTHS, METHODS, Growth, Job, Method, register

__all__ = ["GROWTHS", "METHODS", "Growth", "Job", "Method", "register"]

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
