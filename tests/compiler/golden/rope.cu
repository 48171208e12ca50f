// MapSchedule(vector=8, peel=False, threads=128, unroll=1, backwards=False)
// kept axes: a0[2], a1[4096], a2[32], a3[64]
// reduction axes: none
// unrolled axes: a4[2]
// load in0[a0 * 16777216 + a1 * 4096 + a2 * 128 + a3] (streamed)
// load in0[a0 * 16777216 + a1 * 4096 + a2 * 128 + a3 + 64] (streamed)
// load in1[a1 * 128 + a3]
// load in1[a1 * 128 + a3 + 64]
// load in2[a1 * 128 + a3]
// load in2[a1 * 128 + a3 + 64]
// t0 = g.slice(in0, start=(0, 0, 0, 0), stop=(2, 4096, 32, 64), step=(1, 1, 1, 1))
// t1 = g.slice(in0, start=(0, 0, 0, 64), stop=(2, 4096, 32, 128), step=(1, 1, 1, 1))
// t2 = g.neg(t1)
// t3 = g.cat(t2, t0, axis=3)
// t4 = g.cast(in0, dtype=torch.float32)
// t5 = g.broadcast(in1, shape=(2, 4096, 32, 128), axes=(1, 3))
// t6 = g.cast(t5, dtype=torch.float32)
// t7 = g.mul(t4, t6)
// t8 = g.cast(t3, dtype=torch.float32)
// t9 = g.broadcast(in2, shape=(2, 4096, 32, 128), axes=(1, 3))
// t10 = g.cast(t9, dtype=torch.float32)
// t11 = g.mul(t8, t10)
// t12 = g.add(t7, t11)
// t13 = g.cast(t12, dtype=torch.bfloat16)  # over [a0, a1, a2, a4 * 64 + a3], full, pass 1, stored in out0
#include "prelude.cuh"

extern "C" __global__ void __launch_bounds__(128) resize_neg_cat_mul(
    const bf16* __restrict__ in0,
    const bf16* __restrict__ in1,
    const bf16* __restrict__ in2,
    bf16* __restrict__ out0,
    int vectors) {
  const int thread = threadIdx.x;
  const int part = blockIdx.x;
  {
    const int i = part * 128 + thread;
    if (i < vectors) {
      Vec<float, 8> y0;
      Vec<float, 8> y1;
      const auto v0 = load<8>(in0, i / 8 * 128 + i % 8 * 8);
      const auto v1 = load<8>(in1, i / 256 % 4096 * 128 + i % 8 * 8);
      const auto v2 = load<8>(in0, i / 8 * 128 + i % 8 * 8 + 64);
      const auto v3 = load<8>(in2, i / 256 % 4096 * 128 + i % 8 * 8);
      const auto v4 = load<8>(in1, i / 256 % 4096 * 128 + i % 8 * 8 + 64);
      const auto v5 = load<8>(in2, i / 256 % 4096 * 128 + i % 8 * 8 + 64);
      #pragma unroll
      for (int e = 0; e < 8; ++e) {
        y0[e] = (v0[e] * v1[e]) + ((-v2[e]) * v3[e]);
        y1[e] = (v2[e] * v4[e]) + (v0[e] * v5[e]);
      }
      store<8>(out0, i / 8 * 128 + i % 8 * 8, y0);
      store<8>(out0, i / 8 * 128 + i % 8 * 8 + 64, y1);
    }
  }
}
