// The stores of a scatter that joins its values with those in memory. They are called like `store`.
#pragma once

template <class Join, class T> DEVICE void join_global(T* address, T x) {
  if constexpr (is_same<Join, Plus>) {
    add_global(address, x);
  } else {
    using Word = Unsigned<T>;
    Word seen = same_bits<Word>(read_global<sizeof(T)>(address));
    for (;;) {
      const Word expected = seen, wanted = same_bits<Word>(Join()(same_bits<T>(seen), x));
      // A maximum only ever grows, so even a stale value shows when there is nothing to do.
      if (!is_same<Join, Times> && wanted == expected) return;
      seen = swap_global(reinterpret_cast<Word*>(address), expected, wanted);
      if (seen == expected) return;
    }
  }
}

template <class Join, int Align, class T, int N> DEVICE void join_global(T* address, const Vec<T, N>& xs) {
  constexpr bool BY_FOURS = is_same<Join, Plus> && is_same<T, float> && Align % 4 == 0;
#pragma unroll
  for (int e = 0; e < N; e += BY_FOURS ? 4 : 1) {
    if constexpr (BY_FOURS) add_global(address + e, xs[e], xs[e + 1], xs[e + 2], xs[e + 3]);
    else join_global<Join>(address + e, xs[e]);
  }
}

#define ATOMIC_STORES(name, Join)                                                                                 \
  template <class T, class Index> DEVICE void name(T* data, Index at, Computed<T> x) {                            \
    join_global<Join>(data + at, x);                                                                              \
  }                                                                                                               \
  template <int N, int Align = N, class T, class Index> DEVICE void name(T* data, Index at, const Vec<T, N>& xs) { \
    join_global<Join, Align>(data + at, xs);                                                                      \
  }
ATOMIC_STORES(atomic_add, Plus)
ATOMIC_STORES(atomic_mul, Times)
ATOMIC_STORES(atomic_maximum, Larger)
ATOMIC_STORES(atomic_minimum, Smaller)
#undef ATOMIC_STORES
