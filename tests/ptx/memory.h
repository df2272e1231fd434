// Global and shared memory, with every access checked.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "types.h"

namespace ptx {

inline void check_alignment(uint64_t address, unsigned bytes) {
  if (address & (bytes - 1))
    throw Fault("misaligned access of " + std::to_string(bytes) + " bytes");
}

// The host's own memory, of which a kernel may touch only the admitted tensors.
class GlobalMemory {
 public:
  struct Region {
    uint64_t begin, end;
  };

  void admit(const Region* regions, size_t count) {
    regions_.assign(regions, regions + count);
    recent_ = {};
  }

  char* at(uint64_t address, unsigned bytes) {
    check_alignment(address, bytes);
    const auto holds = [&](Region r) {
      return address - r.begin < r.end - r.begin && address + bytes <= r.end;
    };
    if (!holds(recent_)) {
      const auto found = std::find_if(regions_.begin(), regions_.end(), holds);
      if (found == regions_.end()) throw Fault("access outside every tensor");
      recent_ = *found;
    }
    return reinterpret_cast<char*>(address);
  }

 private:
  std::vector<Region> regions_;
  Region recent_{};
};

// A block's shared memory. Between two barriers, no warp may change a byte that another uses.
// Triton lets several warps store the same value, so a store that changes nothing is only a use.
class SharedMemory {
 public:
  explicit SharedMemory(unsigned size)
      : bytes_(size), users_(size), writers_(size), holders_(size / 16 + 1) {}

  void start_block() {
    std::fill(bytes_.begin(), bytes_.end(), 0xff);  // NaN in every floating type
    std::fill(holders_.begin(), holders_.end(), 0);
    barrier();
  }

  void barrier() {
    if (first_used_ < last_used_) {
      std::fill(users_.begin() + first_used_, users_.begin() + last_used_, 0);
      std::fill(writers_.begin() + first_used_, writers_.begin() + last_used_, 0);
    }
    first_used_ = ~0u, last_used_ = 0;
  }

  template <unsigned kBytes>
  void load(int warp, uint32_t address, void* to) {
    use(address, kBytes);
    const uint32_t me = 1u << warp;
    uint32_t* __restrict users = &users_[address];
    const uint32_t* __restrict writers = &writers_[address];
    uint32_t others = 0;
    for (unsigned i = 0; i < kBytes; ++i) {
      others |= writers[i] & me ? 0 : writers[i];
      users[i] |= me;
    }
    if (others) race(others, "wrote");
    std::memcpy(to, &bytes_[address], kBytes);
  }

  template <unsigned kBytes>
  void store(int warp, uint32_t address, const void* from) {
    check_store(warp, address, from, kBytes);
    const uint32_t me = 1u << warp;
    const bool changes = std::memcmp(&bytes_[address], from, kBytes);
    uint32_t* __restrict users = &users_[address];
    uint32_t* __restrict writers = &writers_[address];
    for (unsigned i = 0; i < kBytes; ++i) {
      users[i] |= me;
      writers[i] |= changes || writers[i] ? me : 0;
    }
    std::memcpy(&bytes_[address], from, kBytes);
  }

  void check_store(int warp, uint32_t address, const void* from, unsigned size) {
    use(address, size);
    uint32_t users = 0;
    for (unsigned i = 0; i < size; ++i) users |= users_[address + i];
    const uint32_t others = users & ~(1u << warp);
    if (others && std::memcmp(&bytes_[address], from, size)) race(others, "used");
    if (holders_[address / 16] && std::memcmp(&bytes_[address], from, size))
      throw Fault("missing wait: a wgmma may still be reading these bytes of shared memory");
  }

  // A wgmma may read these 16 bytes at any time from `hold` to `release`, across barriers too.
  void hold(uint32_t address) { ++holders_[address / 16]; }

  void release(int warp, uint32_t address) {
    char unused[16];
    load<16>(warp, address, unused);
    --holders_[address / 16];
  }

 private:
  void use(uint32_t address, unsigned size) {
    check_alignment(address, size);
    if (uint64_t{address} + size > bytes_.size()) throw Fault("access outside shared memory");
    first_used_ = std::min(first_used_, address);
    last_used_ = std::max(last_used_, address + size);
  }

  [[noreturn, gnu::noinline]] static void race(uint32_t warps, const char* verb) {
    throw Fault("race in shared memory: warp " + std::to_string(std::countr_zero(warps)) + " " +
                verb + " these bytes since the last barrier");
  }

  std::vector<uint8_t> bytes_;
  std::vector<uint32_t> users_, writers_;  // of each byte: a bit for each warp
  std::vector<uint32_t> holders_;          // of each 16 bytes: the wgmmas that may be reading them
  uint32_t first_used_ = ~0u, last_used_ = 0;
};

}  // namespace ptx
