// Parallel loops over host memory, because one core reaches only a fraction of its bandwidth.
#pragma once

#include <cstddef>
#include <functional>

namespace occjepa {

// Returns the thread count, in [1, max_threads], whose overhead is justified for moving
// `byte_count` bytes.
int choose_thread_count(std::size_t byte_count, int max_threads);

// Calls `body(index)` for each index in [0, count) on up to `thread_count` threads, including the
// caller's, and rethrows the first exception. Unlike OpenMP's, the workers sleep between calls, and
// a worker that wakes late is not waited for, because the application's tracker shares these cores.
void parallel_for(std::size_t count, int thread_count,
                  const std::function<void(std::size_t)>& body);

}  // namespace occjepa
