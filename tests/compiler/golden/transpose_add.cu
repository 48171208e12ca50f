// TileSchedule(vector=8, threads=128)
// kept axes: a0[8192], a1[8192]
// reduction axes: none
// load in0[a0 * 8192 + a1] (streamed)
// load in1[a1 * 8192 + a0] (streamed)
// t0 = g.permute(in1, order=(1, 0))
// t1 = g.add(in0, t0)  # over [a0, a1], full, pass 1, stored in out0
#include "prelude.cuh"

extern "C" __global__ void __launch_bounds__(128) transpose_add(
    const bf16* __restrict__ in0,
    const bf16* __restrict__ in1,
    bf16* __restrict__ out0) {
  const int thread = threadIdx.x;
  const int block = blockIdx.x;
  const Tile<bf16, 64, 8> tile0 = {shared_array<bf16>(0)};

  // Every load starts before the first one is needed.
  Packed<bf16, 8> held0[4];
  #pragma unroll
  for (int u = 0; u < 4; ++u) {
    const int local_line = thread / 8 + u * 16;
    const int at = thread % 8 * 8;
    const int line = block % 128 * 64 + local_line;
    const int i = block / 128 * 8 + thread % 8;
    if (line < 8192 && i < 1024) held0[u] = load<8>(in0, line * 8192 + i * 8);
  }
  Packed<bf16, 8> held1[4];
  #pragma unroll
  for (int u = 0; u < 4; ++u) {
    const int local_line = thread / 8 + u * 16;
    const int at = thread % 8 * 8;
    const int line = block / 128 * 64 + local_line;
    const int i = block % 128 * 8 + thread % 8;
    if (line < 8192 && i < 1024) held1[u] = load<8>(in1, line * 8192 + i * 8);
  }
  #pragma unroll
  for (int u = 0; u < 4; ++u) {
    const int local_line = thread / 8 + u * 16;
    const int at = thread % 8 * 8;
    const int line = block % 128 * 64 + local_line;
    const int i = block / 128 * 8 + thread % 8;
    if (line < 8192 && i < 1024) tile0.put(local_line, at, held0[u]);
  }
  sync_block();
  #pragma unroll
  for (int u = 0; u < 4; ++u) {
    const int local_line = thread / 8 + u * 16;
    const int at = thread % 8 * 8;
    const int line = block / 128 * 64 + local_line;
    const int i = block % 128 * 8 + thread % 8;
    if (line < 8192 && i < 1024) {
      Vec<float, 8> y0;
      #pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float t0 = add_bf16(held1[u][e], tile0.get(at + e, local_line));
        y0[e] = t0;
      }
      store<8>(out0, line * 8192 + i * 8, y0);
    }
  }
}
