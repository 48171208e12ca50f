"""Plants a fault in the CUDA form of `erf`, in every Python process that has this folder on PYTHONPATH."""

import ctypes
import dataclasses
import os
import sys
from importlib.machinery import PathFinder

FAULTS = {
    "segfault": "wild_write(erff({0}))",
    "compile_error": "no_such_function({0})",
    "wrong_result": "(erff({0}) + 0.25f)",
    "nan": "sqrtf(-1.f - erff({0}))",
    "compiler_crash": "crash_the_compiler(erff({0}))",
}
# An op's template cannot hold a store. As a macro, the store has the line number of the kernel's own line.
WILD_WRITE = "#define wild_write(x) (*(volatile float*)8 = (x))\n"


def plant_the_op(ops):
    ops.OPS["erf"] = dataclasses.replace(ops.OPS["erf"], cuda=FAULTS[os.environ["PLANTED_FAULT"]])


def define_the_macro(planner):
    compile_graph = planner.compile_graph

    def with_macro(segment):
        if "wild_write(" not in (segment.cuda_source or ""):
            return segment
        return dataclasses.replace(segment, cuda_source=WILD_WRITE + segment.cuda_source)

    def compile_with_macro(*args):
        plan = compile_graph(*args)
        return dataclasses.replace(plan, segments=tuple(map(with_macro, plan.segments)))

    planner.compile_graph = compile_with_macro


def crashing(name):
    def plant(module):
        compile_source = getattr(module, name)

        def crash_or_compile(source, *args, **settings):
            return (
                ctypes.string_at(8)
                if "crash_the_compiler" in str(source)
                else compile_source(source, *args, **settings)
            )

        setattr(module, name, crash_or_compile)

    return plant


CHANGES = {
    "thunder_fuser.ir.ops": plant_the_op,
    "thunder_fuser.runtime.planner": define_the_macro,
    "thunder_fuser.runtime.cuda.nvrtc": crashing("_compile"),
    "thunder_fuser.runtime.emulator.host_compiler": crashing("build"),
}


class Planter:
    def find_spec(self, name, path, target=None):
        if name not in CHANGES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_plant(module):
            execute(module)
            CHANGES[name](module)

        spec.loader.exec_module = execute_and_plant
        return spec


if "PLANTED_FAULT" in os.environ:
    sys.meta_path.insert(0, Planter())
