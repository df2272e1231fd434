// One parsed instruction, and the decoders that turn it into an action.
#pragma once

#include <optional>
#include <utility>

#include "kernel.h"

namespace ptx {

struct Operand {
  std::vector<int> registers;  // several for {a, b} and p|q
  int64_t offset = 0;          // of [register + offset]
  int parameter = -1;          // of [parameter + offset]
  bool wide = false;           // declared with 64 bits
};

// A decoder takes each modifier that it honours. One that is left over is an error.
struct Statement {
  std::string_view name;
  std::vector<std::string_view> modifiers;
  std::vector<Operand> operands;
  bool collective = false;

  bool take(std::string_view modifier) { return std::erase(modifiers, modifier); }

  // The position among `choices` of the one that is present, or -1.
  int take_any(std::initializer_list<std::string_view> choices);
  int require_any(std::initializer_list<std::string_view> choices);
  void require(std::string_view modifier) { require_any({modifier}); }
  Type take_type();

  void expect_operands(size_t count) const {
    if (operands.size() != count) throw Fault("unexpected number of operands");
  }
  const std::vector<int>& list(size_t position) const { return operands.at(position).registers; }
  int scalar(size_t position) const {
    if (list(position).size() != 1) throw Fault("unexpected vector operand");
    return list(position)[0];
  }
};

// Each gives an empty action for a name that is not its own.
Action decode_integer(Statement&, Type);
Action decode_floating(Statement&, Type);
Action decode_move(Statement&);
Action decode_access(Statement&);
Action decode_collective(Statement&);

// The action `d = f(a, b, ...)` in each lane. It calls f for idle lanes too, so f must not trap.
template <class Result, class... Arguments, class F>
Action lanewise(const Statement& s, F f) {
  s.expect_operands(1 + sizeof...(Arguments));
  return [&]<size_t... I>(std::index_sequence<I...>) -> Action {
    return [f, to = s.scalar(0), from = std::array{s.scalar(1 + I)...}](Warp& warp, Mask mask) {
      Lanes<Result> results;
      for (int lane = 0; lane < kLanes; ++lane) {
        results[lane] = f(warp[from[I]].template get<Arguments>(lane)...);
      }
      warp[to].set(results, mask);
    };
  }(std::index_sequence_for<Arguments...>{});
}

// A comparison is the set of relations for which it holds.
enum Relation : uint32_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
uint32_t take_comparison(Statement&);

template <class T>
uint32_t holds(uint32_t comparison, T a, T b) {
  return (comparison & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
}

inline void nothing(Warp&, Mask) {}

}  // namespace ptx
