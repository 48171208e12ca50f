// One kernel parameter that holds the arguments of many parts of a launch. ../lower_map_table.py gives its layout.
#pragma once

template <int WORDS> struct Table { unsigned long long words[WORDS]; };

// A value of fewer than 8 bytes lies at the start of its word.
template <class T, int WORDS> DEVICE T word(const Table<WORDS>& table, int position) {
  return same_bits<T>(table.words[position]);
}

template <class T, int WORDS> DEVICE T* address(const Table<WORDS>& table, int position) {
  return global_pointer(word<T*>(table, position));
}

// The position of the entry of the part that `block` belongs to. Each entry starts with the end of its part's blocks.
template <int ENTRY_WORDS, int WORDS> DEVICE int find_entry(const Table<WORDS>& table, int block) {
  int low = 0, high = word<int>(table, 0) - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (block < word<int>(table, 1 + middle * ENTRY_WORDS)) high = middle;
    else low = middle + 1;
  }
  return 1 + low * ENTRY_WORDS;
}
