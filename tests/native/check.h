// Assertions for the native tests.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "common/geometry.h"

#define CHECK(condition)                                           \
  do {                                                             \
    if (!(condition)) {                                            \
      std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
      std::abort();                                                \
    }                                                              \
  } while (false)

inline bool is_same_box(const occjepa::Box& a, const occjepa::Box& b) {
  return a.y0 == b.y0 && a.x0 == b.x0 && a.y1 == b.y1 && a.x1 == b.x1;
}
