// Vectors in registers, and their loads and stores. The address of an access is a multiple of `Align` elements.
#pragma once

template <class T, int N> struct Vec {
  T lanes[N];
  DEVICE T& operator[](int e) { return lanes[e]; }
  DEVICE const T& operator[](int e) const { return lanes[e]; }
};

// N elements as they lie in memory, so that 16-bit values take half a register each.
template <class T, int N> struct Packed {
  static constexpr int WORDS = (sizeof(T) * N + 3) / 4;
  alignas(WORDS < 4 ? 4 * WORDS : 16) unsigned words[WORDS];

  DEVICE Computed<T> operator[](int e) const {
    if constexpr (sizeof(T) == 8) {
      const uint64 bits = uint64(words[2 * e + 1]) << 32 | words[2 * e];
      if constexpr (is_float<T>) return double_from_bits(bits);
      else return T(bits);
    } else {
      const unsigned word = words[e * sizeof(T) / 4];
      const int shift = e * sizeof(T) % 4 * 8;
      if constexpr (is_float<T>) return float_from_bits(word);
      else if constexpr (is_same<T, bf16>) return float_from_bits(shift ? word & 0xffff0000 : word << 16);
      else if constexpr (is_same<T, f16>) return unpack_f16(word >> shift);
      else if constexpr (is_float8<T>) return unpack_float8<T>(word >> shift);
      else if constexpr (is_same<T, bool>) return word & 0xffu << shift;
      else return T(word >> shift);
    }
  }
};

// Converts values to their form in memory, which rounds them if T is a narrow float.
template <class T, int N> DEVICE Packed<T, N> pack(const Vec<Computed<T>, N>& values) {
  Packed<T, N> packed = {};
#pragma unroll
  for (int e = 0; e < N; ++e) {
    unsigned& word = packed.words[e * sizeof(T) / 4];
    if constexpr (sizeof(T) == 8) {
      uint64 bits;
      if constexpr (is_float<T>) bits = bits_of(values[e]);
      else bits = values[e];
      word = unsigned(bits);
      packed.words[2 * e + 1] = unsigned(bits >> 32);
    } else if constexpr (is_float<T>) {
      word = bits_of(values[e]);
    } else if constexpr (is_same<T, bf16>) {
      if (e % 2 == 0) word = pack_bf16(values[e], values[(e + 1) % N]);
    } else if constexpr (is_same<T, f16>) {
      if (e % 2 == 0) word = pack_f16(values[e], values[(e + 1) % N]);
    } else if constexpr (is_float8<T>) {
      if (e % 2 == 0) word |= pack_float8<T>(values[e], values[(e + 1) % N]) << e % 4 * 8;
    } else {
      word |= (unsigned(values[e]) & ~0u >> (32 - 8 * sizeof(T))) << e * sizeof(T) % 4 * 8;
    }
  }
  return packed;
}

template <bool FromPtxas = false, class T, int N> DEVICE void forget_origin(Packed<T, N>& packed) {
#pragma unroll
  for (unsigned& word : packed.words) forget_origin<FromPtxas>(word);
}

// Loads N 16-bit elements of unknown alignment. Wherever the first lies, all but two pair up into aligned words.
template <int N, class T> DEVICE Packed<T, N> load_unaligned_halves(const T* first) {
  const bool odd = reinterpret_cast<uint64>(first) & 2;
  const unsigned single = read_global<2>(first + (odd ? 0 : N - 2)).words[0];
  const unsigned last = read_global<2>(first + N - 1).words[0];
  Packed<T, N> packed;
  unsigned carried = single;
#pragma unroll
  for (int w = 0; w < N / 2 - 1; ++w) {
    const unsigned word = read_global<4>(first + odd + 2 * w).words[0];
    packed.words[w] = odd ? carried | word << 16 : word;
    carried = word >> 16;
  }
  packed.words[N / 2 - 1] = (odd ? carried : single) | last << 16;
  return packed;
}

template <int N, int Align = N, class T, class Index> DEVICE Packed<T, N> load(const T* data, Index at) {
  constexpr int BYTES = Align * sizeof(T) < 16 ? Align * sizeof(T) : 16;
  if constexpr (sizeof(T) == 2 && Align == 1 && N >= 8) return load_unaligned_halves<N>(data + at);
  Packed<T, N> packed = {};
#pragma unroll
  for (int byte = 0; byte < N * int(sizeof(T)); byte += BYTES) {
    const Chunk<BYTES> chunk = read_global<BYTES>(reinterpret_cast<const char*>(data + at) + byte);
#pragma unroll
    for (int w = 0; w < (BYTES + 3) / 4; ++w) packed.words[byte / 4 + w] |= unsigned(chunk.words[w]) << byte % 4 * 8;
  }
  return packed;
}
template <int N, int Align = N, class T, class Index>
DEVICE Packed<T, N> load_if(bool wanted, const T* data, Index at) {
  return wanted ? load<N, Align>(data, at) : Packed<T, N>{};
}
template <class T, class Index> DEVICE Computed<T> load(const T* data, Index at) { return load<1>(data, at)[0]; }
template <class T, class Index> DEVICE Computed<T> load_if(bool wanted, const T* data, Index at) {
  return load_if<1>(wanted, data, at)[0];
}

// Starts filling a slot in shared memory, which may be read after `wait_for_copies`. Narrow accesses are synchronous.
template <int N, int Align = N, class T, class Index>
DEVICE void load_async(Packed<T, N>& slot, const T* data, Index at) {
  constexpr int BYTES = Align * sizeof(T) < 16 ? Align * sizeof(T) : 16;
  if constexpr (BYTES < 4) {
    slot = load<N, Align>(data, at);
  } else {
#pragma unroll
    for (int byte = 0; byte < N * int(sizeof(T)); byte += BYTES) {
      copy_async<BYTES>(slot.words + byte / 4, reinterpret_cast<const char*>(data + at) + byte);
    }
  }
}
template <int N, int Align = N, class T, class Index>
DEVICE void load_async_if(bool wanted, Packed<T, N>& slot, const T* data, Index at) {
  if (wanted) load_async<N, Align>(slot, data, at);
  else slot = {};
}

template <class T, class Index> DEVICE void prefetch_to_l2(const T* data, Index at) { prefetch_global(data + at); }

template <int N, int Align = N, bool Streaming = false, class T, class Index>
DEVICE void store(T* data, Index at, const Vec<Computed<T>, N>& values) {
  constexpr int BYTES = Align * sizeof(T) < 16 ? Align * sizeof(T) : 16;
  const Packed<T, N> packed = pack<T>(values);
#pragma unroll
  for (int byte = 0; byte < N * int(sizeof(T)); byte += BYTES) {
    Chunk<BYTES> chunk;
#pragma unroll
    for (int w = 0; w < (BYTES + 3) / 4; ++w) chunk.words[w] = packed.words[byte / 4 + w] >> byte % 4 * 8;
    if constexpr (Streaming && BYTES == 16) stream_global(reinterpret_cast<char*>(data + at) + byte, chunk);
    else write_global<BYTES>(reinterpret_cast<char*>(data + at) + byte, chunk);
  }
}
template <int N, int Align = N, class T, class Index>
DEVICE void store_streaming(T* data, Index at, const Vec<Computed<T>, N>& values) {
  store<N, Align, true>(data, at, values);
}
template <class T, class Index> DEVICE void store(T* data, Index at, Computed<T> value) {
  store<1>(data, at, Vec<Computed<T>, 1>{{value}});
}

template <class T> DEVICE T* shared_array(int byte_offset) {
  return reinterpret_cast<T*>(shared_memory() + byte_offset);
}

// A square of Edge x Edge elements in shared memory, written by vectors along its lines and read across them.
// The vectors of a line are swizzled by XOR with `line / N`, so that neither direction has bank conflicts.
template <class T, int Edge, int N> struct Tile {
  T* elements;

  DEVICE static int place(int line, int at) { return line * Edge + (at / N ^ line / N) * N + at % N; }

  DEVICE void put(int line, int at, const Packed<T, N>& packed) const {
    if constexpr (sizeof(T) * N >= 4) *reinterpret_cast<Packed<T, N>*>(elements + place(line, at)) = packed;
    else reinterpret_cast<Chunk<sizeof(T) * N>*>(elements + place(line, at))->words[0] = packed.words[0];
  }

  DEVICE Computed<T> get(int line, int at) const {
    const T element = elements[place(line, at)];
    if constexpr (is_same<T, Computed<T>>) return element;
    else return Packed<T, 1>{{element.bits}}[0];
  }
};
