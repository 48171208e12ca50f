// ResidentRowSchedule(inner_axes=0, vector=8, peel=False, row_threads=512, rows=1, unroll=1, hold='shared', hold_cached=False, lookahead=0, backwards=True, resident=2, stages=3, blocks=1)
// kept axes: a0[16384]
// reduction axes: a1[4096]
// load in0[a0 * 4096 + a1] (streamed)
// load in4[a1]
// load in1[a0 * 4096 + a1] (streamed)
// load in2[a0]
// load in3[a0]
// t0 = g.cast(in0, dtype=torch.float32)
// t1 = g.broadcast(in3, shape=(16384, 4096), axes=(0,))
// t2 = g.cast(in1, dtype=torch.float32)
// t3 = g.broadcast(in2, shape=(16384, 4096), axes=(0,))
// t4 = g.sub(t2, t3)
// t5 = g.mul(t4, t1)
// t6 = g.broadcast(in4, shape=(16384, 4096), axes=(1,))
// t7 = g.cast(t6, dtype=torch.float32)
// t8 = g.mul(t0, t7)
// t9 = g.mul(t8, t5)
// t10 = g.sum(t8, axes=(1,))  # over [a0, a1], row, pass 1
// t12 = g.div(t10, 4096.0)
// t13 = g.broadcast(t12, shape=(16384, 4096), axes=(0,))
// t14 = g.sum(t9, axes=(1,))  # over [a0, a1], row, pass 1
// t15 = g.div(t14, 4096.0)
// t16 = g.broadcast(t15, shape=(16384, 4096), axes=(0,))
// t17 = g.sub(t8, t13)
// t18 = g.mul(t5, t16)
// t19 = g.sub(t17, t18)
// t20 = g.mul(t19, t1)
// t21 = g.mul(t0, t5)
// t22 = g.sum(t21, axes=(0,))  # over [a0, a1], column, pass 1
// t23 = g.sum(t0, axes=(0,))  # over [a0, a1], column, pass 1
// t24 = g.cast(t20, dtype=torch.bfloat16)  # over [a0, a1], full, pass 2, stored in out0
// t25 = g.cast(t22, dtype=torch.bfloat16)  # over [a1], column, pass 2, stored in out1
// t26 = g.cast(t23, dtype=torch.bfloat16)  # over [a1], column, pass 2, stored in out2
#include "prelude.cuh"
static_assert(sizeof(Sum<float>) == 4);

extern "C" __global__ void __launch_bounds__(512, 2) normalization_sub_sum_div(
    const bf16* __restrict__ in0,
    const bf16* __restrict__ in1,
    const float* __restrict__ in2,
    const float* __restrict__ in3,
    const bf16* __restrict__ in4,
    bf16* __restrict__ out0,
    uint8* __restrict__ partials0,
    uint8* __restrict__ partials1,
    int rows,
    int groups) {
  const int thread = threadIdx.x;
  const int block = blockIdx.x;
  Each<Sum<float>, 8> sum2;
  Each<Sum<float>, 8> sum3;
  auto* const staged0 = shared_array<Packed<bf16, 8>>(0) + threadIdx.x;
  auto* const staged1 = shared_array<Packed<bf16, 8>>(24576) + threadIdx.x;
  const int blocks = gridDim.x;
  const auto prefetch = [&](int group, int stage) {
    if (group < groups) {
      const int row = rows - 1 - group;
      {
        const int i = thread;
        load_async<8>(staged0[stage * 512], in0, row * 4096 + i * 8);
        load_async<8>(staged1[stage * 512], in1, row * 4096 + i * 8);
      }
    }
    commit_copies();
  };
  prefetch(block, 0);
  prefetch(block + 1 * blocks, 1);
  int trip = 0;
  #pragma unroll 1
  for (int group = block; group < groups; group += blocks) {
    const int stage = trip % 3;
    prefetch(group + 2 * blocks, (trip + 2) % 3);
    const int row = rows - 1 - group;
    const float t0 = load(in2, row);
    const float t1 = load(in3, row);
    wait_for_copies<2>();
    Sum<float> sum0;
    Sum<float> sum1;

    // Pass 1: sum0, sum1
    {
      const int i = thread;
      auto v0 = staged0[stage * 512];
      auto v1 = staged1[stage * 512];
      Vec<float, 8> x0;
      Vec<float, 8> x1;
      const auto v2 = load<8>(in4, i * 8);
      #pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float t2 = rounded_mul(v0[e], v2[e]);
        x0[e] = t2;
        x1[e] = t2 * rounded_mul(v1[e] - t0, t1);
      }
      sum0.add(x0);
      sum1.add(x1);
    }
    reduce_row<512, 512>(shared_array<unsigned>(49152 + trip % 2 * 128), sum0, sum1);

    // Pass 2: the results
    const float t3 = sum0.value() * 0.00024414062f;
    const float t5 = sum1.value() * 0.00024414062f;
    {
      const int i = thread;
      auto v3 = staged0[stage * 512];
      forget_origin(v3);
      auto v4 = staged1[stage * 512];
      forget_origin(v4);
      Vec<float, 8> y0;
      const auto v5 = load<8>(in4, i * 8);
      #pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float t4 = rounded_mul(v4[e] - t0, t1);
        const float t6 = ((rounded_mul(v3[e], v5[e]) - t3) - (t4 * t5)) * t1;
        sum2[e].add(v3[e] * t4);
        sum3[e].add(v3[e]);
        y0[e] = t6;
      }
      store_streaming<8>(out0, row * 4096 + i * 8, y0);
    }
    ++trip;
  }

  // This block's share of the column sums.
  {
    const int i = thread;
    store_partial<8>(partials0, block * 4096 + i * 8, sum2);
    store_partial<8>(partials1, block * 4096 + i * 8, sum3);
  }
}

extern "C" __global__ void __launch_bounds__(256) normalization_sub_sum_div_finish(
    const uint8* __restrict__ partials0,
    const uint8* __restrict__ partials1,
    bf16* __restrict__ out0,
    bf16* __restrict__ out1,
    int columns,
    int parts) {
  const int block = blockIdx.x;
  const int thread = threadIdx.x;
  const int column = block * 8 + thread % 8;
  Sum<float> sum2;
  Sum<float> sum3;
  if (column < columns) {
    merge_partials<32>(sum2, partials0, thread / 8, parts, column, columns);
    merge_partials<32>(sum3, partials1, thread / 8, parts, column, columns);
  }
  reduce_column<8, 32, false>(shared_array<unsigned>(0), sum2, sum3);
  if (thread < 8 && column < columns) {
    store(out0, column, sum2.value());
    store(out1, column, sum3.value());
  }
}
