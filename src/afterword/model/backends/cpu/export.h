// How Python calls a kernel: with an array of its arguments, so that a list of calls is one call.
#pragma once
#include <utility>

#include "numbers.h"

union Word {
  Size integer;  // or an address
  double real;

  operator Size() const { return integer; }
  operator float() const { return real; }
  template <class T>
  operator T*() const {
    return (T*)integer;
  }
};

template <class... Arguments, size_t... index>
void apply(void (*kernel)(Arguments...), const Word* words, std::index_sequence<index...>) {
  kernel(words[index]...);
}

template <class... Arguments>
void apply(void (*kernel)(Arguments...), const Word* words) {
  apply(kernel, words, std::index_sequence_for<Arguments...>());
}

#define EXPORT(name, ...) \
  extern "C" void run_##name(const Word* words) { apply(__VA_ARGS__, words); }
