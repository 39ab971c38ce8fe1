// Assigns staging buffer offsets to a job's frames and masks, without duplicates and with adjacent
// copies coalesced.
#pragma once

#include <unordered_map>
#include <vector>

#include "scheduler/job.h"

namespace occjepa {

// An address in one of the caller's allocations. A device copy must not span two allocations.
struct Source {
  Address address = 0;
  Address allocation = 0;
};

class StagingLayout {
 public:
  // Returns the byte offset of `source` in the staging buffer, and adds a copy if it is new.
  std::int32_t add_source(const Source& source, std::size_t bytes) {
    const auto [entry, is_new] = offsets_.try_emplace(source.address, size_);
    if (is_new) {
      if (!copies_.empty() && source.allocation == allocation_ &&
          source.address == copies_.back().address + copies_.back().bytes) {
        copies_.back().bytes += bytes;
      } else {
        copies_.push_back({source.address, size_, bytes});
      }
      allocation_ = source.allocation;
      size_ += bytes;
    }
    return static_cast<std::int32_t>(entry->second);
  }

  std::size_t size() const { return size_; }
  const std::vector<Copy>& copies() const { return copies_; }

 private:
  std::unordered_map<Address, std::size_t> offsets_;
  std::vector<Copy> copies_;
  Address allocation_ = 0;
  std::size_t size_ = 0;
};

}  // namespace occjepa
