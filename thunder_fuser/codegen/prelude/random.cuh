// Random numbers as a function of the element's number, so that every schedule draws the same ones.
#pragma once

// Philox4x32-10 (Salmon et al., 2011), keyed by `seed`, at the counter (offset, block).
DEVICE Vec<unsigned, 4> philox(uint64 seed, uint64 offset, uint64 block) {
  unsigned key0 = seed, key1 = seed >> 32;
  Vec<unsigned, 4> c = {{unsigned(offset), unsigned(offset >> 32), unsigned(block), unsigned(block >> 32)}};
#pragma unroll
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    const uint64 first = uint64(c[0]) * 0xD2511F53, second = uint64(c[2]) * 0xCD9E8D57;
    c = {{unsigned(second >> 32) ^ c[1] ^ key0, unsigned(second), unsigned(first >> 32) ^ c[3] ^ key1, unsigned(first)}};
  }
  return c;
}

DEVICE float to_unit_interval(unsigned word) { return float(word >> 8) * (1.0f / (1 << 24)); }

template <class Index> DEVICE float uniform(int64 seed, int64 offset, Index element) {
  const Vec<unsigned, 4> words = philox(seed, offset, Unsigned<Index>(element) / 4);
  return to_unit_interval(element & 2 ? (element & 1 ? words[3] : words[2]) : (element & 1 ? words[1] : words[0]));
}

// The numbers of the N elements from `first` on. Both N and `first` are multiples of four.
template <int N, class Index> DEVICE Vec<float, N> uniform(int64 seed, int64 offset, Index first) {
  Vec<float, N> values;
#pragma unroll
  for (int block = 0; block < N / 4; ++block) {
    const Vec<unsigned, 4> words = philox(seed, offset, Unsigned<Index>(first) / 4 + block);
#pragma unroll
    for (int w = 0; w < 4; ++w) values[4 * block + w] = to_unit_interval(words[w]);
  }
  return values;
}
