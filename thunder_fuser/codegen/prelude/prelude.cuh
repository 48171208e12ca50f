// The device library that every generated kernel includes. ../intrinsics.py has the signatures that lowerings call.
#pragma once

#include "hardware.cuh"
#include "numbers.cuh"
#include "float8.cuh"
#include "division.cuh"
#include "special.cuh"
#include "vectors.cuh"
#include "reducers.cuh"
#include "collectives.cuh"
#include "scans.cuh"
#include "atomics.cuh"
#include "random.cuh"
#include "table.cuh"
