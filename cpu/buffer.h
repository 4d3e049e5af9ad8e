// Memory that is allocated once, zeroed, and aligned for any vector.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace qnet {

class Buffer {
 public:
  explicit Buffer(int64_t bytes) : lines_(bytes / sizeof(Line) + 1) {}

  std::byte* data() { return lines_.data()->bytes; }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace qnet
