// Runs a kernel with a thread of the host for each of its threads.

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#include "device.h"

namespace {

constexpr unsigned WARP = 32;

struct Barrier {
  pthread_barrier_t barrier;
  explicit Barrier(unsigned threads) { pthread_barrier_init(&barrier, nullptr, threads); }
  ~Barrier() { pthread_barrier_destroy(&barrier); }
  void wait() { pthread_barrier_wait(&barrier); }
};

struct Warp {
  Barrier barrier{WARP};
  // Shuffles use the two sets in turn, so that one wait is enough.
  char values[2][WARP][8];
};

struct Block {
  Barrier barrier;
  std::deque<Warp> warps;
  std::vector<char> shared;
  // Shared memory starts as NaNs, since a GPU does not clear it.
  Block(unsigned threads, unsigned bytes) : barrier(threads), warps(threads / WARP), shared(bytes, char(0xff)) {}
};

thread_local Thread self;
thread_local Block* block;
thread_local unsigned shuffles;

}  // namespace

extern "C" const Thread* this_thread() { return &self; }

extern "C" void __syncthreads() { block->barrier.wait(); }

extern "C" void exchange(void* value, unsigned long bytes, int lane_mask) {
  Warp& warp = block->warps[self.thread.x / WARP];
  auto& values = warp.values[shuffles++ % 2];
  std::memcpy(values[self.thread.x % WARP], value, bytes);
  warp.barrier.wait();
  std::memcpy(value, values[self.thread.x % WARP ^ lane_mask], bytes);
}

extern "C" void launch(void (*kernel)(void**), unsigned blocks, unsigned threads, unsigned bytes, void** arguments) {
  // Several blocks run together, so that the thread sanitizer sees their races too.
  const unsigned together = std::max(2u, 512 / threads);
  for (unsigned first = 0; first < blocks; first += together) {
    std::deque<Block> running;
    std::vector<std::thread> started;
    for (unsigned index = first; index < std::min(first + together, blocks); ++index) {
      Block* own = &running.emplace_back(threads, bytes);
      for (unsigned thread = 0; thread < threads; ++thread) {
        started.emplace_back([=] {
          self = {{thread}, {index}, {threads}, {blocks}, own->shared.data()};
          block = own;
          kernel(arguments);
        });
      }
    }
    for (std::thread& each : started) each.join();
  }
}
