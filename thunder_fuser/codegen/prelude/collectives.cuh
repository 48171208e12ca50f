// Joins the states of several threads, always in the same order. All the states of one call share its barrier.
// A call's `scratch` is shared memory that no thread may still be reading from an earlier call.
#pragma once

template <class State> struct Words {
  static constexpr int COUNT = sizeof(State) / 4;
  unsigned words[COUNT];

  DEVICE static Words of(const State& state) { return same_bits<Words>(state); }
  // The state whose word `w` is `word(w)`.
  template <class Source> DEVICE static State gather(Source word) {
    Words result;
#pragma unroll
    for (int w = 0; w < COUNT; ++w) result.words[w] = word(w);
    return same_bits<State>(result);
  }
};

// Among the lanes of a warp whose numbers differ only in the bits from `First` up to, not including, `Last`.
template <int First, int Last, class State> DEVICE void merge_lanes(State& state) {
#pragma unroll
  for (int mask = First; mask < Last; mask *= 2) {
    const auto mine = Words<State>::of(state);
    state.merge(Words<State>::gather([&](int w) { return shuffle_xor(mine.words[w], mask); }));
  }
}

// Among `Count` neighbouring lanes. All get the same bits, even where a merge rounds differently from either side.
template <int Count, class State> DEVICE void reduce_lanes(State& state) {
  merge_lanes<1, Count>(state);
  if constexpr (Count > 1 && sizeof(State) > 4) {
    const auto mine = Words<State>::of(state);
    state = Words<State>::gather([&](int w) { return shuffle_from(mine.words[w], threadIdx.x % 32 / Count * Count); });
  }
}

// Writes a state as column `slot` of `slots`, and moves `scratch` on to the next state's place.
template <class State> DEVICE void put_state(unsigned*& scratch, int slots, int slot, const State& state) {
  const auto mine = Words<State>::of(state);
#pragma unroll
  for (int w = 0; w < mine.COUNT; ++w, scratch += slots) scratch[slot] = mine.words[w];
}

DEVICE constexpr int next_power_of_two(int n) { return n <= 1 ? 1 : 2 * next_power_of_two((n + 1) / 2); }

// Every lane gets the merge of `Count` states, of which lane `n` fetches the nth with `word(w, n)`.
template <int Count, class State, class Source> DEVICE void reduce_fetched(State& state, Source word) {
  constexpr int LANES = next_power_of_two(Count);
  const int n = threadIdx.x % LANES;
  state = n < Count ? Words<State>::gather([&](int w) { return word(w, n); }) : State();
  reduce_lanes<LANES>(state);
}

// Among each run of `Count` threads: a power of two within a warp, which needs no scratch, or whole warps.
template <int Count, class... State> DEVICE void reduce_row(State&... states) { (reduce_lanes<Count>(states), ...); }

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

template <int Width, int Groups, class State> DEVICE void merge_groups(const unsigned*& scratch, State& state) {
  state = State();
#pragma unroll 4
  for (int group = 0; group < Groups; ++group) {
    state.merge(Words<State>::gather([&](int w) { return scratch[(w * Groups + group) * Width]; }));
  }
  scratch += Groups * Width * Words<State>::COUNT;
}

// Among the `Depth` threads of a block that lie `Width` apart. Unless `Everyone`, only the first gets the result.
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
template <int Blocks, class State> DEVICE void send_state(unsigned* mailbox, unsigned*& slots, const State& state) {
  const auto mine = Words<State>::of(state);
#pragma unroll
  for (int w = 0; w < mine.COUNT; ++w, slots += Blocks) {
    send_to_peer(threadIdx.x, mailbox, slots + blockIdx.x % Blocks, mine.words[w]);
  }
}

// Among the blocks of a cluster, each of whose threads hold their block's state. The open `mailbox` is followed by
// room for every block's states. Blocks send and never fetch, so none depends on a peer that may have ended.
template <int Blocks, class... State> DEVICE void reduce_cluster(unsigned* mailbox, State&... states) {
  unsigned* slots = mailbox + 2;
  unsigned* cursor = slots;
  if (threadIdx.x < Blocks) (send_state<Blocks>(mailbox, cursor, states), ...);
  wait_for_mail(mailbox, Blocks * (sizeof(State) + ...));
  ((reduce_fetched<Blocks>(states, [&](int w, int n) { return slots[w * Blocks + n]; }),
    slots += Blocks * Words<State>::COUNT), ...);
}
#endif

// ---- Partial results in global memory, for a second kernel to finish. `at` counts states of one lane.

template <class State> constexpr int STATE_CHUNK = sizeof(State) % 16 == 0 ? 16 : sizeof(State) % 8 == 0 ? 8 : 4;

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
  constexpr int BATCH = 8;  // Loads in flight.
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
