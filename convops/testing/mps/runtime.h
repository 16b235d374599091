// What a shader, compiled as C++, asks of runtime.cpp.

// All else is hidden, or the loader could merge the inline functions of two variants of a shader.
#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace standin {

enum Element { FLOAT, HALF, BFLOAT, INT, LONG, BOOL };  // in the order of ELEMENTS in device.py

struct Buffer;

struct Position {
  unsigned in_grid[3], in_threadgroup[3], of_threadgroup[3], index_in_threadgroup[3];
};

const Position& position();
Buffer* bound(int slot, Element declared);
const void* constants(int slot, unsigned long bytes);
Buffer* threadgroup_array(int line, Element element, long count);
void* checked_address(Buffer* buffer, long index, Element element, bool writes);
void barrier(int line, bool orders_threadgroup_memory);

}  // namespace standin
