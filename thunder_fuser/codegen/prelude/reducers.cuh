// A reducer holds the state of a reduction. It starts empty, takes values with `add` and another state with `merge`.
// Its size is a multiple of four bytes, so that it can be moved as words. scheduling/reducers.py has those sizes, and
// every kernel checks them with a static_assert.
#pragma once

template <class T, int N, class Join> DEVICE T fold_pairwise(Vec<T, N> values, Join join) {
#pragma unroll
  for (int half = N / 2; half > 0; half /= 2) {
#pragma unroll
    for (int e = 0; e < half; ++e) values[e] = join(values[e], values[e + half]);
  }
  return values[0];
}

struct Plus {
  template <class T> DEVICE static T identity() { return T(0); }
  template <class T> DEVICE T operator()(T a, T b) const {
    if constexpr (is_float<T>) return a + b;
    else return wrapping_add(a, b);
  }
};
struct Times {
  template <class T> DEVICE static T identity() { return T(1); }
  template <class T> DEVICE T operator()(T a, T b) const {
    if constexpr (is_float<T>) return a * b;
    else return wrapping_mul(a, b);
  }
};
struct Larger {
  template <class T> DEVICE static T identity() { return lowest<T>(); }
  template <class T> DEVICE static bool prefers(T a, T b) { return a > b; }
  template <class T> DEVICE T operator()(T a, T b) const { return maximum(a, b); }
};
struct Smaller {
  template <class T> DEVICE static T identity() { return highest<T>(); }
  template <class T> DEVICE static bool prefers(T a, T b) { return a < b; }
  template <class T> DEVICE T operator()(T a, T b) const { return minimum(a, b); }
};

// log(exp(a) + exp(b)), without overflow.
struct LogPlus {
  template <class T> DEVICE static T identity() { return lowest<T>(); }
  DEVICE float operator()(float a, float b) const { return maximum(a, b) + log1pf(expf(a == b ? 0 : -fabsf(a - b))); }
  DEVICE double operator()(double a, double b) const { return maximum(a, b) + log1p(exp(a == b ? 0 : -fabs(a - b))); }
};

// A reduction whose state is one value, which `Join` combines with the next.
template <class T, class Join> struct Fold {
  using Word = typename Choose<(sizeof(T) < 4), int, T>::type;
  Word folded = Join::template identity<T>();

  DEVICE void add(T x) { folded = Join()(value(), x); }
  template <int N> DEVICE void add(const Vec<T, N>& xs) { add(fold_pairwise(xs, Join())); }
  DEVICE void merge(const Fold& other) { add(other.value()); }
  DEVICE T value() const { return T(folded); }
};
template <class T> using Sum = Fold<T, Plus>;
template <class T> using Product = Fold<T, Times>;
template <class T> using Max = Fold<T, Larger>;
template <class T> using Min = Fold<T, Smaller>;
template <class T> using LogSum = Fold<T, LogPlus>;

// The position of the largest or the smallest value. NaN beats every number, and the first of equal values wins.
template <class T, class Order> struct Extremum {
  int64 at = highest<int64>();
  T best = Order::template identity<T>();

  DEVICE void add(T x, int64 position) {
    // Without short circuits, this takes no branch.
    const bool is_nan = x != x, has_nan = best != best, tie = (x == best) | (is_nan & has_nan);
    const bool wins = (tie & (position < at)) | (is_nan & !has_nan) | Order::prefers(x, best);
    best = wins ? x : best, at = wins ? position : at;
  }
  template <int N> DEVICE void add(const Vec<T, N>& xs, const Vec<int64, N>& positions) {
#pragma unroll
    for (int e = 0; e < N; ++e) add(xs[e], positions[e]);
  }
  DEVICE void merge(const Extremum& other) { add(other.best, other.at); }
  DEVICE int64 position() const { return at; }
};
template <class T> using ArgMax = Extremum<T, Larger>;
template <class T> using ArgMin = Extremum<T, Smaller>;

DEVICE constexpr int next_power_of_two(int n) { return n <= 1 ? 1 : 2 * next_power_of_two((n + 1) / 2); }

// The `K` largest or smallest values, of float or int, with their positions. Each is one 64-bit key that is larger the
// better the value is, and among equal values the earlier. The keys are kept in descending order by bitonic networks,
// whose subscripts are constants, so that they stay in registers.
template <class T, int K, bool Largest> struct Top {
  static constexpr int SLOTS = next_power_of_two(K);
  Vec<uint64, SLOTS> keys = {};

  // Flipping the other bits of a negative float orders floats as integers. Doing it again undoes it.
  DEVICE static unsigned ordered(unsigned bits) { return is_float<T> ? bits ^ (unsigned(int(bits) >> 31) >> 1) : bits; }
  static constexpr unsigned TO_UNSIGNED = Largest ? 0x80000000 : 0x7fffffff;
  DEVICE static uint64 key(T x, int64 position) {
    const unsigned bits = x != x ? 0x7fffffff : same_bits<unsigned>(x);
    return uint64(ordered(bits) ^ TO_UNSIGNED) << 32 | ~unsigned(position);
  }

  // Puts each pair of keys whose places differ by the bits of `mask` in order.
  template <int N> DEVICE static void exchange(Vec<uint64, N>& some, int mask) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if ((n ^ mask) > n) {
        const uint64 a = some[n], b = some[n ^ mask];
        some[n] = a > b ? a : b, some[n ^ mask] = a > b ? b : a;
      }
    }
  }
  // Sorts each run of `Length` keys, which have to be bitonic.
  template <int Length, int N> DEVICE static void sort_bitonic(Vec<uint64, N>& some) {
    if constexpr (Length > 1) exchange(some, Length / 2), sort_bitonic<Length / 2>(some);
  }
  template <int Length, int N> DEVICE static void sort(Vec<uint64, N>& some) {
    if constexpr (Length > 1) sort<Length / 2>(some), exchange(some, Length - 1), sort_bitonic<Length / 2>(some);
  }
  template <int N> DEVICE void merge_sorted(const Vec<uint64, N>& others) {
#pragma unroll
    for (int n = 0; n < N && n < SLOTS; ++n) keys[SLOTS - 1 - n] = maximum(keys[SLOTS - 1 - n], others[n]);
    sort_bitonic<SLOTS>(keys);
  }

  DEVICE void add(T x, int64 position) { add(Vec<T, 1>{{x}}, Vec<int64, 1>{{position}}); }
  template <int N> DEVICE void add(const Vec<T, N>& xs, const Vec<int64, N>& positions) {
    Vec<uint64, N> candidates;
    bool is_needed = false;  // Far into a long row, few vectors are.
#pragma unroll
    for (int e = 0; e < N; ++e) candidates[e] = key(xs[e], positions[e]), is_needed |= candidates[e] >> 32 >= keys[K - 1] >> 32;
    if (is_needed) sort<N>(candidates), merge_sorted(candidates);
  }
  DEVICE void merge(const Top& other) { merge_sorted(other.keys); }
  DEVICE T value(int rank) const { return same_bits<T>(ordered(unsigned(keys[rank] >> 32) ^ TO_UNSIGNED)); }
  DEVICE int64 position(int rank) const { return ~unsigned(keys[rank]); }
};

// Mean and variance without cancellation: Welford's update, and Chan's for joining two sets.
template <class T> struct Moments {
  T count = 0, centre = 0, squares = 0;

  DEVICE static T inverse(T n) {
    if constexpr (is_same<T, float>) return flushed_reciprocal(n);
    else return 1 / n;
  }
  // Moves the mean. The form with `step` is more precise, but would turn an infinite mean into NaN.
  DEVICE void move_towards(T other, T weight) {
    const T step = other - centre;
    centre = is_finite(step) ? centre + step * weight : centre * (1 - weight) + other * weight;
  }
  DEVICE void add(T x) {
    const T step = x - centre;
    count += 1;
    move_towards(x, inverse(count));
    squares += step * (x - centre);
  }
  template <int N> DEVICE void add(const Vec<T, N>& xs) {
    Moments part = {T(N), fold_pairwise(xs, Plus()) * (T(1) / N), 0};
#pragma unroll
    for (int e = 0; e < N; ++e) part.squares += (xs[e] - part.centre) * (xs[e] - part.centre);
    merge(part);
  }
  DEVICE void merge(const Moments& other) {
    const T step = other.centre - centre;
    const T weight = count == 0 ? T(1) : other.count * inverse(count + other.count);
    squares += other.squares + (step * weight) * (step * count);
    move_towards(other.centre, weight);
    count += other.count;
  }
  DEVICE T mean() const { return centre; }
  DEVICE T variance(T correction) const { return squares / maximum(count - correction, T(0)); }
};

// The maximum, and the sum of exp(x - maximum), from one pass. `Approximate` uses ex2.approx: its error grows
// with the distance from the maximum, where terms no longer count, so the sum stays within a few float roundings.
template <class T, bool Approximate> struct MaxSum {
  T largest = lowest<T>(), total = 0;

  DEVICE static T exponential(T x) {
    if constexpr (is_same<T, double>) return exp(x);
    else if constexpr (Approximate) return flushed_exp2(x * LOG2_E);
    else return expf(x);
  }
  // Raises the maximum to `candidate`, and rescales the sum. Returns what to subtract from a value before `exp`: the
  // maximum, or zero while that is still -inf, since -inf minus -inf would be NaN.
  DEVICE T raise_to(T candidate) {
    const T before = largest;
    largest = maximum(largest, candidate);
    const T shift = largest == lowest<T>() ? T(0) : largest;
    total *= exponential(before - shift);
    return shift;
  }
  DEVICE void add(T x) { merge({x, 1}); }
  template <int N> DEVICE void add(Vec<T, N> xs) {
    const T shift = raise_to(fold_pairwise(xs, Larger()));
#pragma unroll
    for (int e = 0; e < N; ++e) xs[e] = exponential(xs[e] - shift);
    total += fold_pairwise(xs, Plus());
  }
  DEVICE void merge(const MaxSum& other) {
    const T shift = raise_to(other.largest);
    total += other.total * exponential(other.largest - shift);
  }
  DEVICE T value() const { return largest; }
  DEVICE T sum() const { return largest == lowest<T>() ? T(not_a_number()) : total; }
};

// A state for each lane, for reductions that run across the vectors.
template <class State, int N> struct Each : Vec<State, N> {
  DEVICE void merge(const Each& other) {
#pragma unroll
    for (int e = 0; e < N; ++e) (*this)[e].merge(other[e]);
  }
};
