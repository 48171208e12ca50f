// The emulator's twin of codegen/prelude/hardware.cuh. It includes no system header: those are slow to compile, and
// declare names such as `y0` and `index` that kernels use for their own variables.
#pragma once

#include "cuda_math.h"
#include "machine.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define DEVICE inline
#define GRID_CONSTANT(Type) const Type&

#define threadIdx emulator_thread_index
#define blockIdx emulator_block_index
#define gridDim emulator_grid_size

// As the last parameters of a function, these say where it was called.
#define EMULATOR_CALLER const char *file = __builtin_FILE(), int line = __builtin_LINE()

template <class T> DEVICE T* global_pointer(T* pointer) { return pointer; }

// ---- Bits

template <class To, class From> DEVICE To same_bits(const From& from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

DEVICE float float_from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
DEVICE unsigned bits_of(float x) { return __builtin_bit_cast(unsigned, x); }
DEVICE double double_from_bits(unsigned long long bits) { return __builtin_bit_cast(double, bits); }
DEVICE unsigned long long bits_of(double x) { return __builtin_bit_cast(unsigned long long, x); }

unsigned pack_bf16(float low, float high) EMULATOR_SYMBOL(pack_bf16);
unsigned pack_f16(float low, float high) EMULATOR_SYMBOL(pack_f16);
float unpack_f16(unsigned short bits) EMULATOR_SYMBOL(unpack_f16);

template <bool FromPtxas> DEVICE void forget_origin(unsigned&) {}

// ---- Arithmetic. The host compiler contracts nothing, and the approximate forms are as exact as libm.

DEVICE float rounded_mul(float a, float b) { return a * b; }
DEVICE double rounded_mul(double a, double b) { return a * b; }

DEVICE unsigned fma_bf16(unsigned a, unsigned b, unsigned c) {
  constexpr unsigned HIGH = 0xffff0000;
  const float low = float_from_bits(a << 16) * float_from_bits(b << 16) + float_from_bits(c << 16);
  return pack_bf16(low, float_from_bits(a & HIGH) * float_from_bits(b & HIGH) + float_from_bits(c & HIGH));
}

float maximum(float a, float b) EMULATOR_SYMBOL(maximum);
float minimum(float a, float b) EMULATOR_SYMBOL(minimum);

float flushed_exp2(float x) EMULATOR_SYMBOL(flushed_exp2);
DEVICE float flushed_log2(float x) { return log2f(x); }
float flushed_reciprocal(float x) EMULATOR_SYMBOL(flushed_reciprocal);
DEVICE float approx_div(float a, float b) { return a / b; }
DEVICE float coarse_tanh(float x) { return tanhf(x); }

// ---- Global memory

template <int Bytes> struct Chunk { alignas(Bytes) unsigned words[Bytes / 4]; };
template <> struct Chunk<2> { unsigned short words[1]; };
template <> struct Chunk<1> { unsigned char words[1]; };

template <int Bytes> DEVICE Chunk<Bytes> read_global(const void* address) {
  Chunk<Bytes> chunk;
  emulator_read(&chunk, address, Bytes);
  return chunk;
}
template <int Bytes> DEVICE void write_global(void* address, Chunk<Bytes> chunk) {
  emulator_write(address, &chunk, Bytes);
}
DEVICE void stream_global(void* address, Chunk<16> chunk) { write_global(address, chunk); }
// It reads, so that an address outside its buffer is found.
DEVICE void prefetch_global(const void* address) { read_global<1>(address); }

// No other thread runs between the read and the write.
template <class T> DEVICE void add_global(T* address, T x) {
  T sum = same_bits<T>(read_global<sizeof(T)>(address));
  if constexpr (T(0.5) != 0) sum += x;
  else __builtin_add_overflow(sum, x, &sum);
  emulator_write(address, &sum, sizeof(T));
}
DEVICE void add_global(float* address, float a, float b, float c, float d) {
  read_global<16>(address);  // This checks the alignment.
  add_global(address, a), add_global(address + 1, b), add_global(address + 2, c), add_global(address + 3, d);
}
template <class Word> DEVICE Word swap_global(Word* address, Word expected, Word wanted) {
  const Word found = same_bits<Word>(read_global<sizeof(Word)>(address));
  if (found == expected) emulator_write(address, &wanted, sizeof(Word));
  return found;
}

// A process outlives this fault here, so it is reported before a scatter can write to the wrong place.
DEVICE void report_index_out_of_range() { emulator_fail("index out of range in an indirect load or store"); }
DEVICE void note_index(bool is_bad, bool&) {
  if (is_bad) report_index_out_of_range();
}

// ---- Shared memory

DEVICE char* shared_memory() { return emulator_shared_memory(); }

template <int Bytes> DEVICE void copy_async(void* shared, const void* global) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16, "cp.async copies 4, 8 or 16 bytes");
  emulator_copy_async(shared, global, Bytes);
}
DEVICE void commit_copies() { emulator_commit_copies(); }
template <int Pending> DEVICE void wait_for_copies() { emulator_wait_for_copies(Pending); }

// ---- The clock counts the host's nanoseconds. At a barrier, that includes the work of the threads that run meanwhile.

DEVICE unsigned read_clock() { return emulator_clock(); }
DEVICE void lap(unsigned& cycles, unsigned& last) {
  const unsigned now = read_clock();
  cycles += now - last;
  last = now;
}
template <class T> DEVICE void wait_for_value(const T&) {}

// ---- Threads

DEVICE void sync_block(EMULATOR_CALLER) { emulator_sync_block(file, line); }
DEVICE unsigned shuffle_xor(unsigned word, int mask, EMULATOR_CALLER) {
  return emulator_shuffle(word, threadIdx.x ^ mask, file, line);
}
DEVICE unsigned shuffle_from(unsigned word, int lane, EMULATOR_CALLER) {
  return emulator_shuffle(word, lane, file, line);
}

#if __CUDA_ARCH__ >= 900
DEVICE void wait_for_earlier_kernel() {}
DEVICE void cluster_arrive() { emulator_cluster_arrive(); }
DEVICE void cluster_wait(EMULATOR_CALLER) { emulator_cluster_wait(file, line); }
DEVICE void open_mailbox(unsigned* mailbox) { emulator_open_mailbox(mailbox); }
DEVICE void send_to_peer(int rank, unsigned* mailbox, unsigned* slot, unsigned word) {
  emulator_send_to_peer(rank, mailbox, slot, word);
}
DEVICE void wait_for_mail(unsigned* mailbox, int bytes, int use = 0, EMULATOR_CALLER) {
  emulator_wait_for_mail(mailbox, bytes * (use + 1), file, line);
}
#endif
