"""Makes aiohttp use the proxy variables, as every other Python client does.

Courtesy puts this folder first on PYTHONPATH, so Python imports this at start-up.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec

# Importing typing would slow every start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType


class _AiohttpFinder:
    """Changes the default of trust_env once aiohttp is imported, and never imports it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "aiohttp.client" else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_trust(module: ModuleType) -> None:
            execute(module)
            module.ClientSession.__init__.__kwdefaults__["trust_env"] = True

        spec.loader.exec_module = execute_and_trust  # type: ignore[method-assign]
        return spec


def _run_the_hidden_sitecustomize() -> None:
    """Runs the sitecustomize that Python would have found without this one."""
    here = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    later = folders[folders.index(here) + 1 :] if here in folders else folders
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _AiohttpFinder())
_run_the_hidden_sitecustomize()
