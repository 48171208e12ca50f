"""The recipe behind `thunder.compile(model, recipe="thunder_fuser")`."""

from __future__ import annotations

import sys
from typing import Any

from thunder.core.recipe import Interpreter, Recipe
from thunder.extend import Executor

from _thunder_fuser_compat import after_import


def register_recipe(executor: Executor) -> None:
    class FuserRecipe(Recipe):
        """Our executor alone, under thunderfx, which takes more models than `thunder.jit` does."""

        def __init__(self, interpreter: Any = Interpreter.THUNDER_FX, plugins: Any = None) -> None:
            super().__init__(plugins=plugins, interpreter=interpreter)

        def setup_executors(self) -> list[Executor]:
            return [executor]

    after_import("thunder.recipes", lambda: sys.modules["thunder.recipes"].register_recipe(executor.name, FuserRecipe))
