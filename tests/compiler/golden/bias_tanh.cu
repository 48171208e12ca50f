// MapSchedule(vector=8, peel=False, threads=128, unroll=2, backwards=False)
// kept axes: a0[16384], a1[4096]
// reduction axes: none
// load in0[a0 * 4096 + a1] (streamed)
// load in1[a1]
// t0 = g.cast(in0, dtype=torch.float32)
// t1 = g.broadcast(in1, shape=(16384, 4096), axes=(1,))
// t2 = g.cast(t1, dtype=torch.float32)
// t3 = g.add(t0, t2)
// t4 = g.tanh(t3)
// t5 = g.cast(t4, dtype=torch.bfloat16)  # over [a0, a1], full, pass 1, stored in out0
#include "prelude.cuh"

extern "C" __global__ void __launch_bounds__(128) pointwise_add_tanh(
    const bf16* __restrict__ in0,
    const bf16* __restrict__ in1,
    bf16* __restrict__ out0,
    int vectors) {
  const int thread = threadIdx.x;
  const int part = blockIdx.x;
  Packed<bf16, 8> held0[2];
  #pragma unroll
  for (int u = 0; u < 2; ++u) {
    const int i = part * 256 + thread + u * 128;
    if (i < vectors) held0[u] = load<8>(in0, i * 8);
  }
  #pragma unroll
  for (int u = 0; u < 2; ++u) {
    const int i = part * 256 + thread + u * 128;
    if (i < vectors) {
      Vec<float, 8> y0;
      const auto v0 = load<8>(in1, i % 512 * 8);
      #pragma unroll
      for (int e = 0; e < 8; ++e) y0[e] = round_bf16(coarse_tanh(held0[u][e] + v0[e]));
      store<8>(out0, i * 8, y0);
    }
  }
}
