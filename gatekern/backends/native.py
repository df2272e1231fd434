"""Loads the compiled modules, and explains their absence."""

import importlib
import importlib.metadata
from pathlib import Path
from types import ModuleType

from .base import Unavailable

_PACKAGE = Path(__file__).resolve().parents[1]


def load(name: str, when_missing: str) -> ModuleType:
    try:
        return importlib.import_module(f"gatekern.{name}")
    except ModuleNotFoundError:
        raise Unavailable(_shadowed(name) or when_missing) from None
    except ImportError as error:
        raise Unavailable(f"gatekern.{name} was built but does not load: {error}") from error


def _shadowed(name: str) -> str | None:
    for distribution in importlib.metadata.distributions(name="gatekern"):
        installed = Path(str(distribution.locate_file("gatekern"))).resolve()
        if installed != _PACKAGE and any(installed.glob(f"{name}.*")):
            return (
                f"the unbuilt checkout {_PACKAGE} shadows the build installed at {installed}; "
                "run Python from another folder, or build the checkout with `pip install -e .`"
            )
    return None
