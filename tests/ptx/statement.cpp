#include "statement.h"

namespace ptx {

int Statement::take_any(std::initializer_list<std::string_view> choices) {
  for (const auto& choice : choices) {
    if (take(choice)) return &choice - choices.begin();
  }
  return -1;
}

int Statement::require_any(std::initializer_list<std::string_view> choices) {
  const int position = take_any(choices);
  if (position < 0) throw Fault("unknown form: expected ." + std::string(*choices.begin()));
  return position;
}

Type Statement::take_type() {
  using enum Type::Kind;
  static const std::map<std::string_view, Type> types = {{"b8", {kUnsigned, 8}},
                                                         {"b16", {kUnsigned, 16}},
                                                         {"b32", {kUnsigned, 32}},
                                                         {"b64", {kUnsigned, 64}},
                                                         {"u8", {kUnsigned, 8}},
                                                         {"u16", {kUnsigned, 16}},
                                                         {"u32", {kUnsigned, 32}},
                                                         {"u64", {kUnsigned, 64}},
                                                         {"s8", {kSigned, 8}},
                                                         {"s16", {kSigned, 16}},
                                                         {"s32", {kSigned, 32}},
                                                         {"s64", {kSigned, 64}},
                                                         {"f16", {kFloat, 16}},
                                                         {"f16x2", {kFloat, 16, 2}},
                                                         {"f32", kF32},
                                                         {"f64", kF64},
                                                         {"bf16", {kBrainFloat, 16}},
                                                         {"bf16x2", {kBrainFloat, 16, 2}},
                                                         {"tf32", {kTensorFloat, 32}},
                                                         {"pred", {kUnsigned, 32}}};
  for (auto modifier = modifiers.begin(); modifier != modifiers.end(); ++modifier) {
    if (const auto found = types.find(*modifier); found != types.end()) {
      modifiers.erase(modifier);
      return found->second;
    }
  }
  throw Fault("unknown instruction or type");
}

uint32_t take_comparison(Statement& s) {
  // Each name stands at the position that is its set of relations, less one.
  return 1 + s.require_any({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu",
                            "gtu", "neu", "geu"});
}

}  // namespace ptx
