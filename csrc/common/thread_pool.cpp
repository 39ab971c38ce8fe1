#include "common/thread_pool.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

namespace occjepa {
namespace {

constexpr std::size_t kBytesPerThread = 512 << 10, kMaxThreads = 16;

struct ParallelLoop {
  const std::function<void(std::size_t)>& body;
  const std::size_t count;
  std::atomic<std::size_t> next_index{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
  int active_workers = 0;  // guarded by ThreadPool::mutex_

  void run() {
    try {
      for (std::size_t index; !failed && (index = next_index++) < count;) body(index);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

class ThreadPool {
 public:
  // The pool is never destroyed, because its threads never exit. A forked child inherits no
  // threads, so it gets a new pool.
  static ThreadPool& get_instance() {
    static std::atomic<ThreadPool*> instance{new ThreadPool};
    if (instance.load()->process_id_ != getpid()) instance = new ThreadPool;
    return *instance;
  }

  void run(ParallelLoop& loop, std::size_t worker_count) {
    std::unique_lock lock(mutex_);
    spawn_workers(worker_count);
    task_queue_.insert(task_queue_.end(), worker_count, &loop);
    lock.unlock();
    task_available_.notify_one();
    loop.run();
    lock.lock();
    task_queue_.erase(std::remove(task_queue_.begin(), task_queue_.end(), &loop),
                      task_queue_.end());
    loop_finished_.wait(lock, [&] { return loop.active_workers == 0; });
  }

 private:
  void spawn_workers(std::size_t worker_count) {
    try {
      for (; spawned_count_ < worker_count; ++spawned_count_)
        std::thread([this] { run_worker(); }).detach();
    } catch (const std::system_error&) {  // at the thread limit, use fewer workers
    }
  }

  void run_worker() {
    std::unique_lock lock(mutex_);
    for (;;) {
      task_available_.wait(lock, [&] { return !task_queue_.empty(); });
      ParallelLoop& loop = *task_queue_.front();
      task_queue_.pop_front();
      ++loop.active_workers;
      // Waking a thread is slow, so each worker wakes up to two more.
      const std::size_t wake_count = std::min<std::size_t>(2, task_queue_.size());
      lock.unlock();
      for (std::size_t i = 0; i < wake_count; ++i) task_available_.notify_one();
      loop.run();
      lock.lock();
      if (--loop.active_workers == 0) loop_finished_.notify_all();
    }
  }

  const pid_t process_id_ = getpid();
  std::mutex mutex_;
  std::condition_variable task_available_, loop_finished_;
  std::deque<ParallelLoop*> task_queue_;  // one entry per worker that a loop still requests
  std::size_t spawned_count_ = 0;
};

}  // namespace

int choose_thread_count(std::size_t byte_count, int max_threads) {
  return std::max(
      1,
      std::min(max_threads, static_cast<int>(std::min(byte_count / kBytesPerThread, kMaxThreads))));
}

void parallel_for(std::size_t count, int thread_count,
                  const std::function<void(std::size_t)>& body) {
  ParallelLoop loop{body, count};
  const std::size_t used_threads = std::min(count, static_cast<std::size_t>(thread_count));
  used_threads > 1 ? ThreadPool::get_instance().run(loop, used_threads - 1) : loop.run();
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace occjepa
