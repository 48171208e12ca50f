// Runs a grid on one host thread, a cluster at a time. Each CUDA thread is a fiber that runs until it must wait, and
// each warp and block gets as far ahead of the others as it can, so that a missing barrier shows in one of two orders.
#undef _FORTIFY_SOURCE  // The fortified longjmp refuses to change stacks.

#include "machine.h"

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

// The two structures that the Python side fills in.
struct Extent {
  const char* name;
  const char* begin;
  int64_t bytes;
  int64_t writable;
};
struct Launch {
  void (*entry)(void**);
  void** parameters;
  Extent* extents;
  int64_t extent_count, grid, block, cluster, shared_bytes, reverse;
};

EmulatorIndex emulator_thread_index, emulator_block_index, emulator_grid_size;

namespace {

constexpr int WARP = 32, MAX_BLOCK = 1024, MAX_CLUSTER = 16;
constexpr unsigned char POISON = 0xff;  // A NaN in every floating-point type.
constexpr size_t PAGE = 64 << 10;       // A multiple of the host's page size.
constexpr size_t STACK_BYTES = 256 << 10, SHARED_FENCE = 4 << 20, MAX_SHARED = 1 << 20;

struct Fiber {
  jmp_buf start, resume;
  Fiber* next_idle;
};
struct Copy {
  void* shared;
  const void* global;
  int bytes, batch;
};
struct Mailbox {
  int bytes;
  int opener_arrivals;  // It holds poison, and so is negative, until the mailbox is opened.
};
enum State { READY, AT_BARRIER, AT_SHUFFLE, AT_CLUSTER_WAIT, AT_MAILBOX, FINISHED };
struct Block;
struct Thread {
  Block* block;
  int index;
  State state;
  Fiber* fiber;
  const char* file;  // This and `line` say where the thread is waiting.
  int line;
  unsigned offered, received;
  int source_lane;
  int arrivals, waits;  // How often the thread has arrived and waited at the cluster's barrier.
  const Mailbox* mailbox;
  int expected_bytes;
  Copy* copies;
  int copy_count, copy_capacity, batch;
};
struct Block {
  unsigned index;
  int running;
  char* arena;  // MAX_SHARED bytes between two guard pages. The block's shared memory lies at its end.
  char* shared;
  Thread threads[MAX_BLOCK];
};

const Launch* launch;
Block blocks[MAX_CLUSTER];
Thread* current;
Fiber* idle_fibers;
jmp_buf scheduler, abandon;
int last_extent;
char message[1024];

int in_order(int position, int count) { return launch->reverse ? count - 1 - position : position; }

// ---- Fibers. Each switch by ucontext is a system call, so ucontext only creates them and longjmp switches.

char* map_between_fences(size_t bytes, size_t fence) {
  void* all = mmap(nullptr, bytes + 2 * fence, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (all == MAP_FAILED || mprotect(static_cast<char*>(all) + fence, bytes, PROT_READ | PROT_WRITE))
    emulator_fail("the host has no memory left for the emulator");
  return static_cast<char*>(all) + fence;
}

void release_fiber(Thread& thread) {
  thread.fiber->next_idle = idle_fibers;
  idle_fibers = thread.fiber;
  thread.fiber = nullptr;
}

void fiber_main() {
  _setjmp(current->fiber->start);  // Later threads on this fiber begin here.
  launch->entry(launch->parameters);
  current->state = FINISHED;
  --current->block->running;
  release_fiber(*current);
  _longjmp(scheduler, 1);
}

[[noreturn]] void start_current() {
  if (idle_fibers) {
    current->fiber = idle_fibers;
    idle_fibers = idle_fibers->next_idle;
    _longjmp(current->fiber->start, 1);
  }
  char* memory = map_between_fences(STACK_BYTES, PAGE);
  // Stacks that all began at the same page offset would compete for the same cache sets.
  static unsigned made;
  const size_t stack_bytes = STACK_BYTES - 2048 - made++ % 61 * 192;
  current->fiber = reinterpret_cast<Fiber*>(memory + stack_bytes);
  static_assert(sizeof(Fiber) <= 2048);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = memory;
  context.uc_stack.ss_size = stack_bytes;
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
  abort();
}

__attribute__((noinline)) void run_thread(Thread& thread) {
  current = &thread;
  emulator_thread_index.x = thread.index;
  emulator_block_index.x = thread.block->index;
  if (!_setjmp(scheduler)) {
    if (current->fiber) _longjmp(current->fiber->resume, 1);
    start_current();
  }
  current = nullptr;
}

void wait_at(State state, const char* file, int line) {
  current->state = state;
  current->file = file;
  current->line = line;
  if (!_setjmp(current->fiber->resume)) _longjmp(scheduler, 1);
}

// ---- Scheduling

const char* describe(State state) {
  if (state == AT_MAILBOX) return "a mailbox";
  return state == AT_BARRIER ? "a barrier" : state == AT_SHUFFLE ? "a shuffle" : "the cluster's barrier";
}

[[noreturn]] void fail_apart(const char* fault, const Thread& a, const Thread& b) {
  emulator_fail("%s: thread %d of block %u waits at %s (%s:%d), but thread %d of block %u at %s (%s:%d)", fault,
                a.index, a.block->index, describe(a.state), a.file, a.line, b.index, b.block->index,
                describe(b.state), b.file, b.line);
}

// Releases the threads if all those that have not finished are waiting in this state.
bool release(Thread* threads, int count, State state) {
  const Thread* first = nullptr;
  for (Thread* thread = threads; thread < threads + count; ++thread) {
    if (thread->state == FINISHED) continue;
    if (thread->state != state) return false;
    if (!first) first = thread;
    if (thread->line != first->line || (thread->file != first->file && strcmp(thread->file, first->file)))
      fail_apart("divergence", *first, *thread);
  }
  for (Thread* thread = threads; thread < threads + count; ++thread) {
    if (thread->state == FINISHED) continue;
    if (state == AT_SHUFFLE) {
      if (thread->source_lane >= count || threads[thread->source_lane].state == FINISHED)
        emulator_fail("divergence: thread %d of block %u shuffles (%s:%d) with lane %d, which is not running",
                      thread->index, thread->block->index, thread->file, thread->line, thread->source_lane);
      thread->received = threads[thread->source_lane].offered;
    }
    thread->state = READY;
  }
  return first;
}

void run_warp(Thread* lanes, int count) {
  do {
    for (int position = 0; position < count; ++position) {
      Thread& lane = lanes[in_order(position, count)];
      if (lane.state == READY) run_thread(lane);
    }
  } while (release(lanes, count, AT_SHUFFLE));
}

void run_block(Block& block) {
  const int warps = (launch->block + WARP - 1) / WARP;
  do {
    for (int position = 0; position < warps; ++position) {
      const int first = in_order(position, warps) * WARP, left = launch->block - first;
      run_warp(block.threads + first, left < WARP ? left : WARP);
    }
  } while (release(block.threads, launch->block, AT_BARRIER));
}

template <class Visit> void each_running_thread(Visit visit) {
  for (Block* block = blocks; block < blocks + launch->cluster; ++block)
    for (int index = 0; block->running && index < launch->block; ++index)
      if (block->threads[index].state != FINISHED) visit(block->threads[index]);
}

bool release_cluster() {
  int completed = INT32_MAX;
  each_running_thread([&](Thread& thread) { completed = thread.arrivals < completed ? thread.arrivals : completed; });
  bool released = false;
  each_running_thread([&](Thread& thread) {
    const bool has_mail = thread.state == AT_MAILBOX && thread.mailbox->bytes >= thread.expected_bytes;
    if (!has_mail && (thread.state != AT_CLUSTER_WAIT || thread.waits > completed)) return;
    thread.state = READY;
    released = true;
  });
  return released;
}

void check_for_deadlock() {
  const Thread *first = nullptr, *other = nullptr;
  each_running_thread([&](Thread& thread) {
    if (!first) first = other = &thread;
    if (other == first && thread.state != first->state) other = &thread;
  });
  if (first) fail_apart("deadlock", *first, *other);
}

// The bytes around shared memory that no guard page covers.
char* slack_begin(const Block& block) { return block.shared - block.arena < 1024 ? block.arena : block.shared - 1024; }

void prepare(Block& block, unsigned index) {
  if (!block.arena) block.arena = map_between_fences(MAX_SHARED, SHARED_FENCE);
  block.shared = block.arena + MAX_SHARED - (launch->shared_bytes + 15) / 16 * 16;
  memset(slack_begin(block), POISON, block.arena + MAX_SHARED - slack_begin(block));
  block.index = index;
  block.running = launch->block;
  for (int position = 0; position < launch->block; ++position) {
    Thread& thread = block.threads[position];
    thread.block = &block;
    thread.index = position;
    thread.state = READY;
    thread.arrivals = thread.waits = thread.copy_count = thread.batch = 0;
  }
}

void check_untouched(const Block& block, const char* begin, const char* end) {
  for (const char* byte = begin; byte < end; ++byte)
    if (static_cast<unsigned char>(*byte) != POISON)
      emulator_fail("block %u wrote out of bounds at byte %td of its %td bytes of shared memory", block.index,
                    byte - block.shared, ptrdiff_t(launch->shared_bytes));
}

void run_cluster(unsigned first_block) {
  for (int rank = 0; rank < launch->cluster; ++rank) prepare(blocks[rank], first_block + rank);
  do {
    for (int position = 0; position < launch->cluster; ++position)
      run_block(blocks[in_order(position, launch->cluster)]);
  } while (release_cluster());
  check_for_deadlock();
  for (const Block* block = blocks; block < blocks + launch->cluster; ++block) {
    check_untouched(*block, slack_begin(*block), block->shared);
    check_untouched(*block, block->shared + launch->shared_bytes, block->arena + MAX_SHARED);
  }
}

// ---- Checks of memory

void check_global(const void* pointer, int bytes, bool writes) {
  const char *address = static_cast<const char*>(pointer), *access = writes ? "write" : "read";
  for (int tried = 0; tried < launch->extent_count; ++tried) {
    const Extent& extent = launch->extents[last_extent];
    if (address >= extent.begin && address - extent.begin <= extent.bytes - bytes && (extent.writable || !writes)) {
      if (uintptr_t(address) & (bytes - 1))
        emulator_fail("misaligned %s of %d bytes at byte %td of %s", access, bytes, address - extent.begin,
                      extent.name);
      return;
    }
    if (++last_extent == launch->extent_count) last_extent = 0;
  }
  const Extent* nearest = nullptr;
  ptrdiff_t least = PTRDIFF_MAX;
  for (const Extent* extent = launch->extents; extent < launch->extents + launch->extent_count; ++extent) {
    const ptrdiff_t offset = address - extent->begin, distance = offset < 0 ? -offset : offset + bytes - extent->bytes;
    if (distance < least) least = distance, nearest = extent;
  }
  if (!nearest) emulator_fail("%s out of bounds: the kernel has no buffer", access);
  if (least <= 0) emulator_fail("write to %s, which is read-only", nearest->name);
  emulator_fail("%s out of bounds: %d bytes at byte %td of %s, which has %td", access, bytes, address - nearest->begin,
                nearest->name, ptrdiff_t(nearest->bytes));
}

ptrdiff_t checked_shared_offset(const void* address, int bytes) {
  const ptrdiff_t offset = static_cast<const char*>(address) - current->block->shared;
  if (offset < 0 || offset > launch->shared_bytes - bytes)
    emulator_fail("access out of bounds at byte %td of %td bytes of shared memory", offset,
                  ptrdiff_t(launch->shared_bytes));
  if (offset % bytes) emulator_fail("misaligned access of %d bytes at byte %td of shared memory", bytes, offset);
  return offset;
}

// A thread may use a mailbox once it has passed the cluster barrier that follows the opening.
Mailbox& checked_mailbox(const Block& block, const unsigned* own) {
  Mailbox& mailbox = *reinterpret_cast<Mailbox*>(block.shared + checked_shared_offset(own, sizeof(Mailbox)));
  if (mailbox.opener_arrivals < 0 || current->waits <= mailbox.opener_arrivals)
    emulator_fail("use of a mailbox of block %u that is not known to be open", block.index);
  return mailbox;
}

constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE};
struct sigaction previous_actions[3];
thread_local bool is_launching;

// A signal that is not one of our checks takes its usual course, so that a real crash stays a crash.
void on_signal(int signal, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0;
  if (is_fault && is_launching && current) {
    if (signal == SIGFPE) emulator_fail("integer division by zero, or of the lowest integer by -1");
    const char *address = static_cast<char*>(info->si_addr), *arena = current->block->arena;
    if (address >= arena - SHARED_FENCE && address < arena + MAX_SHARED + SHARED_FENCE)
      checked_shared_offset(address, 1);
  }
  for (int position = 0; position < 3; ++position)
    if (SIGNALS[position] == signal) sigaction(signal, &previous_actions[position], nullptr);
  if (!is_fault) raise(signal);
}

struct SourceLocation {
  const char* file;
  unsigned line, column;
};

}  // namespace

extern "C" {

// Returns null, or a description of the fault. Only one launch may run at a time.
const char* emulator_launch(const Launch* given) {
  launch = given;
  last_extent = 0;
  message[0] = 0;
  emulator_grid_size.x = launch->grid;
  is_launching = true;
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  for (int position = 0; position < 3; ++position) sigaction(SIGNALS[position], &action, &previous_actions[position]);
  if (!_setjmp(abandon)) {
    if (launch->block > MAX_BLOCK || launch->cluster > MAX_CLUSTER || size_t(launch->shared_bytes) > MAX_SHARED)
      emulator_fail("the launch is too large for the emulator");
    const int clusters = launch->grid / launch->cluster;
    for (int position = 0; position < clusters; ++position) run_cluster(in_order(position, clusters) * launch->cluster);
  } else {
    current = nullptr;
    for (Block& block : blocks)
      for (Thread& thread : block.threads)
        if (thread.fiber) release_fiber(thread);
  }
  for (int position = 0; position < 3; ++position) sigaction(SIGNALS[position], &previous_actions[position], nullptr);
  is_launching = false;
  return message[0] ? message : nullptr;
}

void emulator_fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message - 64, format, values);
  va_end(values);
  if (current)
    snprintf(message + strlen(message), 64, " (thread %d of block %u)", current->index, current->block->index);
  _longjmp(abandon, 1);
}

void emulator_read(void* value, const void* global, int bytes) {
  check_global(global, bytes, false);
  memcpy(value, global, bytes);
}

void emulator_write(void* global, const void* value, int bytes) {
  check_global(global, bytes, true);
  memcpy(global, value, bytes);
}

char* emulator_shared_memory() { return current->block->shared; }

void emulator_copy_async(void* shared, const void* global, int bytes) {
  checked_shared_offset(shared, bytes);
  check_global(global, bytes, false);
  memset(shared, POISON, bytes);  // Until the wait, neither the old nor the new value can be relied on.
  Thread& thread = *current;
  if (thread.copy_count == thread.copy_capacity) {
    void* grown = realloc(thread.copies, (2 * thread.copy_capacity + 8) * sizeof(Copy));
    if (!grown) emulator_fail("the host has no memory left for the emulator");
    thread.copies = static_cast<Copy*>(grown);
    thread.copy_capacity = 2 * thread.copy_capacity + 8;
  }
  thread.copies[thread.copy_count++] = {shared, global, bytes, thread.batch};
}

void emulator_commit_copies() { ++current->batch; }

void emulator_wait_for_copies(int pending) {
  int kept = 0;
  for (const Copy* copy = current->copies; copy < current->copies + current->copy_count; ++copy) {
    if (copy->batch < current->batch - pending) memcpy(copy->shared, copy->global, copy->bytes);
    else current->copies[kept++] = *copy;
  }
  current->copy_count = kept;
}

unsigned emulator_clock() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

void emulator_sync_block(const char* file, int line) { wait_at(AT_BARRIER, file, line); }

unsigned emulator_shuffle(unsigned word, int lane, const char* file, int line) {
  current->offered = word;
  current->source_lane = lane & (WARP - 1);
  wait_at(AT_SHUFFLE, file, line);
  return current->received;
}

void emulator_cluster_arrive() {
  if (current->arrivals++ != current->waits)
    emulator_fail("two arrivals at the cluster's barrier with no wait between");
}

void emulator_cluster_wait(const char* file, int line) {
  if (++current->waits != current->arrivals) emulator_fail("a wait at the cluster's barrier with no arrival before it");
  wait_at(AT_CLUSTER_WAIT, file, line);
}

void emulator_open_mailbox(unsigned* mailbox) {
  checked_shared_offset(mailbox, sizeof(Mailbox));
  *reinterpret_cast<Mailbox*>(mailbox) = {0, current->arrivals};
}

void emulator_send_to_peer(int rank, unsigned* mailbox, unsigned* slot, unsigned word) {
  if (rank < 0 || rank >= launch->cluster)
    emulator_fail("send to rank %d of a cluster of %d", rank, int(launch->cluster));
  const Block& peer = blocks[rank];
  if (!peer.running) emulator_fail("send to block %u, which has finished", peer.index);
  checked_mailbox(peer, mailbox).bytes += sizeof word;
  *reinterpret_cast<unsigned*>(peer.shared + checked_shared_offset(slot, sizeof word)) = word;
}

void emulator_wait_for_mail(unsigned* mailbox, int bytes, const char* file, int line) {
  current->mailbox = &checked_mailbox(*current->block, mailbox);
  current->expected_bytes = bytes;
  wait_at(AT_MAILBOX, file, line);
  if (current->mailbox->bytes > bytes) emulator_fail("the block was sent more bytes than it expects");
}

// Kernels are compiled with a few of the compiler's checks for undefined behaviour, which call these.
#define REPORTS(check, fault) \
  void __ubsan_handle_##check(const SourceLocation* at) { emulator_fail(fault " at %s:%u", at->file, at->line); }
REPORTS(type_mismatch_v1, "misaligned access")
REPORTS(out_of_bounds, "array index out of bounds")
REPORTS(add_overflow, "signed integer overflow")
REPORTS(sub_overflow, "signed integer overflow")
REPORTS(mul_overflow, "signed integer overflow")
REPORTS(negate_overflow, "signed integer overflow")
REPORTS(divrem_overflow, "signed integer overflow")
}
