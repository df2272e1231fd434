#include "tensor_cores.h"

#include <span>

namespace ptx {
namespace {

// Up to 16 rows of the left factor, or 8 columns of the right one. Zero past the product's depth.
using Tile = std::array<std::array<float, 16>, 16>;
using Registers = std::span<const int>;

// Four lanes share each row. The registers go down `bands` bands of 8 rows, then along.
Tile from_registers(Warp& warp, Registers registers, Type type, int bands) {
  const int each = 32 / type.bits;
  Tile tile{};
  for (int r = 0; r < std::ssize(registers); ++r) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < each; ++i) {
        tile[r % bands * 8 + lane / 4].at((r / bands * 4 + lane % 4) * each + i) =
            type.decode(warp[registers[r]].low[lane], i);
      }
    }
  }
  return tile;
}

// The less favourable rounding, since PTX leaves that of the sum unspecified.
float towards_zero(double exact) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(exact) >> 29 << 29);
}

// d = a * b + c for 16 x 8 results, which four registers hold. An empty c stands for zeros.
void multiply(Warp& warp, const Tile& a, const Tile& b, Registers c, Registers d) {
  Lanes<float> results[4];
  for (int r = 0; r < 4; ++r) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto &row = a[r / 2 * 8 + lane / 4], &column = b[lane % 4 * 2 + r % 2];
      double sum = c.empty() ? 0 : warp[c[r]].get<float>(lane);
      for (int k = 0; k < 16; ++k) sum += double(row[k]) * column[k];
      results[r][lane] = towards_zero(sum);
    }
  }
  for (int r = 0; r < 4; ++r) warp[d[r]].set(results[r]);
}

// Takes .f32.TYPE.TYPE, and gives the factors' type.
Type take_factor_type(Statement& s) {
  const Type sum = s.take_type(), left = s.take_type(), right = s.take_type();
  const bool known = !left.is_integer() && (left.bits == 16 || left.kind == Type::kTensorFloat);
  if (sum != kF32 || left != right || !known) throw Fault("unknown types");
  return left;
}

// A factor of wgmma in shared memory, as a 64-bit descriptor lays it out.
class SharedFactor {
 public:
  SharedFactor(uint64_t descriptor, Type type, bool transposed)
      : start_((descriptor & 0x3fff) << 4),
        leading_((descriptor >> 16 & 0x3fff) << 4),
        stride_((descriptor >> 32 & 0x3fff) << 4),
        swizzle_(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16),
        type_(type),
        transposed_(transposed) {
    if (descriptor >> 49 & 7) throw Fault("unknown form: a descriptor with a base offset");
  }

  Tile load(Warp& warp, int first, int rows) const {
    const int size = type_.bits / 8;
    Tile tile{};
    for (int row = 0; row < rows; ++row) {
      for (int k = 0; k < 32 / size; ++k) {
        const uint32_t at =
            transposed_ ? address(k, (first + row) * size) : address(first + row, k * size);
        uint32_t word;
        warp.block.shared.load<4>(warp.index, at & ~3u, &word);
        tile[row][k] = type_.decode(word >> at % 4 * 8);
        if (at % 16 == 0) warp.block.shared.hold(at), warp.products.groups.back().push_back(at);
      }
    }
    if (Counts* counts = warp.block.counts) counts->shared_wavefronts += rows * 32 / 128;
    return tile;
  }

 private:
  // Memory holds groups of 8 lines, each `swizzle_` bytes long, with their 16-byte parts permuted.
  uint32_t address(int line, int byte) const {
    const bool swapped = transposed_ && swizzle_ == 16;
    const uint32_t down = swapped ? leading_ : stride_, along = swapped ? stride_ : leading_;
    const uint32_t plain =
        start_ + line / 8 * down + line % 8 * swizzle_ + byte / swizzle_ * along + byte % swizzle_;
    return plain ^ (plain >> 3 & (swizzle_ - 16));
  }

  uint32_t start_, leading_, stride_, swizzle_;
  Type type_;
  bool transposed_;
};

void finish_products(Warp& warp, size_t groups_left) {
  Products& products = warp.products;
  for (; products.groups.size() > groups_left + 1; products.groups.pop_front()) {
    for (const uint32_t at : products.groups.front()) warp.block.shared.release(warp.index, at);
    ++products.finished;
  }
}

void check_arrived(const Products& products, int read) {
  if (products.in_flight(products.writers[read]))
    throw Fault("missing wait: a wgmma may not yet have written this register");
}

void start_product(Products& products, Registers sums, Registers factor) {
  products.latest = products.finished + products.groups.size();
  for (const int r : factor) check_arrived(products, r), products.readers[r] = products.latest;
  for (const int r : sums) products.writers[r] = products.latest;
}

}  // namespace

// A mov of an unfinished sum only renames it, as LLVM does around loops. ptxas removes those.
void check_beside_wgmma(const Instruction& instruction, Products& products) {
  uint64_t writer = 0;
  for (const int r : instruction.read) {
    if (!instruction.is_move) check_arrived(products, r);
    writer = std::max(writer, products.writers[r]);
  }
  for (const int r : instruction.written) {
    if (!instruction.is_move) check_arrived(products, r);
    if (products.in_flight(products.readers[r]))
      throw Fault("missing wait: a wgmma may still be reading this register");
    products.writers[r] = writer;
  }
}

Action decode_mma(Statement& s) {
  for (const auto modifier : {"sync", "aligned", "row", "col"}) s.require(modifier);
  s.require_any({"m16n8k16", "m16n8k8"});
  const Type type = take_factor_type(s);
  s.require("f32"), s.expect_operands(4);
  return [type, d = s.list(0), a = s.list(1), b = s.list(2), c = s.list(3)](Warp& warp, Mask) {
    multiply(warp, from_registers(warp, a, type, 2), from_registers(warp, b, type, 1), c, d);
  };
}

// Four warps make 64 rows, 16 each. The product is computed at once, but its registers and shared
// memory count as in use until the warp waits for its group.
Action decode_wgmma(Statement& s) {
  s.require("sync"), s.require("aligned");
  if (s.take("fence")) return nothing;
  if (s.take("commit_group")) return [](Warp& warp, Mask) { warp.products.groups.emplace_back(); };
  if (s.take("wait_group"))
    return [left = s.scalar(0)](Warp& warp, Mask) { finish_products(warp, warp[left].low[0]); };
  s.require("mma_async");
  const Type type = take_factor_type(s);
  const bool halves = type.bits == 16, a_is_shared = s.list(1).size() == 1;
  s.require("m64n" + std::to_string(2 * s.list(0).size()) + (halves ? "k16" : "k8"));
  s.expect_operands(6 + (halves ? 1 + a_is_shared : 0));
  return [=](Warp& warp, Mask) {
    const auto uniform = [&](int position) { return warp[s.scalar(position)].get<uint64_t>(0); };
    if (uniform(4) != 1 || uniform(5) != 1) throw Fault("unknown form: a negated factor");
    start_product(warp.products, s.list(0), a_is_shared ? Registers() : Registers(s.list(1)));
    const Tile a = a_is_shared ? SharedFactor(uniform(1), type, halves && uniform(6))
                                     .load(warp, warp.index % 4 * 16, 16)
                               : from_registers(warp, s.list(1), type, 2);
    const SharedFactor b(uniform(2), type, halves && uniform(6 + a_is_shared));
    for (size_t r = 0; r < s.list(0).size(); r += 4) {
      const Registers d = Registers(s.list(0)).subspan(r, 4);
      multiply(warp, a, b.load(warp, 2 * r, 8), uniform(3) & 1 ? d : Registers(), d);
    }
  };
}

}  // namespace ptx
