"""A fusion executor for Lightning Thunder, and a backend for torch.compile."""

import gc
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

import _thunder_fuser_compat

from . import source  # noqa: F401  # It notes when the package was imported.
from .debug_options import options

if TYPE_CHECKING:
    from .executor import fuser_ex
    from .inspection import fusions, why_unfused
    from .profiling import profile
    from .runtime.errors import FusionError

__version__ = "0.2.0"
__all__ = ["FusionError", "fuser_ex", "fusions", "options", "profile", "why_unfused"]

_HOMES = {
    "FusionError": ".runtime.errors",
    "fuser_ex": ".executor",
    "fusions": ".inspection",
    "profile": ".profiling",
    "why_unfused": ".inspection",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _register_executor() -> None:
    from .diagnostics.versions import warn_of_untested_torch

    warn_of_untested_torch()
    # What an import makes is no garbage, and a full collection with torch loaded would take as long as the rest.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        import_module(".executor", __name__)
    except Exception as error:  # This runs inside `import thunder`, which must work. Asking for `fuser_ex` raises it.
        warnings.warn(f"thunder_fuser could not register its executor: {error!r}", RuntimeWarning, stacklevel=2)
    finally:
        if was_collecting:
            gc.enable()


def _register_backend() -> None:
    from .frontends.aten.internals.registry import add_entry_point

    add_entry_point("thunder_fuser", "thunder_fuser.backend:thunder_fuser")


# `import torch` does this too, but only if the package is installed and torch loads its entry points.
_thunder_fuser_compat.install()

# The executor is registered as soon as Thunder is there. Repros and the command line start seconds sooner without it.
_thunder_fuser_compat.after_import("thunder", _register_executor)
_thunder_fuser_compat.after_import("torch._dynamo", _register_backend)
