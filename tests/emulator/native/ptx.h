// PTX as plain data: functions, their statements and their registers.
#pragma once
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

// What a GPU would answer with an error, a hang or undefined results.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Dynamic shared memory starts here, after the driver's part.
constexpr u32 SHARED_BASE = 1024;

// Numbers and symbols are registers too, which hold their value from the start.
struct Operand {
  std::vector<int> registers;  // several for {a, b}, a|b and [map, {x, y}]
  int64_t offset = 0;
  bool is_address = false, is_negated = false;
};

struct Statement {
  std::string text, label;         // of a branch
  std::vector<std::string> parts;  // of the opcode
  std::vector<Operand> operands;
  Operand guard;

  bool has(const std::string& part) const;
  bool has_prefix(const std::string& prefix) const;
  const std::string& type() const { return parts.back(); }
  int reg(int operand) const { return operands.at(operand).registers.at(0); }
};

struct Parameter {
  std::string name;
  u32 offset, size;
};

struct Function {
  std::vector<Parameter> parameters;
  std::vector<Statement> statements;
  std::map<std::string, int> labels, registers;
  std::map<int, u64> constants;
};

std::map<std::string, Function> parse(const std::string& ptx);
