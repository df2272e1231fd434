// Runs a launch one block at a time, with each thread as a coroutine.
//
// The schedule is as unkind as CUDA allows. Each warp runs alone as far as the next barrier, and
// blocks, warps and lanes go in the opposite order on alternate turns. Shared memory starts as NaN,
// and AddressSanitizer guards its end. So a missing barrier gives a wrong result every time.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

constexpr size_t kSharedBytes = 48 << 10, kStackBytes = 32 << 10;
constexpr unsigned kWarp = 32, kMaxThreads = 1024;

namespace gatekern::cuda {
uint4 shared_memory[kSharedBytes / sizeof(uint4)];
}

dim3 threadIdx, blockIdx, blockDim, gridDim;
__attribute__((visibility("default"))) unsigned emulated_launches = 0;  // test_launches.py reads it

namespace {

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Thread {
  ucontext_t context;
  State state;
  float offered, received;
  int distance;
  alignas(16) char stack[kStackBytes];
};

Thread threads[kMaxThreads];
ucontext_t scheduler;
const std::function<void()>* body;

[[noreturn]] void fail(const char* what) {
  std::fprintf(stderr, "CUDA emulator: %s, in block %u\n", what, blockIdx.x);
  std::abort();
}

void wait_as(State state) {
  threads[threadIdx.x].state = state;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}

unsigned nth(unsigned i, unsigned n, bool reversed) { return reversed ? n - 1 - i : i; }

// Until each lane is done or at a barrier.
void run_warp(unsigned first, bool reversed) {
  Thread* lanes = threads + first;
  for (;;) {
    unsigned shuffling = 0;
    for (unsigned i = 0; i < kWarp; ++i) {
      threadIdx.x = first + nth(i, kWarp, reversed);
      Thread& thread = threads[threadIdx.x];
      if (thread.state == State::kReady) swapcontext(&scheduler, &thread.context);
      shuffling += thread.state == State::kAtShuffle;
    }
    if (shuffling == 0) return;
    if (shuffling != kWarp) fail("only part of a warp reached a shuffle");
    for (unsigned i = 0; i < kWarp; ++i) {
      lanes[i].received = lanes[i ^ lanes[i].distance].offered;
      lanes[i].state = State::kReady;
    }
  }
}

void run_block(size_t shared_bytes, bool reversed) {
  char* shared = reinterpret_cast<char*>(gatekern::cuda::shared_memory);
  ASAN_UNPOISON_MEMORY_REGION(shared, kSharedBytes);
  std::memset(shared, 0xff, shared_bytes);
  ASAN_POISON_MEMORY_REGION(shared + shared_bytes, kSharedBytes - shared_bytes);

  for (unsigned i = 0; i < blockDim.x; ++i) {
    Thread& thread = threads[i];
    if (!thread.context.uc_link) getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack;
    thread.context.uc_stack.ss_size = kStackBytes;
    thread.context.uc_link = &scheduler;
    thread.state = State::kReady;
    makecontext(&thread.context, [] { (*body)(), threads[threadIdx.x].state = State::kDone; }, 0);
    thread.context.uc_stack = {};  // or AddressSanitizer clears the stack's guards at each switch
  }
  for (const unsigned warps = blockDim.x / kWarp;;) {
    for (unsigned w = 0; w < warps; ++w) run_warp(nth(w, warps, reversed) * kWarp, reversed);
    unsigned waiting = 0;
    for (unsigned i = 0; i < blockDim.x; ++i) {
      if (threads[i].state == State::kAtBarrier) ++waiting, threads[i].state = State::kReady;
    }
    if (waiting == 0) return;
    if (waiting != blockDim.x) fail("only part of a block reached a barrier");
  }
}

}  // namespace

void __syncthreads() { wait_as(State::kAtBarrier); }

float __shfl_xor_sync(unsigned mask, float value, int distance) {
  if (mask != 0xffffffffu || unsigned(distance) >= kWarp) fail("an unsupported shuffle");
  Thread& thread = threads[threadIdx.x];
  thread.offered = value, thread.distance = distance;
  wait_as(State::kAtShuffle);
  return thread.received;
}

cudaError_t emulate(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const unsigned blocks = config.gridDim.x, size = config.blockDim.x;
  if (blocks == 0 || size == 0 || size > kMaxThreads || size % kWarp ||
      config.dynamicSmemBytes > kSharedBytes) {
    return cudaErrorInvalidConfiguration;
  }
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  // By the parity of the count's bits, so that no fixed cycle of launches always gets one order.
  const bool reversed = __builtin_parity(emulated_launches++);
  body = &thread, gridDim = config.gridDim, blockDim = config.blockDim;
  for (unsigned i = 0; i < blocks; ++i) {
    blockIdx.x = nth(i, blocks, reversed);
    run_block(config.dynamicSmemBytes, reversed != (blockIdx.x % 2 == 1));
  }
  return cudaSuccess;
}
