"""Makes aiohttp use the proxy variables, as most other Python clients do."""

from types import ModuleType


def patch(module: ModuleType) -> None:
    module.ClientSession.__init__.__kwdefaults__["trust_env"] = True
