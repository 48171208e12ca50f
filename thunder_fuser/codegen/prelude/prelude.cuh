// What every generated kernel includes.
#pragma once

#include "hardware.cuh"
#include "numbers.cuh"
#include "special.cuh"
#include "vectors.cuh"
#include "reducers.cuh"
#include "collectives.cuh"
#include "random.cuh"
