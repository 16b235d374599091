// Runs calls of the kernels for arm64.py: the entry point, its `Call`, the storages, and a pointer for each
// tensor come on standard input. The status and the storages go back.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

using Int = long long;
constexpr int MOST_TENSORS = 32;

static Int number() {
  Int value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
  return value;
}

struct Bytes {
  Int size = 0;
  char* data = nullptr;

  ~Bytes() { free(data); }
  char* read() {
    size = number();
    data = (char*)aligned_alloc(64, size / 64 * 64 + 64);
    data[fread(data, 1, size, stdin)] = 0;
    return data;
  }
};

static int serial_for(Int begin, Int end, Int, void (*function)(Int, Int, void*), void* context) {
  function(begin, end, context);
  return 0;
}

int main() {
  for (;;) {
    Bytes path, entry, call, storages[MOST_TENSORS];
    void* library = dlopen(path.read(), RTLD_NOW);
    void* function = library ? dlsym(library, entry.read()) : nullptr;
    if (!function) return fputs(dlerror(), stderr), 1;
    *(void**)call.read() = (void*)serial_for;
    const Int stored = number();
    for (Int i = 0; i < stored; i++) storages[i].read();
    char* t[MOST_TENSORS] = {};
    for (Int i = 0, tensors = number(); i < tensors; i++) {
      const Int storage = number(), offset = number();
      if (storage >= 0) t[i] = storages[storage].data + offset;
    }
    // Linux passes variadic arguments as it does the others, and the kernel ignores those that it lacks.
#define EIGHT(i) t[i], t[i + 1], t[i + 2], t[i + 3], t[i + 4], t[i + 5], t[i + 6], t[i + 7]
    putchar(((int (*)(char*, ...))function)(call.data, EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)));
    for (Int i = 0; i < stored; i++) fwrite(storages[i].data, 1, storages[i].size, stdout);
    fflush(stdout);
  }
}
