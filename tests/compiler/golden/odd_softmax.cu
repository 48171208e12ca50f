// RowSchedule(inner_axes=0, vector=8, peel=True, row_threads=320, rows=1, unroll=1, hold='registers', hold_cached=False, lookahead=0, backwards=False, blocks=4)
// kept axes: a0[4096]
// reduction axes: a1[50257]
// load in0[a0 * 50257 + a1] (streamed)
// t0 = g.cast(in0, dtype=torch.float32)
// t1 = g.amax(t0, axes=(1,))  # over [a0, a1], row, pass 1
// t2 = g.broadcast(t1, shape=(4096, 50257), axes=(0,))
// t3 = g.sub(t0, t2)
// t4 = g.exp(t3)
// t5 = g.sum_exp(t0, axes=(1,))  # over [a0, a1], row, pass 1
// t6 = g.broadcast(t5, shape=(4096, 50257), axes=(0,))
// t7 = g.div(t4, t6)
// t8 = g.cast(t7, dtype=torch.bfloat16)  # over [a0, a1], full, pass 2, stored in out0
#include "prelude.cuh"
static_assert(sizeof(MaxSum<float, true>) == 8);

extern "C" __global__ void __launch_bounds__(320) __cluster_dims__(4, 1, 1) normalization_amax_sum_exp_div(
    const bf16* __restrict__ in0,
    bf16* __restrict__ out0) {
  const int thread = threadIdx.x;
  const int block = blockIdx.x;
  const int part = block % 4;
  if (thread == 0) open_mailbox(shared_array<unsigned>(0));
  cluster_arrive();
  const int row = block / 4;
  const int head = (205802416 - row * 50257) % 8;
  const int vectors = (50257 - head) / 8;
  Packed<bf16, 8> held0[5];
  #pragma unroll
  for (int u = 0; u < 5; ++u) {
    const int i = part * 1600 + thread + u * 320;
    if (i < vectors) held0[u] = load<8>(in0, row * 50257 + i * 8 + head);
  }
  Packed<bf16, 1> held1;
  {
    const int n = part * 320 + thread;
    if (n < 50257 - vectors * 8) {
      const int i = n < head ? n : n + vectors * 8;
      held1 = load<1>(in0, row * 50257 + i);
    }
  }
  MaxSum<float, true> maxsum0;

  // Pass 1: maxsum0
  #pragma unroll
  for (int u = 0; u < 5; ++u) {
    const int i = part * 1600 + thread + u * 320;
    if (i < vectors) {
      Vec<float, 8> x0;
      #pragma unroll
      for (int e = 0; e < 8; ++e) x0[e] = held0[u][e];
      maxsum0.add(x0);
    }
  }
  {
    const int n = part * 320 + thread;
    if (n < 50257 - vectors * 8) {
      const int i = n < head ? n : n + vectors * 8;
      maxsum0.add(held1[0]);
    }
  }
  reduce_row<320, 320>(shared_array<unsigned>(48), maxsum0);
  cluster_wait();
  reduce_cluster<4>(shared_array<unsigned>(0), 0, maxsum0);

  // Pass 2: the results
  const float t0 = maxsum0.value();
  const float t1 = maxsum0.sum();
  #pragma unroll
  for (int u = 0; u < 5; ++u) {
    const int i = part * 1600 + thread + u * 320;
    if (i < vectors) {
      forget_origin<true>(held0[u]);
      Vec<float, 8> y0;
      #pragma unroll
      for (int e = 0; e < 8; ++e) y0[e] = approx_div(approx_exp(held0[u][e] - t0), t1);
      store<8>(out0, row * 50257 + i * 8 + head, y0);
    }
  }
  {
    const int n = part * 320 + thread;
    if (n < 50257 - vectors * 8) {
      const int i = n < head ? n : n + vectors * 8;
      forget_origin(held1);
      store(out0, row * 50257 + i, approx_div(approx_exp(held1[0] - t0), t1));
    }
  }
}
