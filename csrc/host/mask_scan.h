// Finds and extracts visible masks in host memory, reading each frame about once.
#pragma once

#include <map>
#include <stdexcept>
#include <vector>

#include "common/types.h"

namespace occjepa {

// Thrown by scan_masks for a negative pixel value.
struct NegativeMaskError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Integers [frame_count, height, width] at full resolution. Strides are in bytes, and rows are
// contiguous.
struct MaskStack {
  const std::uint8_t* data;
  std::ptrdiff_t frame_count, frame_stride, row_stride;
  int item_size;
  bool is_signed;
};

// One object's nonempty mask in one frame.
struct MaskRecord {
  ObjectId object_id;
  FrameIndex frame;   // an index into `stack`
  Box full, working;  // both tight; `working` may be empty
  MaskStack stack;
};

class MaskScanner;

// It points to the scanner and to the scanned arrays, which must outlive it.
struct ScanResult {
  const MaskScanner* scanner;
  bool by_id;  // a pixel is set if it equals the object id (true) or is nonzero (false)
  std::vector<MaskRecord> records;  // sorted by object id, then by frame
};

// Scans masks of `geometry`'s full resolution, on up to `max_threads` threads.
class MaskScanner {
 public:
  MaskScanner(const Geometry& geometry, int max_threads);

  const Geometry& geometry() const { return geometry_; }
  // Scans id maps, in which 0 is the background. It stops early once a frame has more than
  // `max_objects` ids; the result then includes such a frame, for the caller to reject.
  ScanResult scan_ids(const MaskStack& ids, std::size_t max_objects) const;
  // Scans one stack of binary masks per object. Throws NegativeMaskError.
  ScanResult scan_masks(const std::map<ObjectId, MaskStack>& masks) const;
  // Writes the pixels of each record's boxes as 0 or 1, concatenated, to `full` and `working`. Each
  // must hold the sum of its box areas. Returns each working mask's nonzero pixel count.
  std::vector<int> extract_masks(const ScanResult& scan, std::uint8_t* full,
                                 std::uint8_t* working) const;

 private:
  Box compute_working_box(const MaskRecord& mask, bool by_id) const;
  int choose_scan_threads(std::size_t frame_count) const;

  Geometry geometry_;
  int max_threads_;
  // The full-resolution index of each working pixel.
  std::vector<std::int32_t> source_rows_, source_columns_;
};

}  // namespace occjepa
