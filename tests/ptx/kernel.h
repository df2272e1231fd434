// A kernel as the executor holds it.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "warp.h"

namespace ptx {

// These come first in the register file. Constants are registers too.
enum Special {
  kThread,
  kLane,
  kThreads,
  kBlockIndex,
  kGridSize = kBlockIndex + 3,
  kSpecials = kGridSize + 3
};

struct Instruction {
  enum Flow { kNext, kBranch, kBarrier, kReturn } flow = kNext;
  bool collective = false;  // the whole warp must arrive together
  bool negated = false;
  int guard = -1;  // the predicate's register
  int target = 0;
  Action action;
  std::vector<int> written, read;  // registers, which a wgmma in flight may forbid it to touch
  bool is_move = false;
};

struct Kernel {
  explicit Kernel(std::string_view ptx);

  // Where an instruction came from, for error messages.
  struct Source {
    std::string text;
    int file, line;
  };

  std::string name;
  std::vector<Instruction> code;
  std::vector<Source> sources;
  std::map<int, std::string> files;
  int registers = kSpecials;
  std::vector<std::pair<int, uint64_t>> constants;
  std::deque<std::string> strings;  // the asserts' messages
};

struct Launch {
  std::array<unsigned, 3> grid;
  unsigned threads, shared_bytes;
  void** parameters;
};

// Runs every block, or with `counts` at most `sample` of them, evenly spread.
void execute(const Kernel&, const Launch&, GlobalMemory&, Counts* counts, uint64_t sample);

}  // namespace ptx
