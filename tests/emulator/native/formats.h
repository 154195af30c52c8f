// The narrow float types.
#pragma once
#include <cmath>

#include "machine.h"

enum class Format { F16, BF16, E4M3 };

inline Format format_of(const std::string& type) {
  if (type.starts_with("f16")) return Format::F16;
  if (type.starts_with("bf16")) return Format::BF16;
  if (type.starts_with("e4m3")) return Format::E4M3;
  throw Fault("not emulated: the type " + type);
}

constexpr int width_of(Format format) { return format == Format::E4M3 ? 8 : 16; }

// Gives `action` the format as a constant, for a loop that must be fast.
template <class F>
void with_format(Format format, F action) {
  if (format == Format::BF16)
    action(std::integral_constant<Format, Format::BF16>());
  else if (format == Format::F16)
    action(std::integral_constant<Format, Format::F16>());
  else
    action(std::integral_constant<Format, Format::E4M3>());
}

inline float widen(Format format, u16 bits) {
  if (format == Format::BF16) return as<float>(u32(bits) << 16);
  if (format == Format::F16) return std::bit_cast<_Float16>(bits);
  if ((bits & 0x7F) == 0x7F) return NAN;
  return 256 * float(std::bit_cast<_Float16>(u16((bits & 0x80) << 8 | (bits & 0x7F) << 7)));
}

// To nearest. e4m3 saturates.
inline u16 narrow(Format format, float value) {
  if (std::isnan(value)) return format == Format::E4M3 ? 0x7F : 0x7FFF;
  u32 bits = bits_of(value);
  if (format == Format::BF16) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  if (format == Format::F16) return std::bit_cast<u16>(_Float16(value));
  float size = std::fmin(std::fabs(value), 448.f);
  int exponent = std::max(size > 0 ? std::ilogb(size) : -6, -6);
  return (bits >> 24 & 0x80) |
         (8 * (exponent + 6) + int(std::rint(std::ldexp(size, 3 - exponent))));
}
