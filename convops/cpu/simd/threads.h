// Torch's own thread pool, and working memory.
#pragma once
#include "records.h"

using RangeFunction = void (*)(Int begin, Int end, void* context);
using ParallelFor = int (*)(Int begin, Int end, Int grain, RangeFunction, void* context);

// What an entry point returns.
enum Status : int { DONE, OUT_OF_MEMORY };

// Uninitialised vectors that start on a cache line.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { release(); }

  // Null if there is not enough memory. Growing loses the contents.
  OUT_OF_LINE Floats* reserve(Int vectors) {
    if (vectors > capacity_) {
      release();
      capacity_ = vectors > SLAB / 32 ? max(vectors, SLAB) : vectors;
      if (capacity_ == SLAB) memory_ = swap_with_spares(nullptr);
      if (!memory_) memory_ = __builtin_malloc(capacity_ * sizeof(Floats) + 63);
      if (!memory_) capacity_ = -1;
    }
    return (Floats*)(((__UINTPTR_TYPE__)memory_ + 63) / 64 * 64);
  }

  template <class Entry>
  Entry* reserve_for(Int count) {
    return (Entry*)reserve(count * sizeof(Entry) / sizeof(Floats) + 1);
  }

 private:
  // Slabs are kept from call to call. malloc would return them to the system, and their page faults would
  // take longer than a small convolution.
  static constexpr Int SLAB = (1 << 20) / sizeof(Floats), MOST_SPARES = 64;

  // Leaves a slab and gives null, or the reverse, if it can.
  OUT_OF_LINE static void* swap_with_spares(void* slab) {
    static void* spares[MOST_SPARES];
    for (void*& spare : spares) {
      void* held = __atomic_load_n(&spare, __ATOMIC_RELAXED);
      if (!held != !slab &&
          __atomic_compare_exchange_n(&spare, &held, slab, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED))
        return held;
    }
    return slab;
  }

  OUT_OF_LINE void release() {
    __builtin_free(capacity_ == SLAB ? swap_with_spares(memory_) : memory_);
    memory_ = nullptr;
  }

  void* memory_ = nullptr;
  Int capacity_ = -1;
};

// Calls `body(item, scratch)` for every item, with a `Memory` for each thread. It returns false if it found
// no memory. Items are computed in a fixed order, and no sum may depend on which thread takes one: that is why
// every thread count gives the same bits.
template <class Memory = Scratch, class Body>
Status in_parallel(const Threads& threads, Int items, Body body) {
  struct Job {
    Body& body;
    int status;
  } job{body, DONE};
  auto share = [](Int begin, Int end, void* context) {
    Job& job = *(Job*)context;
    Memory scratch;
    for (Int item = begin; item < end; item++) {
      if (!job.body(item, scratch)) return __atomic_store_n(&job.status, OUT_OF_MEMORY, __ATOMIC_RELAXED);
    }
    finish_streaming();
  };
  ParallelFor(threads.parallel_for)(0, items, threads.grain, share, &job);
  return Status(job.status);
}

INLINE void clear(Floats* vectors, Int count) {
  for (Int i = 0; i < count; i++) vectors[i] = Floats{};
}
