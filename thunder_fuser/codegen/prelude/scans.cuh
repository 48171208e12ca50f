// Scans one batch of a row among the threads that share it. The order is fixed, so results repeat bit for bit.
// `carry` holds the total of all earlier batches, and gets this batch added.
#pragma once

template <class State> DEVICE State joined(State earlier, const State& later) {
  earlier.merge(later);
  return earlier;
}

// Positions beyond the row keep these values, and so change nothing.
template <class State, class T, int N, int Slots> DEVICE void fill_with_identity(Packed<T, N> (&operands)[Slots]) {
  Vec<T, N> identities;
#pragma unroll
  for (int e = 0; e < N; ++e) identities[e] = State().value();
#pragma unroll
  for (int u = 0; u < Slots; ++u) operands[u] = pack<T>(identities);
}

// Scans among every `Step`-th thread of each group of `Count` in a warp. `state` becomes the total up to and with this
// thread, and the result is the total before it.
template <int Step, int Count, class State> DEVICE State scan_lanes(State& state) {
  if constexpr (Step >= Count) return State();
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int distance = Step; distance < Count; distance *= 2) {
    const State earlier = state_from(state, lane - distance);
    if (lane % Count >= distance) state = joined(earlier, state);
  }
  const State before = state_from(state, lane - Step);
  return lane % Count >= Step ? before : State();
}

// A row has `Count` threads, and thread `t` has its vectors `t`, `t + Count`, ... Gives the total `before` each of them.
template <int Count, class State, class T, int N, int Slots>
DEVICE void scan_row(unsigned* scratch, State& carry, const Packed<T, N> (&operands)[Slots], State (&before)[Slots]) {
  constexpr int WARPS = Count / 32, IN_WARP = WARPS ? 32 : Count;
  const int lane = threadIdx.x % 32, warp = threadIdx.x % Count / 32;
  State* totals = reinterpret_cast<State*>(scratch) + threadIdx.x / Count * WARPS * Slots;
#pragma unroll
  for (int u = 0; u < Slots; ++u) {
    State total = {operands[u][0]};
#pragma unroll
    for (int e = 1; e < N; ++e) total.add(operands[u][e]);
    before[u] = scan_lanes<1, IN_WARP>(total);
    if constexpr (WARPS > 1) {
      if (lane == 31) totals[u * WARPS + warp] = total;
    } else {
      before[u] = joined(carry, before[u]);
      carry.merge(state_from(total, lane | (IN_WARP - 1)));
    }
  }
  if constexpr (WARPS > 1) {
    sync_block();
    // Every warp scans the warps' totals, for as many slots at a time as fit in its lanes.
    constexpr int LANES = next_power_of_two(WARPS), AT_ONCE = 32 / LANES;
#pragma unroll
    for (int first = 0; first < Slots; first += AT_ONCE) {
      const int slot = first + lane / LANES;
      State total = slot < Slots && lane % LANES < WARPS ? totals[slot * WARPS + lane % LANES] : State();
      const State earlier = joined(carry, scan_lanes<1, 32>(total));
#pragma unroll
      for (int u = first; u < first + AT_ONCE && u < Slots; ++u) {
        before[u] = joined(state_from(earlier, (u - first) * LANES + warp), before[u]);
      }
      carry.merge(state_from(total, 31));
    }
  }
}

template <class State, class T, int N> DEVICE Packed<T, N> scan_vector(State running, const Packed<T, N>& operands) {
  Vec<T, N> results;
#pragma unroll
  for (int e = 0; e < N; ++e) running.add(operands[e]), results[e] = running.value();
  return pack<T>(results);
}

#if __CUDA_ARCH__ >= 900
// Adds the totals of the cluster's earlier blocks to `before`, and makes `total` that of all its blocks.
// The mailbox is as for `reduce_cluster`.
template <int Blocks, class State, int Slots>
DEVICE void scan_cluster(unsigned* mailbox, State& total, State (&before)[Slots]) {
  unsigned* const slots = mailbox + 2;
  unsigned* cursor = slots;
  if (threadIdx.x < Blocks) send_state<Blocks>(mailbox, cursor, total);
  wait_for_mail(mailbox, Blocks * sizeof(State));
  State earlier = total = State();
#pragma unroll
  for (int rank = 0; rank < Blocks; ++rank) {
    if (rank == blockIdx.x % Blocks) earlier = total;
    total.merge(Words<State>::gather([&](int w) { return slots[w * Blocks + rank]; }));
  }
#pragma unroll
  for (int u = 0; u < Slots; ++u) before[u] = joined(earlier, before[u]);
}
#endif

// Scans down each lane's column of a block of `Depth` x `Width` threads, each of which has `Slots` neighbouring steps.
template <int Width, int Depth, class State, class T, int N, int Slots>
DEVICE void scan_column(unsigned* scratch, Each<State, N>& carry, Packed<T, N> (&values)[Slots]) {
  using States = Each<State, N>;
  constexpr int GROUP = Width < 32 ? 32 : Width, GROUPS = Width * Depth / GROUP;
  States running = carry;
  if constexpr (Depth > 1) {
    States total;
#pragma unroll
    for (int n = 0; n < Slots * N; ++n) total[n % N].add(values[n / N][n % N]);
    const States in_group = scan_lanes<Width, 32>(total);
    const int column = threadIdx.x % Width, own_group = threadIdx.x / GROUP;
    unsigned* cursor = scratch;
    if (threadIdx.x % GROUP >= GROUP - Width) put_state(cursor, GROUPS * Width, own_group * Width + column, total);
    sync_block();
#pragma unroll 4
    for (int group = 0; group < GROUPS; ++group) {
      if (group == own_group) running = carry;
      carry.merge(Words<States>::gather([&](int w) { return scratch[(w * GROUPS + group) * Width + column]; }));
    }
    running.merge(in_group);
  }
#pragma unroll
  for (int u = 0; u < Slots; ++u) {
    Vec<T, N> results;
#pragma unroll
    for (int e = 0; e < N; ++e) running[e].add(values[u][e]), results[e] = running[e].value();
    values[u] = pack<T>(results);
  }
  if constexpr (Depth == 1) carry = running;
}
