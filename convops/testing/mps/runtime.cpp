// Runs a grid one thread at a time, and checks every access to device and threadgroup memory.
//
// The threads of a threadgroup are fibers that switch at barriers. A race is found from who last touched an
// element and when, so it does not depend on the order in which the threads happen to run.

#define _XOPEN_SOURCE 700  // macOS declares ucontext only with this
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "runtime.h"

namespace standin {

// Threads count from 1 through the grid, and an epoch is the time between two barriers. Mirrored by _CELL in
// device.py.
struct Cell {
  long defined, writer, written_in, reader, read_in;
};

// Mirrored by _Buffer in device.py.
struct Buffer {
  const char* name;
  char* data;
  long element;
  long count;
  const long* offsets;  // of the elements, rising; null if there are no gaps
  Cell* cells;          // one for each element; null if it may not be written
  long reads;
};

constexpr int MAX_THREADS = 1024, MAX_ARRAYS = 8, SHARED_BYTES = 32768, STACK_BYTES = 65536;
constexpr long SEVERAL = -1;
constexpr int ELEMENT_BYTES[] = {4, 2, 2, 4, 8, 1};

struct Fiber {
  ucontext_t context;
  void* stack;
  int barrier;  // the line that it waits at, or 0 once it has returned
};

static void (*kernel)();
static Buffer* buffers;
static int buffer_count;
static const unsigned *grid, *full_size;
static unsigned group[3], size[3], threads_per_fiber;
static long thread_id, epoch;
static Position here;

static Buffer arrays[MAX_ARRAYS];
static int array_lines[MAX_ARRAYS], array_count;
static long shared_bytes;

static ucontext_t scheduler;
static Fiber fibers[MAX_THREADS];
static unsigned running;
static bool barrier_orders;
static char fault[300];

#define FAIL(...) (snprintf(fault, sizeof fault, __VA_ARGS__), setcontext(&scheduler), abort())

const Position& position() { return here; }

static Buffer* in_slot(int slot) {
  if (slot >= buffer_count) FAIL("nothing is bound to buffer %d", slot);
  return &buffers[slot];
}

// Metal wants even an unused buffer aligned for its type. A view of a narrower one may start anywhere.
Buffer* bound(int slot, Element declared) {
  Buffer* buffer = in_slot(slot);
  if (ELEMENT_BYTES[buffer->element] < ELEMENT_BYTES[declared]) {
    FAIL("buffer %d has a wider type than %s, which may be misaligned or too short", slot, buffer->name);
  }
  return buffer;
}

const void* constants(int slot, unsigned long bytes) {
  const Buffer* buffer = in_slot(slot);
  const unsigned long given = buffer->count * ELEMENT_BYTES[buffer->element];
  if (given != bytes) FAIL("buffer %d is declared with %lu bytes, but is bound to %lu", slot, bytes, given);
  return buffer->data;
}

Buffer* threadgroup_array(int line, Element element, long count) {
  for (int i = 0; i < array_count; ++i) {
    if (array_lines[i] == line) return &arrays[i];
  }
  shared_bytes += count * ELEMENT_BYTES[element];
  if (shared_bytes > SHARED_BYTES || array_count == MAX_ARRAYS) FAIL("too much threadgroup memory");
  char* data = (char*)calloc(count, ELEMENT_BYTES[element]);
  Cell* cells = (Cell*)calloc(count, sizeof(Cell));
  arrays[array_count] = {"threadgroup memory", data, element, count, nullptr, cells, 0};
  array_lines[array_count] = line;
  return &arrays[array_count++];
}

// The number of the element at this offset, or -1 for a gap or for memory outside the tensor.
static long element_at(const Buffer* buffer, long index) {
  if (!buffer->offsets) return index >= 0 && index < buffer->count ? index : -1;
  long low = 0, high = buffer->count;
  while (high - low > 1) {
    const long middle = (low + high) / 2;
    (buffer->offsets[middle] <= index ? low : high) = middle;
  }
  return buffer->offsets[low] == index ? low : -1;
}

void* checked_address(Buffer* buffer, long index, Element element, bool writes) {
  const char *name = buffer->name, *verb = writes ? "write" : "read";
  if (element != buffer->element) FAIL("%s of %s through a pointer of another type", verb, name);
  const long number = element_at(buffer, index);
  if (number < 0) FAIL("out-of-bounds %s of %s at offset %ld", verb, name, index);
  buffer->reads += !writes;
  if (!buffer->cells) {
    if (writes) FAIL("write to %s, which is read-only", name);
  } else {
    Cell& cell = buffer->cells[number];
    // Nothing orders two threads' accesses to device memory.
    const long now = buffer >= arrays && buffer < arrays + MAX_ARRAYS ? epoch : 0;
    const bool written = cell.writer && cell.writer != thread_id && cell.written_in == now;
    const bool read = cell.reader && cell.reader != thread_id && cell.read_in == now;
    if (written || (writes && read)) FAIL("race on %s at offset %ld", name, index);
    if (writes) {
      cell.defined = 1, cell.writer = thread_id, cell.written_in = now;
    } else {
      if (!cell.defined) FAIL("read of unwritten %s at offset %ld", name, index);
      cell.reader = read ? SEVERAL : thread_id, cell.read_in = now;
    }
  }
  return buffer->data + index * ELEMENT_BYTES[element];
}

void barrier(int line, bool orders_threadgroup_memory) {
  fibers[running].barrier = line;
  barrier_orders = orders_threadgroup_memory;
  swapcontext(&fibers[running].context, &scheduler);
}

static void become(unsigned thread) {
  here.index_in_threadgroup[0] = thread;
  for (int d = 0; d < 3; thread /= size[d++]) {
    here.in_threadgroup[d] = thread % size[d];
    here.of_threadgroup[d] = group[d];
    here.in_grid[d] = group[d] * full_size[d] + here.in_threadgroup[d];
  }
  thread_id = 1 + here.in_grid[0] + grid[0] * (here.in_grid[1] + long(grid[1]) * here.in_grid[2]);
}

static void run_fiber() {
  for (unsigned i = 0; i < threads_per_fiber; ++i) {
    become(running + i);
    kernel();
  }
  fibers[running].barrier = 0;
}

static void start_fiber(unsigned i) {
  if (!fibers[i].stack) fibers[i].stack = malloc(STACK_BYTES);
  ucontext_t& context = fibers[i].context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers[i].stack;
  context.uc_stack.ss_size = STACK_BYTES;
  context.uc_link = &scheduler;
  makecontext(&context, run_fiber, 0);
}

static void run_fibers(unsigned count) {
  for (unsigned i = 0; i < count; ++i) start_fiber(i);
  do {
    epoch += barrier_orders;
    for (running = 0; running < count && !fault[0]; ++running) {
      become(running);
      swapcontext(&scheduler, &fibers[running].context);
      if (!fault[0] && fibers[running].barrier != fibers[0].barrier) {
        strcpy(fault, "a barrier is not reached by every thread of the threadgroup");
      }
    }
  } while (fibers[0].barrier && !fault[0]);
}

static void run_threadgroup(bool has_barriers) {
  for (int d = 0; d < 3; ++d) {  // as with dispatchThreads, one at the edge of the grid is smaller
    const unsigned left = grid[d] - group[d] * full_size[d];
    size[d] = left < full_size[d] ? left : full_size[d];
  }
  const unsigned threads = size[0] * size[1] * size[2];
  threads_per_fiber = has_barriers ? 1 : threads;
  run_fibers(threads / threads_per_fiber);
  for (shared_bytes = 0; array_count > 0; --array_count) {
    free(arrays[array_count - 1].data);
    free(arrays[array_count - 1].cells);
  }
}

// Returns the first fault, or an empty string.
EXPORTED const char* standin_dispatch(void (*entry)(), bool has_barriers, Buffer* bindings, int count,
                                      const unsigned* threads, const unsigned* group_size) {
  kernel = entry, buffers = bindings, buffer_count = count, grid = threads, full_size = group_size;
  fault[0] = 0;
  auto within = [](int d) { return !fault[0] && long(group[d]) * full_size[d] < grid[d]; };
  for (group[2] = 0; within(2); ++group[2]) {
    for (group[1] = 0; within(1); ++group[1]) {
      for (group[0] = 0; within(0); ++group[0]) run_threadgroup(has_barriers);
    }
  }
  return fault;
}

}  // namespace standin

using namespace standin;

// The shader is built with the compiler's checks for undefined behaviour, which call these.
extern "C" {
void __ubsan_handle_add_overflow(void*, void*, void*) { FAIL("integer overflow in an addition"); }
void __ubsan_handle_sub_overflow(void*, void*, void*) { FAIL("integer overflow in a subtraction"); }
void __ubsan_handle_mul_overflow(void*, void*, void*) { FAIL("integer overflow in a multiplication"); }
void __ubsan_handle_negate_overflow(void*, void*) { FAIL("integer overflow in a negation"); }
void __ubsan_handle_divrem_overflow(void*, void*, void*) { FAIL("integer division by zero"); }
void __ubsan_handle_out_of_bounds(void*, void*) { FAIL("out-of-bounds index into a local array"); }
}
