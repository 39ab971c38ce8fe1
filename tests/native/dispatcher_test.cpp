// The dispatcher on the stub driver, with injected delays and faults. Run under the sanitizers.
#include "cuda/dispatcher.h"

#include <algorithm>
#include <functional>
#include <list>
#include <random>

#include "check.h"
#include "stub_driver.h"

namespace {

using namespace occjepa;

constexpr int kHeight = 32, kWidth = 48, kFrameBytes = kHeight * kWidth * 3, kCropSize = 2,
              kWindow = 24;
constexpr std::size_t kMaxBatchSize = 4, kSlots = kMaxBatchSize * kWindow,
                      kLogitsPerFrame = kCropSize * kCropSize;
constexpr Seconds kTimeout(60);
const char* library_path;

template <typename Pointer>
Handle to_handle(Pointer* pointer) {
  return reinterpret_cast<Handle>(pointer);
}

// A dispatcher with fake graphs, whose logits are a frame's first byte, its mask's first byte and
// its crop's side.
class Harness {
 public:
  Harness() {
    DispatchConfig config{
        library_path, 1, to_handle(io_), to_handle(compute_), to_handle(staging_.data()), {}};
    for (Buffers& buffers : buffer_sets_)
      config.execution_contexts.push_back(make_execution_context(buffers));
    dispatcher.emplace(scheduler, config);
  }

  ~Harness() {
    dispatcher.reset();
    stubDestroyStream(io_);
    stubDestroyStream(compute_);
    for (Buffers& buffers : buffer_sets_) cuEventDestroy_v2(buffers.event);
  }

  Scheduler scheduler{kWindow, kCropSize, kMaxBatchSize, kWindow * kSlotBytes};
  std::optional<Dispatcher> dispatcher;

 private:
  struct Buffers {
    Slot slots[2][kSlots];  // device, host
    std::int32_t token_counts[2][kMaxBatchSize];
    SlotBoxes slot_boxes[2][kSlots];
    float logits[kSlots * kLogitsPerFrame];
    std::uint8_t pixels[kSlots], masks[kSlots];
    void* event;
  };

  ExecutionContext make_execution_context(Buffers& buffers) {
    cuEventCreate(&buffers.event, 0);
    const auto make_mirrored = [](auto& pair) {
      return MirroredBuffer{to_handle(pair[0]), to_handle(pair[1])};
    };
    ExecutionContext execution{make_mirrored(buffers.slots),
                               make_mirrored(buffers.token_counts),
                               make_mirrored(buffers.slot_boxes),
                               to_handle(buffers.logits),
                               to_handle(buffers.event),
                               {},
                               {},
                               {}};
    for (std::size_t batch_size = 1; batch_size <= kMaxBatchSize; batch_size *= 2) {
      execution.full_window_graphs.prepare[batch_size] =
          make_graph([this, &buffers, batch_size] { prepare(buffers, batch_size); });
      for (const int bucket : {8, 16, 24}) {
        execution.full_window_graphs.infer[batch_size][bucket] =
            make_graph([&buffers, batch_size, bucket] { infer(buffers, batch_size, bucket); });
      }
    }
    return execution;
  }

  void prepare(Buffers& buffers, std::size_t batch_size) {
    std::fill_n(buffers.token_counts[0], batch_size, 0);
    for (std::size_t i = 0; i < batch_size * kWindow; ++i) {
      const Slot& slot = buffers.slots[0][i];
      buffers.pixels[i] = staging_[std::size_t(slot.frame_offset)];
      buffers.masks[i] = slot.mask_height ? staging_[std::size_t(slot.mask_offset)] : 0;
      buffers.token_counts[0][i / kWindow] += slot.mask_height > 0;
    }
  }

  static void infer(Buffers& buffers, std::size_t batch_size, int bucket) {
    const int max_token_count =
        *std::max_element(buffers.token_counts[0], buffers.token_counts[0] + batch_size);
    CHECK(max_token_count <= bucket && max_token_count > bucket - 8);
    for (std::size_t i = 0; i < batch_size * kWindow; ++i) {
      const int side = buffers.slots[0][i].crop_side;
      buffers.slot_boxes[0][i] = {{0, 0, side - 2, side - 2}, {0, 0, side - 2, side - 2}};
      float* logits = buffers.logits + i * kLogitsPerFrame;
      logits[0] = buffers.pixels[i];
      logits[1] = buffers.masks[i];
      logits[2] = float(side);
    }
  }

  Handle make_graph(std::function<void()> work) {
    const auto run = [](void* function) { (*static_cast<std::function<void()>*>(function))(); };
    return to_handle(&graphs_.emplace_back(StubGraph{run, &work_.emplace_back(std::move(work))}));
  }

  void *io_ = stubCreateStream(), *compute_ = stubCreateStream();
  std::vector<std::uint8_t> staging_ = std::vector<std::uint8_t>(kWindow * kSlotBytes);
  std::vector<Buffers> buffer_sets_{2};
  std::list<std::function<void()>> work_;
  std::list<StubGraph> graphs_;
};

// Pushes frames to a session, frees each buffer as early as allowed, and checks each result against
// its inputs.
class Client {
 public:
  Client(Scheduler& scheduler, const SessionOptions& options, unsigned seed)
      : scheduler_(scheduler),
        options_(options),
        random_(seed),
        session_(scheduler.open_session(Geometry(kHeight, kWidth), options)) {}

  ~Client() {
    scheduler_.close_session(session_);
    while (scheduler_.is_in_use(session_)) std::this_thread::yield();
  }

  void push_frames(int frames) {
    for (int i = 0; i < frames; ++i) {
      while (!scheduler_.can_accept_frames(session_)) wait_and_check(true);
      push_frame();
      check_results();
    }
  }

  void finish_input() {
    scheduler_.finish_input(session_);
    assign_buffers();
    while (finalized_end_ < frame_count_) wait_and_check(false);
    for (const auto& observation : observed_) CHECK(finalized_.count(observation));
    CHECK(logits_buffers_.empty());
  }

 private:
  static constexpr int kObjectCount = 3;
  static std::uint8_t get_marker(FrameIndex frame, ObjectId object_id) {
    return std::uint8_t(1 + (frame + 7 * object_id) % 200);
  }

  void push_frame() {
    auto& bytes = frame_buffers_[frame_count_] =
        std::vector<std::uint8_t>(kFrameBytes + 16 * kObjectCount);
    bytes[0] = get_marker(frame_count_, 0);
    std::vector<Observation> observations;
    for (int object_id = 1; object_id <= kObjectCount; ++object_id) {
      if (random_() % 30 == 0) is_occluded_[object_id] = !is_occluded_[object_id];
      if (is_occluded_[object_id]) continue;
      std::uint8_t* mask = &bytes[std::size_t(kFrameBytes + 16 * (object_id - 1))];
      *mask = get_marker(frame_count_, object_id);
      const Box box = Box{0, 0, 4, 4}.translate(int(random_() % 28), int(random_() % 44));
      observations.push_back({object_id, frame_count_, box, to_handle(mask), 16});
      observed_.emplace(object_id, frame_count_);
    }
    ++frame_count_;
    scheduler_.push_frames(
        session_, {to_handle(bytes.data()), to_handle(bytes.data()), {Vec2{}}, observations});
    assign_buffers();
  }

  void assign_buffers() {
    std::vector<Address> addresses;
    for (const FrameIndex frames : scheduler_.get_buffer_requests(session_)) {
      std::vector<float> buffer(std::size_t(frames) * kLogitsPerFrame);
      addresses.push_back(to_handle(buffer.data()));
      logits_buffers_[addresses.back()] = std::move(buffer);
    }
    scheduler_.assign_buffers(session_, addresses);
  }

  void wait_and_check(bool or_accepting_frames) {
    CHECK(scheduler_.wait_for_progress(session_, finalized_end_, or_accepting_frames, kTimeout));
    check_results();
  }

  void check_results() {
    const Progress progress = scheduler_.pop_results(session_);
    for (const WindowResult& result : progress.results) {
      CHECK(result.frames.begin >= finalized_end_);
      CHECK(options_.shed_load || result.shed_flags == 0);
      for (FrameIndex frame = result.frames.begin; frame < result.frames.end; ++frame) {
        CHECK(finalized_.emplace(result.object_id, frame).second);
        if (result.shed_flags & kSkipped) continue;
        const auto i = std::size_t(frame - result.frames.begin);
        const float* logits = &logits_buffers_.at(result.logits).at(i * kLogitsPerFrame);
        CHECK(logits[0] == get_marker(frame, 0));
        CHECK(
            logits[1] ==
            (observed_.count({result.object_id, frame}) ? get_marker(frame, result.object_id) : 0));
        CHECK(logits[2] == float(result.predictions.at(i).crop.side));
      }
      logits_buffers_.erase(result.logits);
    }
    finalized_end_ = progress.finalized_end;
    frame_buffers_.erase(frame_buffers_.begin(), frame_buffers_.lower_bound(progress.released_end));
    CHECK(options_.shed_load || frame_buffers_.size() <= 9 * kWindow);
  }

  Scheduler& scheduler_;
  SessionOptions options_;
  std::minstd_rand random_;
  SessionId session_;
  FrameIndex frame_count_ = 0, finalized_end_ = 0;
  std::map<FrameIndex, std::vector<std::uint8_t>> frame_buffers_;
  std::map<Address, std::vector<float>> logits_buffers_;
  std::map<int, bool> is_occluded_;
  std::set<std::pair<ObjectId, FrameIndex>> observed_, finalized_;
};

const SessionOptions kSessionConfigs[] = {{},
                                          {false},
                                          {true, 0.5},
                                          {true, 0, 8, 4, 12, false},
                                          {true, 0, 2, 0, 12, true},
                                          {true, 0, 0, 0, 0, false, CropRule::kRemembered},
                                          {true, 0, 4, 2, 30, true, CropRule::kRemembered}};

// Runs one client per kSessionConfigs entry concurrently. Returns each one's error, or "".
std::vector<std::string> run_clients(Harness& harness, int frames, bool finish_input,
                                     unsigned seed) {
  std::vector<std::string> errors(std::size(kSessionConfigs));
  std::vector<std::thread> threads;
  for (unsigned i = 0; i < errors.size(); ++i) {
    threads.emplace_back([&, i] {
      try {
        Client client(harness.scheduler, kSessionConfigs[i], seed + i);
        client.push_frames(frames + int(i));
        if (finish_input) client.finish_input();
      } catch (const SessionError& error) {
        errors[i] = error.what();
      }
    });
  }
  for (auto& thread : threads) thread.join();
  return errors;
}

void check_errors(const std::vector<std::string>& errors, const std::string& expected_text) {
  for (const auto& error : errors) {
    CHECK(expected_text.empty() ? error.empty() : error.find(expected_text) != std::string::npos);
  }
}

void test_results_match_inputs() {
  for (const int delay : {0, 300}) {
    stubSetDelay(delay);
    Harness harness;
    for (const int frames : {1, 23, 47, 400})
      check_errors(run_clients(harness, frames, true, unsigned(frames)), "");
  }
}

void test_closed_sessions_do_not_affect_others() {
  Harness harness;
  for (unsigned seed = 1; seed < 8; ++seed)
    check_errors(run_clients(harness, 100, false, seed), "");
  check_errors(run_clients(harness, 60, true, 9), "");
}

void test_fault_fails_every_session() {
  for (const int launches : {0, 1, 2, 17}) {
    stubFaultAfter(launches);
    Harness harness;
    check_errors(run_clients(harness, 1 << 30, true, 1), "CUDA_ERROR_ILLEGAL_ADDRESS");
    check_errors(run_clients(harness, 1, true, 1), "CUDA_ERROR_ILLEGAL_ADDRESS");
  }
  stubFaultAfter(-1);
}

void test_join_wakes_blocked_clients() {
  for (const int milliseconds : {0, 3, 20, 60}) {
    Harness harness;
    std::thread closer([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
      harness.dispatcher->join();
    });
    check_errors(run_clients(harness, 1 << 30, true, 1), "closed");
    closer.join();
  }
}

void test_missing_driver_error_names_library() {
  try {
    const CudaDriver driver("libcuda-that-is-missing.so");
    CHECK(false);
  } catch (const DriverError& error) {
    check_errors({error.what()}, "libcuda-that-is-missing.so");
  }
}

}  // namespace

int main(int, char** arguments) {
  library_path = arguments[1];
  test_results_match_inputs();
  test_closed_sessions_do_not_affect_others();
  test_fault_fails_every_session();
  test_join_wakes_blocked_clients();
  test_missing_driver_error_names_library();
  CHECK(stubLiveObjects() == 0);
}
