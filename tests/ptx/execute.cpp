// Runs a launch: a block at a time, and in it a warp at a time as far as the next barrier.
#include "tensor_cores.h"

namespace ptx {
namespace {

void add_path(Warp& warp, int next, Mask lanes) {
  if (!lanes) return;
  for (Warp::Path& path : warp.paths) {
    if (path.next == next) return void(path.lanes |= lanes);
  }
  warp.paths.push_back({next, lanes});
}

// The earliest path that need not wait for the others, so that diverged lanes meet again.
Warp::Path take_path(const Kernel& kernel, Warp& warp) {
  const auto order = [&](Warp::Path path) {
    return std::pair(kernel.code[path.next].collective, path.next);
  };
  const auto first = std::ranges::min_element(warp.paths, {}, order);
  const Warp::Path path = *first;
  warp.paths.erase(first);
  return path;
}

// Runs until a barrier or the end. `at` follows the current instruction.
void advance(const Kernel& kernel, Warp& warp, int& at) {
  while (!warp.paths.empty()) {
    const auto [start, lanes] = take_path(kernel, warp);
    for (at = start;; ++at) {
      const Instruction& instruction = kernel.code[at];
      Mask mask = lanes;
      if (instruction.guard >= 0)
        mask &= warp[instruction.guard].where_true() ^ (instruction.negated ? kAllLanes : 0);
      if (instruction.collective && mask && mask != kAllLanes)
        throw Fault("only part of the warp arrived");
      if (Counts* counts = warp.block.counts) ++counts->instructions;
      if (mask && instruction.flow == Instruction::kBarrier) return add_path(warp, at + 1, lanes);
      if (mask && instruction.flow != Instruction::kNext) {
        if (instruction.flow == Instruction::kBranch) add_path(warp, instruction.target, mask);
        add_path(warp, at + 1, lanes & ~mask);
        break;
      }
      if (mask && warp.products.in_flight(warp.products.latest))
        check_beside_wgmma(instruction, warp.products);
      if (mask) instruction.action(warp, mask);
      if (!warp.paths.empty()) {
        add_path(warp, at + 1, lanes);
        break;
      }
    }
  }
}

void run_block(const Kernel& kernel, Block& block, std::vector<Warp>& warps, uint64_t index) {
  block.shared.start_block();
  for (bool finished = false; !finished; block.shared.barrier()) {
    int meeting = 0;
    for (Warp& warp : warps) {
      int at = 0;
      try {
        advance(kernel, warp, at);
        if (warp.index == 0) finished = warp.paths.empty(), meeting = at;
        if (warp.paths.empty() != finished || (!finished && at != meeting))
          throw Fault("the warps did not reach the same barrier");
      } catch (const std::exception& error) {
        const auto& [text, file, line] = kernel.sources[at];
        const std::string place = kernel.files.contains(file) ? kernel.files.at(file) : "";
        throw Fault(kernel.name + ": " + error.what() + " (block " + std::to_string(index) +
                    ", warp " + std::to_string(warp.index) + ", " + place + ":" +
                    std::to_string(line) + ", `" + text + "`)");
      }
    }
    if (block.counts) ++(finished ? block.counts->blocks : block.counts->barriers);
  }
}

Warp make_warp(const Kernel& kernel, const Launch& launch, Block& block, int index,
               Register* registers) {
  for (const auto& [number, value] : kernel.constants) registers[number].fill(value);
  for (int axis = 0; axis < 3; ++axis) registers[kGridSize + axis].fill(launch.grid[axis]);
  registers[kThreads].fill(launch.threads);
  for (int lane = 0; lane < kLanes; ++lane) {
    registers[kLane].put(lane, lane);
    registers[kThread].put(lane, index * kLanes + lane);
  }
  const std::vector<uint64_t> unused(kernel.registers);
  return {block, index, registers, {}, {}, {.writers = unused, .readers = unused}};
}

}  // namespace

void execute(const Kernel& kernel, const Launch& launch, GlobalMemory& global, Counts* counts,
             uint64_t sample) {
  thread_local std::vector<Register> registers;
  const size_t warp_count = launch.threads / kLanes;
  registers.resize(std::max(registers.size(), warp_count * kernel.registers));
  Block block{launch.parameters, global, SharedMemory(launch.shared_bytes), counts};
  std::vector<Warp> warps;
  for (size_t i = 0; i < warp_count; ++i)
    warps.push_back(make_warp(kernel, launch, block, i, &registers[i * kernel.registers]));

  const auto [x, y, z] = launch.grid;
  const uint64_t blocks = uint64_t{x} * y * z;
  // An odd step, so that a sample does not keep to one column of a grid of tiles.
  const uint64_t step = counts ? (blocks + sample - 1) / sample | 1 : 1;
  for (uint64_t index = 0; index < blocks; index += step) {
    for (Warp& warp : warps) {
      warp[kBlockIndex].fill(index % x);
      warp[kBlockIndex + 1].fill(index / x % y);
      warp[kBlockIndex + 2].fill(index / x / y);
      warp.paths = {{0, kAllLanes}};
      warp.copies.assign(1, {});
      warp.products.finished = warp.products.latest;
      warp.products.groups.assign(1, {});
    }
    run_block(kernel, block, warps, index);
  }
}

}  // namespace ptx
