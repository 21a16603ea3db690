// Repeats one launch that `Emulator` wrote down, in a process small enough for the sanitizers.
// usage: replay LIBRARY KERNEL < LAUNCH

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

extern "C" void launch(void (*kernel)(void**), unsigned blocks, unsigned threads, unsigned bytes, void** arguments);

static void read_bytes(void* target, size_t bytes) {
  if (bytes && std::fread(target, bytes, 1, stdin) != 1) std::abort();
}

static long long read_number() {
  long long number;
  read_bytes(&number, sizeof number);
  return number;
}

int main(int, char** names) {
  void* kernel = dlsym(dlopen(names[1], RTLD_NOW), names[2]);
  const long long blocks = read_number(), threads = read_number(), shared_bytes = read_number();
  std::vector<std::vector<char>> memory(read_number());
  for (auto& each : memory) {
    each.resize(read_number());
    read_bytes(each.data(), each.size());
  }
  // An argument is an offset into one of those, or a plain number.
  std::vector<long long> values(read_number());
  std::vector<void*> arguments;
  for (long long& value : values) {
    const long long index = read_number();
    value = read_number() + (index < 0 ? 0 : (long long)memory[index].data());
    arguments.push_back(&value);
  }
  launch((void (*)(void**))kernel, blocks, threads, shared_bytes, arguments.data());
}
