// Every intrinsic and all inline PTX. The emulator replaces this file, and shares the rest of the prelude.
// Outside this file, kernels use only threadIdx.x, blockIdx.x, gridDim.x, CUDA's math library and function attributes.
#pragma once

#define DEVICE __device__ __forceinline__

// A large parameter that a kernel indexes where it lies, without a copy in each thread.
#define GRID_CONSTANT(Type) const __grid_constant__ Type

// The compiler knows this of a kernel's own pointers, but not of one that it reads from a table.
template <class T> DEVICE T* global_pointer(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// ---- Bits

template <class To, class From> DEVICE To same_bits(const From& from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

DEVICE float float_from_bits(unsigned bits) { return __uint_as_float(bits); }
DEVICE unsigned bits_of(float x) { return __float_as_uint(x); }
DEVICE double double_from_bits(unsigned long long bits) { return __longlong_as_double(bits); }
DEVICE unsigned long long bits_of(double x) { return __double_as_longlong(x); }

// Rounds two floats to 16 bits, with ties to even, and packs them as the low and the high half of a word.
DEVICE unsigned pack_bf16(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
DEVICE unsigned pack_f16(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
DEVICE float unpack_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

#if __CUDA_ARCH__ >= 890
#define HAS_FLOAT8_INSTRUCTIONS
// These round two floats to 8 bits, as the low and the high byte. A value that is too large becomes the largest number.
DEVICE unsigned saturate_e4m3(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE unsigned saturate_e5m2(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

// Makes the compiler treat `word` as a new value. It then unpacks the word again, instead of keeping the floats from an
// earlier pass in twice the registers. The empty `asm` is free, but ptxas sees through it. To stop ptxas too costs one
// instruction: a multiplication by gridDim.y, which is always 1.
template <bool FromPtxas> DEVICE void forget_origin(unsigned& word) {
  if constexpr (FromPtxas) word *= gridDim.y;
  else asm volatile("" : "+r"(word));
}

// ---- Arithmetic

// A product that is never contracted into a fused multiply-add.
DEVICE float rounded_mul(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_mul(double a, double b) { return __dmul_rn(a, b); }

// a * b + c on both halves of the words, each of which is a bfloat16. It rounds once.
DEVICE unsigned fma_bf16(unsigned a, unsigned b, unsigned c) {
  unsigned word;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
  return word;
}

// These give NaN if either operand is NaN.
DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Each of these is within 2 ulp. The `flushed` ones flush subnormal operands and results to zero.
DEVICE float flushed_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Its absolute error is under 2^-22 from 0.5 to 2.
DEVICE float flushed_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float flushed_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float approx_div(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Its relative error is under 2^-11, which is at most an eighth of a bfloat16's last place.
DEVICE float coarse_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// ---- Global memory. Every access goes through these, at an address that is a multiple of its size.

template <int Bytes> struct Chunk { alignas(Bytes) unsigned words[Bytes / 4]; };
template <> struct Chunk<2> { unsigned short words[1]; };
template <> struct Chunk<1> { unsigned char words[1]; };

template <int Bytes> DEVICE Chunk<Bytes> read_global(const void* address) {
  return *static_cast<const Chunk<Bytes>*>(address);
}
template <int Bytes> DEVICE void write_global(void* address, Chunk<Bytes> chunk) {
  *static_cast<Chunk<Bytes>*>(address) = chunk;
}
// A write that leaves the caches to the data which the kernel still has to read.
DEVICE void stream_global(void* address, Chunk<16> chunk) {
  asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(address), "r"(chunk.words[0]), "r"(chunk.words[1]), "r"(chunk.words[2]), "r"(chunk.words[3])
               : "memory");
}
// Starts to bring the sector at `address` into L2, and does not wait for it.
DEVICE void prefetch_global(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE void add_global(float* address, float x) { atomicAdd(address, x); }
DEVICE void add_global(double* address, double x) { atomicAdd(address, x); }
DEVICE void add_global(int* address, int x) { atomicAdd(address, x); }
DEVICE void add_global(long long* address, long long x) { atomicAdd(reinterpret_cast<unsigned long long*>(address), x); }
// Adds to four floats at an address that is a multiple of 16. Each of the four is atomic by itself.
DEVICE void add_global(float* address, float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(a), "f"(b), "f"(c), "f"(d));
#else
  atomicAdd(address, a), atomicAdd(address + 1, b), atomicAdd(address + 2, c), atomicAdd(address + 3, d);
#endif
}
// Stores `wanted` if memory holds `expected`, and returns what it held.
template <class Word> DEVICE Word swap_global(Word* address, Word expected, Word wanted) {
  return atomicCAS(address, expected, wanted);
}

DEVICE void note_index(bool is_bad, bool& failed) { failed |= is_bad; }
// Stops the kernel; the next synchronisation reports a device-side assert.
DEVICE void report_index_out_of_range() {
  __assertfail("index out of range", "thunder_fuser", 0, "an indirect access", 1);
}

// ---- Shared memory, aligned to 16 bytes

DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char dynamic_shared[];
  return dynamic_shared;
}

// Starts a copy of 4, 8 or 16 bytes. The data may be read only after `wait_for_copies` has covered its batch.
template <int Bytes> DEVICE void copy_async(void* shared, const void* global) {
  const unsigned address = __cvta_generic_to_shared(shared);
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(global), "n"(Bytes) : "memory");
  }
}
// Closes this thread's batch of copies, which may be empty.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most the `Pending` newest batches of this thread are unfinished.
template <int Pending> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// ---- The clock, for ENABLE=kernel_profile

DEVICE unsigned read_clock() {
  unsigned long long now;  // The 64-bit register is the quicker one to read.
  asm volatile("mov.u64 %0, %%clock64;" : "=l"(now) :: "memory");
  return now;
}
// Adds the time since `last` to `cycles`.
DEVICE void lap(unsigned& cycles, unsigned& last) {
  const unsigned now = read_clock();
  cycles += now - last;
  last = now;
}
// Stalls until `value` is in its registers. It takes an instruction with an effect, or ptxas would drop the read.
template <class T> DEVICE void wait_for_value(const T& value) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  #pragma unroll
  for (const unsigned word : words) {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0x9e3779b9; @p nanosleep.u32 0; }" ::"r"(word) : "memory");
  }
}

// ---- Threads. All 32 lanes of a warp take part in a shuffle, and all threads of a block in a barrier.

DEVICE void sync_block() { __syncthreads(); }
DEVICE unsigned shuffle_xor(unsigned word, int mask) { return __shfl_xor_sync(0xffffffff, word, mask); }
DEVICE unsigned shuffle_from(unsigned word, int lane) { return __shfl_sync(0xffffffff, word, lane); }

#if __CUDA_ARCH__ >= 900
// Lets the stream's next kernel start, and waits until the one before has ended and its writes can be seen. Both do
// nothing between ordinary launches.
DEVICE void wait_for_earlier_kernel() {
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// A split barrier over all threads of the cluster: each thread arrives, and later waits. The only memory access that
// it orders is the opening of a mailbox, since ordering others would take a fence across the whole card.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// A mailbox is an mbarrier: two words of shared memory that count the bytes which the cluster's blocks send to this
// one. One thread opens it, before a cluster barrier. Its uses are numbered from 0, and must not overlap.
DEVICE void open_mailbox(unsigned* mailbox) {
  const unsigned address = __cvta_generic_to_shared(mailbox);
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Writes `word` to `slot` in block `rank` of the cluster, and counts it in that block's `mailbox`.
DEVICE void send_to_peer(int rank, unsigned* mailbox, unsigned* slot, unsigned word) {
  unsigned target = __cvta_generic_to_shared(slot), counter = __cvta_generic_to_shared(mailbox);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(target) : "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(counter) : "r"(rank));
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               ::"r"(target), "r"(word), "r"(counter) : "memory");
}

// All threads of the block wait until `bytes` have arrived. A block must not end while peers still write to it.
DEVICE void wait_for_mail(unsigned* mailbox, int bytes, int use = 0) {
  const unsigned address = __cvta_generic_to_shared(mailbox);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  unsigned has_come;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
                 "selp.u32 %0, 1, 0, p; }" : "=r"(has_come) : "r"(address), "r"(use % 2) : "memory");
  } while (!has_come);
}
#endif
