"""Finding the installed toolboxes."""

import importlib.util
import os

from mmengine.config.utils import MODULE2PACKAGE


def package_folder(package: str) -> str | None:
    """Find a package by its module's or its distribution's name, without importing it."""
    modules = {distribution: module for module, distribution in MODULE2PACKAGE.items()}
    spec = importlib.util.find_spec(modules.get(package, package))
    return os.path.dirname(spec.origin) if spec and spec.origin else None
