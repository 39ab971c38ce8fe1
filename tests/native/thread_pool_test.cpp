// parallel_for with concurrent callers. Run under the sanitizers.
#include "common/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <thread>
#include <vector>

#include "check.h"

namespace {

using namespace occjepa;

void test_each_index_runs_once(int thread_count) {
  for (std::size_t count = 0; count < 200; ++count) {
    std::vector<int> call_counts(count);
    parallel_for(count, thread_count, [&](std::size_t index) {
      std::this_thread::yield();
      ++call_counts[index];
    });
    CHECK(std::all_of(call_counts.begin(), call_counts.end(),
                      [](int call_count) { return call_count == 1; }));
  }
}

// No iteration returns until all have started, so this terminates only if they run concurrently.
void test_worker_exception_reaches_caller() {
  const auto caller = std::this_thread::get_id();
  std::atomic<int> started_count = 0;
  try {
    parallel_for(6, 6, [&](std::size_t) {
      for (++started_count; started_count < 6;) std::this_thread::yield();
      if (std::this_thread::get_id() != caller) throw std::range_error("");
    });
    CHECK(false);
  } catch (const std::range_error&) {
  }
}

}  // namespace

int main() {
  std::vector<std::thread> callers;
  for (const int thread_count : {1, 2, 5, 16})
    callers.emplace_back(test_each_index_runs_once, thread_count);
  for (std::thread& caller : callers) caller.join();
  test_worker_exception_reaches_caller();
}
