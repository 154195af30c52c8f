// Arithmetic on floats, and conversions. The approximate instructions are exact here.
#include <algorithm>

#include "formats.h"

namespace {

float flushed(float a) { return std::fabs(a) < 0x1p-126f ? std::copysign(0.f, a) : a; }

float sum_rounded_up(float a, float b) {
  float sum = a + b, of_b = sum - a, error = (a - (sum - of_b)) + (b - of_b);
  return error > 0 ? std::nextafter(sum, INFINITY) : sum;
}

// Calls `make` with the operation, as a function of three operands of which it may ignore some.
template <class F>
Instruction with_operation(const Statement& s, F make) {
  auto& op = s.parts[0];
  if (op == "add" && s.has("rp"))
    return make([](float a, float b, float) { return sum_rounded_up(a, b); });
  if (s.has("rp") || s.has("rm") || s.has("rz") || s.has("sat")) return {};
  if (op == "add") return make([](float a, float b, float) { return a + b; });
  if (op == "sub") return make([](float a, float b, float) { return a - b; });
  if (op == "mul") return make([](float a, float b, float) { return a * b; });
  if (op == "div") return make([](float a, float b, float) { return a / b; });
  if (op == "fma") return make([](float a, float b, float c) { return std::fma(a, b, c); });
  if (op == "neg") return make([](float a, float, float) { return -a; });
  if (op == "abs") return make([](float a, float, float) { return std::fabs(a); });
  if (op == "min" || op == "max")
    return make(
        [sign = op == "max" ? 1.f : -1.f, keeps_nan = s.has("NaN")](float a, float b, float c) {
          auto larger = [&](float x, float y) {
            return std::isnan(keeps_nan ? y : x) || sign * y > sign * x ? y : x;
          };
          return larger(larger(a, b), c);
        });
  static const std::map<std::string, float (*)(float)> FUNCTIONS = {
      {"ex2", exp2f},
      {"lg2", log2f},
      {"tanh", tanhf},
      {"sqrt", sqrtf},
      {"sin", sinf},
      {"cos", cosf},
      {"rcp", [](float a) { return 1 / a; }},
      {"rsqrt", [](float a) { return 1 / sqrtf(a); }}};
  if (!FUNCTIONS.contains(op)) return {};
  return make([f = FUNCTIONS.at(op)](float a, float, float) { return f(a); });
}

Instruction arithmetic(Statement s) {
  bool is_mixed = s.has("f32") && s.type() != "f32";  // all but the last operand are 16-bit
  bool has_three = s.operands.size() == 4;
  while (s.operands.size() < 4) s.operands.push_back(s.operands.back());
  return with_operation(s, [&](auto f) -> Instruction {
    if (s.type() == "f32" && s.has("ftz"))
      return lanewise<float, float, float>(s, [f](float a, float b, float c) {
        return flushed(f(flushed(a), flushed(b), flushed(c)));
      });
    if (s.type() == "f32") return lanewise<float, float, float>(s, f);
    if (s.type() == "f32x2")
      return lanewise<u64, u64, u64>(s, [f](u64 a, u64 b, u64 c) {
        auto half = [&](int at) {
          return bits_of(f(as<float>(a >> at), as<float>(b >> at), as<float>(c >> at)));
        };
        return half(0) | half(32) << 32;
      });
    Format format = format_of(s.type());
    if (is_mixed)
      return lanewise<u32, u32, float>(s, [=](u32 a, u32 b, float c) {
        return f(widen(format, a), has_three ? widen(format, b) : c, c);
      });
    return lanewise<u32, u32, u32>(s, [=](u32 a, u32 b, u32 c) {
      auto half = [&](int at) -> u32 {
        return narrow(format,
                      f(widen(format, a >> at), widen(format, b >> at), widen(format, c >> at)));
      };
      return half(0) | half(16) << 16;
    });
  });
}

Instruction compare(const Statement& s) {
  auto name = s.parts[1], how = name.substr(0, 2);
  bool unordered = name == "nan" || (name.size() == 3 && name[2] == 'u'), any = name == "num";
  bool below = any || how == "lt" || how == "le" || how == "ne";
  bool above = any || how == "gt" || how == "ge" || how == "ne";
  bool equal = any || how == "eq" || how == "le" || how == "ge";
  auto test = [=](float a, float b) {
    return a < b ? below : a > b ? above : a == b ? equal : unordered;
  };
  if (s.operands.size() != 3) return {};
  if (s.type() == "f32") return lanewise<float, float>(s, test);
  return lanewise<u16, u16>(s, [=, format = format_of(s.type())](u16 a, u16 b) {
    return test(widen(format, a), widen(format, b));
  });
}

Instruction to_narrow(const Statement& s, const std::string& to) {
  Format format = format_of(to);
  float most = !s.has("satfinite") ? INFINITY : format == Format::BF16 ? 0x1.FEp127f : 65504.f;
  float least = s.has("relu") ? 0 : -most;
  auto one = [=](float a) -> u32 { return narrow(format, std::clamp(a, least, most)); };
  if (!s.has("rn")) return {};
  if (!to.ends_with("x2")) return lanewise<float>(s, one);
  return lanewise<float, float>(
      s, [=](float a, float b) { return one(a) << width_of(format) | one(b); });
}

Instruction convert(const Statement& s) {
  auto &to = s.parts[s.parts.size() - 2], &from = s.type();
  if (from == "f32" && (to == "f32" || to[0] == 's' || to[0] == 'u')) {
    auto whole = s.has("rzi") ? truncf : s.has("rmi") ? floorf : s.has("rpi") ? ceilf : rintf;
    if (!s.parts[1].ends_with("i")) return {};
    if (to == "f32") return lanewise<float>(s, whole);
    long double range = std::ldexp(1.L, std::stoi(to.substr(1))),
                least = to[0] == 's' ? -range / 2 : 0;
    return lanewise<float>(s, [=](float a) {
      return std::isnan(a)
                 ? 0
                 : u64(__int128(std::clamp<long double>(whole(a), least, least + range - 1)));
    });
  }
  if (from == "f32") return to_narrow(s, to);
  if (to == "f32" && from == "s16") return lanewise<int16_t>(s, [](float a) { return a; });
  if (to == "f32" && from == "u16") return lanewise<u16>(s, [](float a) { return a; });
  if (to == "f32" && from == "s32") return lanewise<int32_t>(s, [](float a) { return a; });
  if (to == "f32" && from == "u32") return lanewise<u32>(s, [](float a) { return a; });
  if (to == "f32" && from == "s64") return lanewise<int64_t>(s, [](float a) { return a; });
  Format format = format_of(from);
  if (to == "f32") return lanewise<u16>(s, [=](u16 a) { return widen(format, a); });
  return lanewise<u32>(s, [=, result = format_of(to)](u32 a) {
    auto one = [&](u32 bits) -> u32 { return narrow(result, widen(format, bits)); };
    return one(a) | one(a >> width_of(format)) << width_of(result);
  });
}

Instruction in_double(const Statement& s) {
  auto& op = s.parts[0];
  auto wide = [](u64 a) { return std::bit_cast<double>(a); };
  auto bits = [](double a) { return std::bit_cast<u64>(a); };
  if (op == "cvt" && s.type() == "f32") return lanewise<float>(s, bits);
  if (op == "cvt" && s.has("f32")) return lanewise<u64>(s, [=](u64 a) { return float(wide(a)); });
  if (op == "mul")
    return lanewise<u64, u64>(s, [=](u64 a, u64 b) { return bits(wide(a) * wide(b)); });
  if (op == "div")
    return lanewise<u64, u64>(s, [=](u64 a, u64 b) { return bits(wide(a) / wide(b)); });
  return {};
}

}  // namespace

Instruction decode_float(const Statement& s) {
  auto& op = s.parts[0];
  if (s.has("f64")) return in_double(s);
  if (op == "cvt") return convert(s);
  if (op == "copysign")
    return lanewise<float, float>(s, [](float a, float b) { return std::copysign(b, a); });
  if (op == "setp") return compare(s);
  return s.operands.size() < 2 ? Instruction{} : arithmetic(s);
}
