// RowSchedule(inner_axes=0, vector=8, peel=False, row_threads=128, rows=1, unroll=1, hold='registers', hold_cached=False, lookahead=0, backwards=False, blocks=1)
// kept axes: a0[16384]
// reduction axes: a1[4096]
// load in0[a0 * 4096 + a1] (streamed)
// load in1[a1]
// t0 = g.cast(in0, dtype=torch.float32)
// t1 = g.mul(t0, t0)
// t2 = g.sum(t1, axes=(1,))  # over [a0, a1], row, pass 1
// t4 = g.div(t2, 4096.0)
// t6 = g.add(t4, 1e-06)
// t7 = g.rsqrt(t6)  # over [a0], row, pass 2, stored in out1
// t8 = g.broadcast(t7, shape=(16384, 4096), axes=(0,))
// t9 = g.mul(t0, t8)
// t10 = g.broadcast(in1, shape=(16384, 4096), axes=(1,))
// t11 = g.cast(t10, dtype=torch.float32)
// t12 = g.mul(t9, t11)
// t13 = g.cast(t12, dtype=torch.bfloat16)  # over [a0, a1], full, pass 2, stored in out0
#include "prelude.cuh"
static_assert(sizeof(Sum<float>) == 4);

extern "C" __global__ void __launch_bounds__(128) normalization_sum_div_rsqrt(
    const bf16* __restrict__ in0,
    const bf16* __restrict__ in1,
    bf16* __restrict__ out0,
    float* __restrict__ out1) {
  const int thread = threadIdx.x;
  const int block = blockIdx.x;
  const int row = block;
  Packed<bf16, 8> held0[4];
  #pragma unroll
  for (int u = 0; u < 4; ++u) {
    const int i = thread + u * 128;
    held0[u] = load<8>(in0, row * 4096 + i * 8);
  }
  Sum<float> sum0;

  // Pass 1: sum0
  #pragma unroll
  for (int u = 0; u < 4; ++u) {
    const int i = thread + u * 128;
    Vec<float, 8> x0;
    #pragma unroll
    for (int e = 0; e < 8; ++e) x0[e] = held0[u][e] * held0[u][e];
    sum0.add(x0);
  }
  reduce_row<128, 128>(shared_array<unsigned>(0), sum0);

  // Pass 2: the results
  const float t0 = rsqrtf((sum0.value() * 0.00024414062f) + 1e-06f);
  #pragma unroll
  for (int u = 0; u < 4; ++u) {
    const int i = thread + u * 128;
    forget_origin(held0[u]);
    Vec<float, 8> y0;
    const auto v0 = load<8>(in1, i * 8);
    #pragma unroll
    for (int e = 0; e < 8; ++e) y0[e] = (held0[u][e] * t0) * v0[e];
    store<8>(out0, row * 4096 + i * 8, y0);
  }
  if (thread == 0) store(out1, row, t0);
}
