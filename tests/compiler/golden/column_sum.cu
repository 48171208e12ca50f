// ColumnSchedule(vector=8, width=32, depth=8, unroll=4, splits=33, hold=False, backwards=False)
// kept axes: a1[4096]
// reduction axes: a0[32768]
// load in0[a0 * 4096 + a1] (streamed)
// t0 = g.sum(in0, axes=(0,))  # over [a0, a1], row, pass 1, stored in out0
#include "prelude.cuh"
static_assert(sizeof(Sum<float>) == 4);

extern "C" __global__ void __launch_bounds__(256) reduction_sum(
    const bf16* __restrict__ in0,
    uint8* __restrict__ partials0,
    int vectors,
    int steps,
    int groups,
    int stride) {
  const int block = blockIdx.x;
  const int thread = threadIdx.x;
  const int part = block / groups;
  const int turn = block % groups * 32 + thread % 32;
  const bool active = turn < vectors;
  const int i = active ? turn : vectors - 1;
  Each<Sum<float>, 8> sum0;
  #pragma unroll 1
  for (int start = part * 32 + thread / 32; start < steps; start += stride) {
    Packed<bf16, 8> held0[4];
    #pragma unroll
    for (int u = 0; u < 4; ++u) {
      const int step = start + u * 8;
      if (step < steps) held0[u] = load<8>(in0, step * 4096 + i * 8);
    }
    #pragma unroll
    for (int u = 0; u < 4; ++u) {
      const int step = start + u * 8;
      if (step < steps) {
        #pragma unroll
        for (int e = 0; e < 8; ++e) sum0[e].add(held0[u][e]);
      }
    }
  }
  reduce_column<32, 8, false>(shared_array<unsigned>(0), sum0);
  if (thread < 32 && active) store_partial<8>(partials0, (part * vectors + i) * 8, sum0);
}

extern "C" __global__ void __launch_bounds__(256) reduction_sum_finish(
    const uint8* __restrict__ partials0,
    bf16* __restrict__ out0,
    int columns,
    int parts) {
  const int block = blockIdx.x;
  const int thread = threadIdx.x;
  const int column = block * 8 + thread % 8;
  Sum<float> sum0;
  if (column < columns) merge_partials<32>(sum0, partials0, thread / 8, parts, column, columns);
  reduce_column<8, 32, false>(shared_array<unsigned>(0), sum0);
  if (thread < 8 && column < columns) store(out0, column, round_bf16(sum0.value()));
}
