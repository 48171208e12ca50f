// Joins the reduction states of several threads. The order is fixed, so results repeat bit for bit.
// A call takes several states, so that they share one barrier. Its `scratch` is shared memory, which no thread may
// still be reading from an earlier call.
#pragma once

// A state as 32-bit words, which is how shuffles and shared memory carry it.
template <class State> struct Words {
  static constexpr int COUNT = sizeof(State) / 4;
  unsigned words[COUNT];

  DEVICE static Words of(const State& state) { return same_bits<Words>(state); }
  // Builds the state whose word `w` is `word(w)`.
  template <class Source> DEVICE static State gather(Source word) {
    Words result;
#pragma unroll
    for (int w = 0; w < COUNT; ++w) result.words[w] = word(w);
    return same_bits<State>(result);
  }
};

// Merges among the threads of a warp whose numbers differ only in the bits `First`, `2 * First`, ..., `Last / 2`.
template <int First, int Last, class State> DEVICE void merge_lanes(State& state) {
#pragma unroll
  for (int mask = First; mask < Last; mask *= 2) {
    const auto mine = Words<State>::of(state);
    state.merge(Words<State>::gather([&](int w) { return shuffle_xor(mine.words[w], mask); }));
  }
}

// The state of another thread of the warp.
template <class State> DEVICE State state_from(const State& state, int lane) {
  const auto mine = Words<State>::of(state);
  return Words<State>::gather([&](int w) { return shuffle_from(mine.words[w], lane); });
}

// Merges among `Count` neighbouring threads of a warp. A state of several words may round differently depending on
// which side merges the other, so all threads then copy the first one's result.
template <int Count, class State> DEVICE void reduce_lanes(State& state) {
  merge_lanes<1, Count>(state);
  if constexpr (Count > 1 && sizeof(State) > 4) state = state_from(state, threadIdx.x % 32 / Count * Count);
}

// Writes a state as column `slot` of `slots`, and moves `scratch` on to the next state's place.
template <class State> DEVICE void put_state(unsigned*& scratch, int slots, int slot, const State& state) {
  const auto mine = Words<State>::of(state);
#pragma unroll
  for (int w = 0; w < mine.COUNT; ++w, scratch += slots) scratch[slot] = mine.words[w];
}

// Gives every thread the merge of `Count` states. `word(w, n)` fetches word `w` of state `n`.
template <int Count, class State, class Source> DEVICE void reduce_fetched(State& state, Source word) {
  constexpr int LANES = next_power_of_two(Count);
  const int n = threadIdx.x % LANES;
  state = n < Count ? Words<State>::gather([&](int w) { return word(w, n); }) : State();
  reduce_lanes<LANES>(state);
}

// Merges among the `Count` threads of each row, which are a power of two within one warp. All get the result.
template <int Count, class... State> DEVICE void reduce_row(State&... states) { (reduce_lanes<Count>(states), ...); }

// The same for rows of several whole warps, in a block of `Threads`. Each warp leaves its state in `scratch`.
template <int Count, int Threads, class... State> DEVICE void reduce_row(unsigned* scratch, State&... states) {
  constexpr int SLOTS = Threads / 32;
  (merge_lanes<1, 32>(states), ...);
  unsigned* cursor = scratch;
  if (threadIdx.x % 32 == 0) (put_state(cursor, SLOTS, threadIdx.x / 32, states), ...);
  sync_block();
  scratch += threadIdx.x / Count * (Count / 32);
  ((reduce_fetched<Count / 32>(states, [&](int w, int n) { return scratch[w * SLOTS + n]; }),
    scratch += SLOTS * Words<State>::COUNT), ...);
}

// Merges the `Groups` states of one column of `scratch`, and moves it on to the next state's place.
template <int Width, int Groups, class State> DEVICE void merge_groups(const unsigned*& scratch, State& state) {
  state = State();
#pragma unroll 4
  for (int group = 0; group < Groups; ++group) {
    state.merge(Words<State>::gather([&](int w) { return scratch[(w * Groups + group) * Width]; }));
  }
  scratch += Groups * Width * Words<State>::COUNT;
}

// Merges down each column of a block of `Depth` x `Width` threads. Unless `Everyone` is set, only the first thread of
// a column gets the result.
template <int Width, int Depth, bool Everyone, class... State>
DEVICE void reduce_column(unsigned* scratch, State&... states) {
  constexpr int GROUP = Width < 32 ? 32 : Width, GROUPS = Width * Depth / GROUP;
  const int column = threadIdx.x % Width;
  (merge_lanes<Width, 32>(states), ...);
  unsigned* cursor = scratch;
  if (threadIdx.x % GROUP < Width) (put_state(cursor, GROUPS * Width, threadIdx.x / GROUP * Width + column, states), ...);
  sync_block();
  const unsigned* mine = scratch + column;
  if (Everyone || threadIdx.x < Width) (merge_groups<Width, GROUPS>(mine, states), ...);
}

#if __CUDA_ARCH__ >= 900
// Sends this block's state to the block whose rank is this thread's number, and moves `slots` on to the next state.
template <int Blocks, class State> DEVICE void send_state(unsigned* mailbox, unsigned*& slots, const State& state) {
  const auto mine = Words<State>::of(state);
#pragma unroll
  for (int w = 0; w < mine.COUNT; ++w, slots += Blocks) {
    send_to_peer(threadIdx.x, mailbox, slots + blockIdx.x % Blocks, mine.words[w]);
  }
}

// Merges among the blocks of a cluster. Every thread must already hold its block's states. `mailbox` must be open, and
// be followed by room for the states of all blocks. Blocks send and never fetch, so none reads a peer that has ended.
template <int Blocks, class... State> DEVICE void reduce_cluster(unsigned* mailbox, int use, State&... states) {
  unsigned* slots = mailbox + 2;
  unsigned* cursor = slots;
  if (threadIdx.x < Blocks) (send_state<Blocks>(mailbox, cursor, states), ...);
  wait_for_mail(mailbox, Blocks * (sizeof(State) + ...), use);
  ((reduce_fetched<Blocks>(states, [&](int w, int n) { return slots[w * Blocks + n]; }),
    slots += Blocks * Words<State>::COUNT), ...);
}
#endif

// ---- Partial results in global memory, which a second kernel joins

// The widest store that divides a state, in bytes.
template <class State> constexpr int STATE_CHUNK = sizeof(State) % 16 == 0 ? 16 : sizeof(State) % 8 == 0 ? 8 : 4;

// `State` has an accumulator for each of `Lanes` lanes, and `at` counts single accumulators.
template <int Lanes = 1, class State> DEVICE void store_partial(uint8* partials, int64 at, const State& state) {
  constexpr int BYTES = STATE_CHUNK<State>;
  const auto mine = Words<State>::of(state);
#pragma unroll
  for (int byte = 0; byte < int(sizeof(State)); byte += BYTES) {
    Chunk<BYTES> chunk;
#pragma unroll
    for (int w = 0; w < BYTES / 4; ++w) chunk.words[w] = mine.words[byte / 4 + w];
    write_global<BYTES>(partials + at * int(sizeof(State) / Lanes) + byte, chunk);
  }
}

// Merges rows `first`, `first + Step`, ... of one column of a `rows` x `columns` matrix of partials.
template <int Step, class State>
DEVICE void merge_partials(State& state, const uint8* partials, int first, int rows, int64 column, int64 columns) {
  constexpr int BATCH = sizeof(State) > 32 ? 1 : 8;  // So many loads are in flight at once.
  for (; first < rows; first += BATCH * Step) {
    State batch[BATCH];
#pragma unroll
    for (int n = 0; n < BATCH; ++n) {
      if (const int row = first + n * Step; row < rows) {
        const uint8* start = partials + (row * columns + column) * int(sizeof(State));
        batch[n] = Words<State>::gather([&](int w) { return read_global<4>(start + 4 * w).words[0]; });
      }
    }
#pragma unroll
    for (int n = 0; n < BATCH; ++n) state.merge(batch[n]);
  }
}
