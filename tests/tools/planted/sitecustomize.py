"""Plants a fault in the CUDA form of `erf`, in every Python process that has this folder on PYTHONPATH."""

import dataclasses
import os
import sys
from importlib.machinery import PathFinder

FAULTS = {
    "segfault": "(*(volatile float*)8 = erff({0}))",
    "compile_error": "no_such_function({0})",
    "wrong_result": "(erff({0}) + 0.25f)",
}


class Planter:
    def find_spec(self, name, path, target=None):
        if name != "thunder_fuser.ir.ops":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_plant(module):
            execute(module)
            module.OPS["erf"] = dataclasses.replace(module.OPS["erf"], cuda=FAULTS[os.environ["PLANTED_FAULT"]])

        spec.loader.exec_module = execute_and_plant
        return spec


if "PLANTED_FAULT" in os.environ:
    sys.meta_path.insert(0, Planter())
