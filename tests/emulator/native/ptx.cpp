#include "ptx.h"

#include <algorithm>
#include <cstring>
#include <sstream>

using std::string;

bool Statement::has(const string& part) const { return std::ranges::count(parts, part) > 0; }

bool Statement::has_prefix(const string& prefix) const {
  return std::ranges::any_of(parts, [&](auto& part) { return part.starts_with(prefix); });
}

namespace {

constexpr auto SPACE = " \t\r\n";

// The pieces between any of the separators, without the empty ones.
std::vector<string> split(const string& text, const char* separators) {
  std::vector<string> pieces;
  for (size_t end = 0, at; (at = text.find_first_not_of(separators, end)) != string::npos;) {
    end = text.find_first_of(separators, at);
    pieces.push_back(text.substr(at, end - at));
  }
  return pieces;
}

int register_of(Function& function, const string& name) {
  auto [entry, is_new] = function.registers.try_emplace(name, function.registers.size());
  if (is_new && (name.starts_with("0f") || name.starts_with("0F") || name.starts_with("0d")))
    function.constants[entry->second] = std::stoull(name.substr(2), nullptr, 16);
  else if (is_new && (isdigit(name[0]) || name[0] == '-'))
    function.constants[entry->second] = std::stoull(name, nullptr, 0);
  else if (is_new && name.starts_with("__dynamic_shmem"))
    function.constants[entry->second] = SHARED_BASE;
  return entry->second;
}

Operand parse_operand(Function& function, string text) {
  Operand operand;
  operand.is_address = text.find('[') != string::npos;
  operand.is_negated = text.find('!') != string::npos;
  if (size_t plus = text.find('+'); plus != string::npos) {
    operand.offset = std::stoll(text.substr(plus + 1), nullptr, 0);
    text.resize(plus);
  }
  for (auto& name : split(text, " \t\n,|!@[]{}"))
    operand.registers.push_back(register_of(function, name));
  return operand;
}

// Inline PTX repeats its labels, each time within braces of its own.
string scoped(const string& label, int scope) {
  return label[0] == '$' ? label : label + "#" + std::to_string(scope);
}

Statement parse_statement(Function& function, const string& text, int scope) {
  Statement statement{.text = text};
  std::istringstream words(text);
  string opcode, rest;
  words >> opcode;
  if (opcode[0] == '@') {
    statement.guard = parse_operand(function, opcode);
    words >> opcode;
  }
  statement.parts = split(opcode, ".");
  std::getline(words, rest, '\0');
  if (statement.parts[0] == "bra") {
    statement.label = scoped(split(rest, SPACE).at(0), scope);
    return statement;
  }
  int depth = 0;
  for (char& c : rest) {
    depth += (c == '{' || c == '[') - (c == '}' || c == ']');
    if (c == ',' && depth == 0) c = ';';
  }
  for (auto& piece : split(rest, ";"))
    if (auto operand = parse_operand(function, piece); !operand.registers.empty())
      statement.operands.push_back(operand);
  return statement;
}

void parse_parameters(Function& function, const string& text) {
  u32 end = 0;
  for (auto& declaration : split(text, ",")) {
    auto words = split(declaration, " \t\n[]");
    if (words.empty()) continue;
    bool is_array = words[1] == ".align";
    u32 size = is_array ? std::stoi(words.back()) : std::stoi(words[1].substr(2)) / 8;
    u32 alignment = is_array ? std::stoi(words[2]) : size;
    u32 offset = (end + alignment - 1) / alignment * alignment;
    function.parameters.push_back({words[words.size() - 1 - is_array], offset, size});
    end = offset + size;
  }
}

void parse_body(Function& function, const string& text, size_t at) {
  int depth = 0, scope = 0;
  do {
    at = text.find_first_not_of(SPACE, at);
    size_t word_end = text.find_first_of(" \t\r\n;", at), end = text.find(';', at);
    if (text[at] == '{') {
      scope += ++depth == 2;
      at++;
    } else if (text[at] == '}') {
      depth--;
      at++;
    } else if (text[word_end - 1] == ':') {
      function.labels[scoped(text.substr(at, word_end - 1 - at), scope)] =
          function.statements.size();
      at = word_end;
    } else {
      string line = text.substr(at, end - at);
      if (line.starts_with(".local") || line.starts_with(".shared"))
        throw Fault("not emulated: " + line);
      if (!line.empty() && line[0] != '.')
        function.statements.push_back(parse_statement(function, line, scope));
      at = end + 1;
    }
  } while (depth > 0);
}

}  // namespace

std::map<string, Function> parse(const string& ptx) {
  string text;
  for (auto& line : split(ptx, "\n")) text += line.substr(0, line.find("//")) + "\n";
  std::map<string, Function> functions;
  for (size_t at = 0; (at = text.find(".entry ", at)) != string::npos;) {
    at += strlen(".entry ");
    size_t open = text.find('(', at), close = text.find(')', open);
    Function& function = functions[text.substr(at, open - at)];
    parse_parameters(function, text.substr(open + 1, close - open - 1));
    parse_body(function, text, text.find('{', close));
  }
  return functions;
}
