// From PTX text to a Kernel.
#include <unordered_map>

#include "statement.h"

namespace ptx {
namespace {

using Text = std::string_view;

// Words and punctuation, without comments.
class Tokens {
 public:
  explicit Tokens(Text text) : rest_(text) { next(); }

  Text peek() const { return token_; }

  Text next() {
    while (!rest_.empty() && (std::isspace(rest_[0]) || rest_.starts_with("//"))) {
      rest_.remove_prefix(rest_[0] == '/' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
    size_t size = 0;
    while (size < rest_.size() && in_word(rest_[size])) {
      size += rest_.substr(size + 1).starts_with("::") ? 3 : 1;
    }
    if (!size && !rest_.empty()) size = rest_[0] == '"' ? rest_.find('"', 1) + 1 : 1;
    const Text token = std::exchange(token_, rest_.substr(0, size));
    rest_.remove_prefix(size);
    return token;
  }

  bool accept(Text token) { return token_ == token && (next(), true); }

  void expect(Text token) {
    if (!accept(token)) throw Fault("unexpected '" + std::string(token_) + "'");
  }

  void skip_past(Text token) {
    while (!token_.empty() && next() != token) continue;
  }

  // The text from the coming token up to `end`.
  Text until(char end) const { return Text(token_.data(), token_.size() + rest_.find(end)); }

  void skip_line() {
    rest_.remove_prefix(rest_.find('\n'));
    next();
  }

 private:
  static bool in_word(char c) { return std::isalnum(c) || Text("_$%.-").find(c) != Text::npos; }

  Text rest_, token_;
};

// 12, -12, 0xC, 12U, or a float's bits as 0f41400000 and a double's after 0d.
uint64_t number(Text text) {
  const bool is_float = text.starts_with("0f") || text.starts_with("0d");
  return std::stoull(std::string(text.substr(is_float ? 2 : 0)), nullptr, is_float ? 16 : 0);
}

Action assertion_failure(const Statement& s) {
  return [message = s.list(0).at(0)](Warp& warp, Mask mask) {
    const auto text = warp[message].get<const char*>(std::countr_zero(mask));
    throw Fault(std::string("device-side assert: ") + text);
  };
}

Action decode(Statement& s) {
  if (s.name == "call") return s.take("uni"), assertion_failure(s);
  if (s.name == "trap") return [](Warp&, Mask) { throw Fault("trap"); };
  for (const auto family : {decode_move, decode_access, decode_collective}) {
    if (Action action = family(s)) return action;
  }
  const Type type = s.take_type();
  if (Action action = (type.is_integer() ? decode_integer : decode_floating)(s, type))
    return action;
  throw Fault("unknown instruction");
}

class Parser {
 public:
  Parser(Text ptx, Kernel& kernel) : tokens_(ptx), kernel_(kernel) {}

  void module() {
    while (!tokens_.peek().empty() && !tokens_.accept(".section")) {
      const Text token = tokens_.next();
      if (token == ".global") string();
      if (token == ".entry") entry();
      if (token == ".file") {
        const int file = number(tokens_.next());
        const Text quoted = tokens_.next();
        kernel_.files[file] = quoted.substr(1, quoted.size() - 2);
      }
    }
  }

 private:
  void string() {
    tokens_.skip_past(".b8");
    const Text name = tokens_.next();
    std::string& bytes = kernel_.strings.emplace_back();
    tokens_.skip_past("]");
    while (!tokens_.accept(";")) {
      if (const Text token = tokens_.next(); std::isdigit(token[0])) bytes += char(number(token));
    }
    add_constant(name, reinterpret_cast<uint64_t>(bytes.c_str()));
  }

  void entry() {
    kernel_.name = tokens_.next();
    for (Text previous; !tokens_.accept("{"); previous = tokens_.next()) {
      const bool ends_one = tokens_.peek() == "," || tokens_.peek() == ")";
      if (ends_one) parameters_.emplace(previous, parameters_.size());
    }
    add_constant("global_smem", 0);
    for (int depth = 1; depth;) {
      if (tokens_.accept("{"))
        ++depth;
      else if (tokens_.accept("}"))
        --depth;
      else if (tokens_.accept(".reg") || tokens_.accept(".param"))
        declaration();
      else if (tokens_.accept(".loc"))
        location();
      else if (tokens_.accept(".pragma"))
        tokens_.skip_past(";");
      else if (tokens_.peek().starts_with("$"))
        label();
      else if (!tokens_.accept(";"))
        instruction();
    }
    for (const auto& [at, label] : branches_) kernel_.code[at].target = labels_.at(label);
  }

  // Of registers, or of a call's arguments, which are held like them.
  void declaration() {
    const bool wide = tokens_.next().ends_with("64");
    do {
      declared_[tokens_.next()] = wide;
      if (tokens_.accept("<")) tokens_.skip_past(">");
    } while (tokens_.accept(","));
  }

  void location() {
    file_ = number(tokens_.next());
    line_ = number(tokens_.peek());
    tokens_.skip_line();
  }

  void label() {
    labels_[tokens_.next()] = kernel_.code.size();
    tokens_.expect(":");
  }

  void instruction() {
    const Text text = tokens_.until(';');
    kernel_.sources.push_back({std::string(text), file_, line_});
    try {
      kernel_.code.push_back(guarded_instruction());
    } catch (const std::exception& error) {
      throw Fault(kernel_.name + ": " + error.what() + " in `" + std::string(text) + "`");
    }
  }

  Instruction guarded_instruction() {
    Instruction result;
    if (tokens_.accept("@")) {
      result.negated = tokens_.accept("!");
      result.guard = register_named(tokens_.next());
    }
    Statement s = opcode();
    if (s.name == "bra") {
      s.take("uni");
      result.flow = Instruction::kBranch;
      branches_.emplace_back(kernel_.code.size(), tokens_.next());
    } else if (s.name == "ret") {
      result.flow = Instruction::kReturn;
    } else if ((s.name == "bar" || s.name == "barrier") && s.modifiers.at(0) != "warp") {
      s.require("sync");
      tokens_.expect("0");
      result.flow = Instruction::kBarrier;
      result.collective = true;
    } else {
      if (s.name == "call") tokens_.expect("__assertfail"), tokens_.expect(",");
      while (tokens_.peek() != ";") s.operands.push_back(operand()), tokens_.accept(",");
      for (size_t i = 0; s.name != "wgmma" && i < s.operands.size(); ++i) {
        std::ranges::copy(s.list(i), std::back_inserter(i ? result.read : result.written));
      }
      result.is_move = s.name == "mov";
      result.action = decode(s);
      result.collective = s.collective;
    }
    tokens_.expect(";");
    if (!s.modifiers.empty()) throw Fault("unknown modifier ." + std::string(s.modifiers[0]));
    return result;
  }

  Statement opcode() {
    Text word = tokens_.next();
    Statement s{word.substr(0, word.find('.'))};
    for (size_t dot; (dot = word.find('.')) != Text::npos;) {
      word.remove_prefix(dot + 1);
      s.modifiers.push_back(word.substr(0, word.find('.')));
    }
    return s;
  }

  Operand operand() {
    Operand result;
    const auto add = [&] {
      const Text name = tokens_.next();
      result.registers.push_back(register_named(name));
      result.wide = is_wide(name).value_or(false);
    };
    if (tokens_.accept("[")) {
      if (parameters_.contains(tokens_.peek()))
        result.parameter = parameters_[tokens_.next()];
      else
        add();
      if (tokens_.accept("+")) result.offset = number(tokens_.next());
      tokens_.expect("]");
    } else if (tokens_.accept("{") || tokens_.accept("(")) {
      do add();
      while (tokens_.accept(","));
      tokens_.next();
    } else {
      do add();
      while (tokens_.accept("|"));
    }
    return result;
  }

  // Nothing if the name is not declared, either itself or as one of %r<100>.
  std::optional<bool> is_wide(Text name) const {
    for (const Text key : {name.substr(0, name.find_last_not_of("0123456789") + 1), name}) {
      if (const auto found = declared_.find(key); found != declared_.end()) return found->second;
    }
    return std::nullopt;
  }

  int register_named(Text name) {
    if (const auto found = registers_.find(name); found != registers_.end()) return found->second;
    if (std::isdigit(name.at(0)) || name[0] == '-') return add_constant(name, number(name));
    if (!is_wide(name).has_value()) throw Fault("unknown name " + std::string(name));
    return registers_[name] = kernel_.registers++;
  }

  int add_constant(Text name, uint64_t value) {
    kernel_.constants.emplace_back(kernel_.registers, value);
    return registers_[name] = kernel_.registers++;
  }

  Tokens tokens_;
  Kernel& kernel_;
  std::unordered_map<Text, int> registers_ = {
      {"%tid.x", kThread},           {"%laneid", kLane},
      {"%ntid.x", kThreads},         {"%ctaid.x", kBlockIndex},
      {"%ctaid.y", kBlockIndex + 1}, {"%ctaid.z", kBlockIndex + 2},
      {"%nctaid.x", kGridSize},      {"%nctaid.y", kGridSize + 1},
      {"%nctaid.z", kGridSize + 2}};
  std::unordered_map<Text, bool> declared_ = {{"_", false}};  // whether each has 64 bits
  std::unordered_map<Text, int> parameters_, labels_;
  std::vector<std::pair<int, Text>> branches_;
  int file_ = 0, line_ = 0;
};

}  // namespace

Kernel::Kernel(std::string_view ptx) {
  Parser(ptx, *this).module();
  code.push_back({.flow = Instruction::kReturn});
  sources.push_back({"the end"});
}

}  // namespace ptx
