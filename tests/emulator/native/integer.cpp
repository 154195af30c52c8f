// Moves, and arithmetic on integers and predicates.
#include <algorithm>
#include <limits>

#include "machine.h"

namespace {

template <class F>
Instruction with_type(const std::string& type, F make) {
  if (type == "s16") return make(int16_t());
  if (type == "s32") return make(int32_t());
  if (type == "s64") return make(int64_t());
  if (type == "u16" || type == "b16") return make(u16());
  if (type == "u32" || type == "b32") return make(u32());
  if (type == "u64" || type == "b64") return make(u64());
  return {};
}

Instruction move(const Statement& s) {
  auto to = s.operands[0].registers, from = s.operands[1].registers;
  if (to.size() == 1 && from.size() == 1)
    return lanewise<u64>(s, [offset = s.operands[1].offset](u64 a) { return a + offset; });
  int width = std::stoi(s.type().substr(1)) / std::max(to.size(), from.size());
  u64 field = (1ull << width) - 1;
  return per_lane([=](Warp& warp, int lane) {
    u64 whole = 0;
    for (size_t i = 0; i < from.size(); i++)
      whole |= (warp[from[i]][lane] & (to.size() == 1 ? field : ~0ull)) << width * i;
    for (size_t i = 0; i < to.size(); i++) warp[to[i]][lane] = whole >> width * i;
  });
}

u32 permute(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selectors >>= 4) {
    int8_t byte = (u64(b) << 32 | a) >> 8 * (selectors & 7);
    result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

template <class T>
Instruction compare(const Statement& s) {
  auto& how = s.parts[1];
  bool below = how == "lt" || how == "le" || how == "lo" || how == "ls" || how == "ne";
  bool above = how == "gt" || how == "ge" || how == "hi" || how == "hs" || how == "ne";
  bool equal = how == "eq" || how == "le" || how == "ge" || how == "ls" || how == "hs";
  return lanewise<T, T>(s, [=](T a, T b) { return a < b ? below : a > b ? above : equal; });
}

template <class T>
Instruction arithmetic(const Statement& s) {
  using Unsigned = std::make_unsigned_t<T>;
  using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  constexpr u32 BITS = 8 * sizeof(T);
  auto& op = s.parts[0];
  auto binary = [&](auto f) { return lanewise<T, T>(s, [f](T a, T b) { return T(f(a, b)); }); };
  if (op == "add") return binary([](u64 a, u64 b) { return a + b; });
  if (op == "sub") return binary([](u64 a, u64 b) { return a - b; });
  if (op == "and") return binary(std::bit_and());
  if (op == "or") return binary(std::bit_or());
  if (op == "xor") return binary(std::bit_xor());
  if (op == "div") return binary([](Wide a, Wide b) { return b ? a / b : -1; });
  if (op == "rem") return binary([](Wide a, Wide b) { return b ? a % b : a; });
  if (op == "min" || op == "max") {
    T least = s.has("relu") ? 0 : std::numeric_limits<T>::min();
    if (op == "min") return binary([=](T a, T b) { return std::max(std::min(a, b), least); });
    return binary([=](T a, T b) { return std::max({a, b, least}); });
  }
  if (op == "mul" && s.has("hi")) return binary([](Wide a, Wide b) { return a * b >> BITS; });
  // A reader of a register takes only as many bits as its type has.
  if (op == "mul") return lanewise<T, T>(s, [](u64 a, u64 b) { return a * b; });
  if (op == "mad" && !s.has("hi"))
    return lanewise<T, T, u64>(s, [](u64 a, u64 b, u64 c) { return a * b + c; });
  if (op == "not") return lanewise<T>(s, [](u64 a) { return ~a; });
  if (op == "neg") return lanewise<T>(s, [](u64 a) { return -a; });
  if (op == "abs") return lanewise<T>(s, [](T a) { return a < 0 ? -u64(a) : a; });
  if (op == "popc") return lanewise<Unsigned>(s, [](Unsigned a) { return std::popcount(a); });
  if (op == "clz") return lanewise<Unsigned>(s, [](Unsigned a) { return std::countl_zero(a); });
  if (op == "shl") return lanewise<T, u32>(s, [](u64 a, u32 n) { return n < BITS ? a << n : 0; });
  if (op == "shr")
    return lanewise<T, u32>(s, [](T a, u32 n) { return T(n < BITS ? a >> n : a < 0 ? -1 : 0); });
  if (op == "bfe")
    return lanewise<T, u8, u8>(s, [](T a, u32 first, u32 count) {
      Wide from_first = Wide(a) >> std::min(first, +BITS);
      return count ? T(from_first << (128 - count) >> (128 - count)) : T(0);
    });
  if (op == "bfi")
    return lanewise<T, T, u8, u8>(s, [](u64 a, u64 b, u32 first, u32 count) {
      u64 field = ((Wide(1) << count) - 1) << first;
      return (a << first & field) | (b & ~field);
    });
  if (op == "setp" && s.parts.size() == 3) return compare<T>(s);
  return {};
}

Instruction convert(const Statement& s) {
  auto &to = s.parts[1], &from = s.parts[2];
  auto cast = [](const std::string& type) {
    return [spare = 64 - std::stoi(type.substr(1)), is_signed = type[0] == 's'](u64 a) -> u64 {
      return is_signed ? int64_t(a << spare) >> spare : a << spare >> spare;
    };
  };
  auto is_integer = [](auto& type) { return (type[0] == 's' || type[0] == 'u') && type != "sat"; };
  if (s.parts.size() != 3 || !is_integer(to) || !is_integer(from)) return {};
  return lanewise<u64>(s, [read = cast(from), write = cast(to)](u64 a) { return write(read(a)); });
}

}  // namespace

Instruction decode_integer(const Statement& s) {
  auto& op = s.parts[0];
  if (op == "mov" || (op == "cvta" && (s.has("param") || s.has("global")))) return move(s);
  if (op == "selp")
    return lanewise<u64, u64, bool>(s, [](u64 a, u64 b, bool c) { return c ? a : b; });
  if (op == "cvt") return convert(s);
  if (op == "prmt" && s.parts.size() == 2) return lanewise<u32, u32, u32>(s, permute);
  if (op == "shf")
    return lanewise<u32, u32, u32>(s,
                                   [left = s.has("l"), wraps = s.has("wrap")](u64 a, u64 b, u32 n) {
                                     n = wraps ? n & 31 : std::min(n, 32u);
                                     return left ? (b << 32 | a) << n >> 32 : (b << 32 | a) >> n;
                                   });
  bool is_predicate = s.type() == "pred";
  return with_type(is_predicate ? "b32" : s.type(), [&]<class T>(T) { return arithmetic<T>(s); });
}
