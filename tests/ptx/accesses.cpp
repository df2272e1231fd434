// Loads, stores and copies.
#include "statement.h"
#include "traffic.h"

namespace ptx {
namespace {

struct Address {
  Address(const Statement& s, int position, bool shared)
      : base(s.scalar(position)), offset(s.operands[position].offset), bits(shared ? ~0u : ~0ull) {}

  Lanes<uint64_t> in(Warp& warp) const {
    Lanes<uint64_t> result;
    for (int lane = 0; lane < kLanes; ++lane)
      result[lane] = (warp[base].get<uint64_t>(lane) + offset) & bits;
    return result;
  }

  int base;
  uint64_t offset, bits;
};

bool take_shared(Statement& s) { return s.take_any({"shared", "shared::cta"}) >= 0; }

// Of the lanes that store to one shared address, only one takes effect: here the last. Triton's
// copies of a sum may differ in their rounding, so the others must not count as changes.
Mask prevailing(const Lanes<uint64_t>& addresses, Mask mask) {
  Lanes<uint32_t> at;
  for (int lane = 0; lane < kLanes; ++lane) at[lane] = addresses[lane];
  Mask overwritten = 0;
  for_lanes(mask, [&](int last) {
    Mask same = 0;
    for (int lane = 0; lane < kLanes; ++lane) same |= Mask{at[lane] == at[last]} << lane;
    overwritten |= same & ((1u << last) - 1);
  });
  return mask & ~overwritten;
}

Action load_parameter(Statement& s) {
  const Type type = s.take_type();
  const Operand& from = s.operands.at(1);
  if (from.parameter < 0) throw Fault("unknown parameter");
  return [type, from, to = s.scalar(0)](Warp& warp, Mask mask) {
    uint64_t value = 0;
    std::memcpy(&value, static_cast<char*>(warp.block.parameters[from.parameter]) + from.offset,
                type.bits / 8);
    Lanes<uint64_t> values;
    values.fill(type.extend(value));
    warp[to].set(values, mask);
  };
}

// An ld or st of kCount elements, each a T.
template <class T, int kCount>
Action transfer(const Statement& s, Type type, bool shared) {
  constexpr int kBytes = sizeof(T) * kCount;
  const bool loads = s.name == "ld", extends = s.operands[0].wide || type.kind == Type::kSigned;
  return [=, address = Address(s, loads, shared), data = s.list(!loads)](Warp& warp, Mask mask) {
    Block& block = warp.block;
    const Lanes<uint64_t> at = address.in(warp);
    for_lanes(shared && !loads ? prevailing(at, mask) : mask, [&](int lane) {
      T values[kCount];
      if (loads) {
        if (shared)
          block.shared.load<kBytes>(warp.index, at[lane], values);
        else
          std::memcpy(values, block.global.at(at[lane], kBytes), kBytes);
        for (int i = 0; i < kCount; ++i) {
          if (extends)
            warp[data[i]].put(lane, type.extend(values[i]));
          else
            warp[data[i]].put(lane, values[i]);
        }
      } else {
        for (int i = 0; i < kCount; ++i) values[i] = warp[data[i]].get<T>(lane);
        if (shared)
          block.shared.store<kBytes>(warp.index, at[lane], values);
        else
          std::memcpy(block.global.at(at[lane], kBytes), values, kBytes);
      }
    });
    if (Counts* counts = block.counts) {
      if (shared)
        counts->shared_wavefronts += wavefronts(at, mask, kBytes);
      else
        (loads ? counts->loaded_bytes : counts->stored_bytes) += requested_bytes(at, mask);
    }
  };
}

Action load_or_store(Statement& s) {
  const bool shared = take_shared(s);
  if (!shared) s.require("global");
  s.take("nc");  // these only advise the caches
  s.take_any({"ca", "cg", "cs", "wb", "wt", "L1::evict_first", "L1::evict_last"});
  const size_t count = 1 << (1 + s.take_any({"v2", "v4"}));
  const Type type = s.take_type();
  s.expect_operands(2);
  if (s.list(s.name == "st").size() != count) throw Fault("unexpected number of registers");
  const auto of = [&]<class T>(T) {
    return (count == 1   ? transfer<T, 1>
            : count == 2 ? transfer<T, 2>
                         : transfer<T, 4>)(s, type, shared);
  };
  if (type.bits <= 16) return type.bits == 8 ? of(uint8_t{}) : of(uint16_t{});
  return type.bits == 32 ? of(uint32_t{}) : of(uint64_t{});
}

// ldmatrix and stmatrix. Eight lanes give the rows' addresses of each 8 x 8 matrix of halves.
Action transfer_matrices(Statement& s) {
  for (const auto modifier : {"sync", "aligned", "m8n8", "b16"}) s.require(modifier);
  s.require_any({"shared", "shared::cta"});
  s.collective = true;
  const bool loads = s.name == "ldmatrix", transposed = s.take("trans");
  const int count = 1 << s.require_any({"x1", "x2", "x4"});
  return [=, address = Address(s, loads, true), data = s.list(!loads)](Warp& warp, Mask) {
    SharedMemory& shared = warp.block.shared;
    const Lanes<uint64_t> rows = address.in(warp);
    const Mask used = kAllLanes >> (kLanes - 8 * count),
               stored = loads ? 0 : prevailing(rows, used);
    for (int i = 0; i < count; ++i) {
      uint16_t matrix[8][8];
      Lanes<uint32_t>& held = warp[data.at(i)].low;
      for (int row = 0; loads && row < 8; ++row)
        shared.load<16>(warp.index, rows[8 * i + row], matrix[row]);
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = lane / 4, column = lane % 4 * 2;
        uint16_t& low = transposed ? matrix[column][row] : matrix[row][column];
        uint16_t& high = transposed ? matrix[column + 1][row] : matrix[row][column + 1];
        if (loads)
          held[lane] = uint32_t{high} << 16 | low;
        else
          low = held[lane], high = held[lane] >> 16;
      }
      for_lanes(stored >> 8 * i & 255,
                [&](int row) { shared.store<16>(warp.index, rows[8 * i + row], matrix[row]); });
    }
    if (Counts* counts = warp.block.counts) {
      counts->shared_wavefronts += wavefronts(rows, used, 16);
    }
  };
}

// cp.async [to], [from], size, present: the bytes past `present` are zeros, and are not read.
Action start_copy(Statement& s) {
  s.require_any({"ca", "cg"});
  s.require_any({"shared", "shared::cta"});
  s.require("global");
  s.expect_operands(4);
  return [to = Address(s, 0, true), from = Address(s, 1, false), size = s.scalar(2),
          present = s.scalar(3)](Warp& warp, Mask mask) {
    Block& block = warp.block;
    const Lanes<uint64_t> targets = to.in(warp), sources = from.in(warp);
    Mask reading = 0;
    for_lanes(mask, [&](int lane) {
      Copy copy{uint32_t(targets[lane]), warp[size].low[lane], {}};
      if (const uint32_t bytes = warp[present].low[lane]) {
        std::memcpy(copy.bytes, block.global.at(sources[lane], copy.size),
                    std::min(bytes, copy.size));
        reading |= 1u << lane;
      }
      block.shared.check_store(warp.index, copy.address, copy.bytes, copy.size);
      warp.copies.back().push_back(copy);
    });
    if (Counts* counts = block.counts) {
      counts->loaded_bytes += requested_bytes(sources, reading);
      counts->shared_wavefronts += wavefronts(targets, mask, warp[size].low[0]);
    }
  };
}

void finish_copies(Warp& warp, size_t groups_left) {
  SharedMemory& shared = warp.block.shared;
  for (; warp.copies.size() > groups_left + 1; warp.copies.pop_front()) {
    for (const Copy& copy : warp.copies.front()) {
      for (uint32_t i = 0; i < copy.size; i += 4)
        shared.store<4>(warp.index, copy.address + i, copy.bytes + i);
    }
  }
}

Action copy_asynchronously(Statement& s) {
  s.require("async");
  if (s.take("commit_group")) return [](Warp& warp, Mask) { warp.copies.emplace_back(); };
  if (s.take("wait_group"))
    return [left = s.scalar(0)](Warp& warp, Mask) { finish_copies(warp, warp[left].low[0]); };
  return start_copy(s);
}

}  // namespace

Action decode_access(Statement& s) {
  if (s.name == "ld" && s.take("param")) return load_parameter(s);
  if (s.name == "ld" || s.name == "st") return load_or_store(s);
  if (s.name == "ldmatrix" || s.name == "stmatrix") return transfer_matrices(s);
  if (s.name == "cp") return copy_asynchronously(s);
  if (s.name == "fence") return s.require("proxy"), s.require("async"), take_shared(s), nothing;
  return {};
}

}  // namespace ptx
