// Instructions in which a warp's lanes exchange values.
#include "statement.h"
#include "tensor_cores.h"

namespace ptx {
namespace {

Action shuffle(Statement& s) {
  enum Mode { kUp, kDown, kButterfly, kIndex };
  const auto mode = Mode(s.require_any({"up", "down", "bfly", "idx"}));
  s.require("sync"), s.require("b32"), s.expect_operands(5);
  return [mode, to = s.scalar(0), from = s.scalar(1), amount = s.scalar(2), limits = s.scalar(3)](
             Warp& warp, Mask) {
    Lanes<uint32_t> results;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int n = warp[amount].low[lane] & 31, segment = warp[limits].low[lane] >> 8 & 31;
      const int start = lane & segment, limit = start | (warp[limits].low[lane] & 31 & ~segment);
      const int source = mode == kUp          ? lane - n
                         : mode == kDown      ? lane + n
                         : mode == kButterfly ? lane ^ n
                                              : start | (n & ~segment);
      results[lane] =
          warp[from].low[(mode == kUp ? source >= limit : source <= limit) ? source : lane];
    }
    warp[to].set(results);
    if (Counts* counts = warp.block.counts) ++counts->shared_wavefronts;
  };
}

Action reduce(Statement& s) {
  using Combine = int64_t (*)(int64_t, int64_t);
  static const Combine ways[] = {
      [](auto a, auto b) { return a + b; },         [](auto a, auto b) { return a < b ? a : b; },
      [](auto a, auto b) { return a < b ? b : a; }, [](auto a, auto b) { return a & b; },
      [](auto a, auto b) { return a | b; },         [](auto a, auto b) { return a ^ b; }};
  const Combine combine = ways[s.require_any({"add", "min", "max", "and", "or", "xor"})];
  const Type type = s.take_type();
  if (!type.is_integer()) return {};
  s.require("sync"), s.expect_operands(3);
  return [=, to = s.scalar(0), from = s.scalar(1), members = s.scalar(2)](Warp& warp, Mask) {
    Lanes<uint32_t> results;
    for (int lane = 0; lane < kLanes; ++lane) {
      int64_t total = type.extend(warp[from].low[lane]);
      for_lanes(warp[members].low[lane] & ~(1u << lane),
                [&](int other) { total = combine(total, type.extend(warp[from].low[other])); });
      results[lane] = total;
    }
    warp[to].set(results);
  };
}

// A warp's lanes already run in step.
Action synchronise(Statement& s) { return s.require("warp"), s.require("sync"), nothing; }

}  // namespace

Action decode_collective(Statement& s) {
  static const std::map<std::string_view, Action (*)(Statement&)> decoders = {
      {"shfl", shuffle},
      {"redux", reduce},
      {"bar", synchronise},
      {"mma", decode_mma},
      {"wgmma", decode_wgmma}};
  const auto found = decoders.find(s.name);
  if (found == decoders.end()) return {};
  s.collective = true;
  return found->second(s);
}

}  // namespace ptx
