// Gives each kernel an entry point of one fixed type, and a description of its parameters. Include it after them.
#pragma once

template <int WORDS> struct Table;

namespace emulator {

// These letters must match those of runtime/parameters.py.
template <class T> constexpr char letter = T(0.5) != T(0) ? (sizeof(T) == 4 ? 'f' : sizeof(T) == 8 ? 'd' : '?')
                                                          : (sizeof(T) == 4 ? 'i' : sizeof(T) == 8 ? 'q' : '?');
template <class T> constexpr char letter<T*> = 'Q';

template <class Kernel> struct Call;
template <class... Parameters> struct Call<void(Parameters...)> {
  static constexpr char signature[] = {letter<Parameters>..., 0};

  Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  // Braces evaluate from left to right; a function call's arguments need not.
  // Checks here would take long to compile for a kernel with many parameters.
  __attribute__((no_sanitize("undefined"))) static void run(void (*kernel)(Parameters...), void** values) {
    Call{kernel, *static_cast<Parameters*>(*values++)...};
  }
};

template <int WORDS> struct Call<void(const Table<WORDS>&)> {
  static constexpr char signature[] = "T";

  static void run(void (*kernel)(const Table<WORDS>&), void** values) { kernel(*static_cast<Table<WORDS>*>(*values)); }
};

}  // namespace emulator

#define EMULATOR_EXPORT extern "C" __attribute__((visibility("default")))
#define EMULATOR_ENTRY(kernel)                                                                                \
  EMULATOR_EXPORT void kernel##_entry(void** values) { emulator::Call<decltype(kernel)>::run(kernel, values); } \
  EMULATOR_EXPORT const char* const kernel##_signature = emulator::Call<decltype(kernel)>::signature;
