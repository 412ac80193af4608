// Reading a position or a slot, of any integer dtype.
#pragma once

#include "call.h"

namespace qknorm {
namespace {

template <class Signed, class Unsigned>
inline int64_t read_as(const char* at, bool is_signed) {
  Unsigned bits;
  __builtin_memcpy(&bits, at, sizeof bits);
  return is_signed ? int64_t(Signed(bits)) : int64_t(bits);
}

// A uint64 of 2^63 or more comes back negative.
inline int64_t read_integer(const Array& array, const char* at) {
  const bool is_signed = array.dtype == DType::signed_int;
  if (array.item_size == 8) return read_as<std::int64_t, std::uint64_t>(at, is_signed);
  if (array.item_size == 4) return read_as<std::int32_t, std::uint32_t>(at, is_signed);
  if (array.item_size == 2) return read_as<std::int16_t, std::uint16_t>(at, is_signed);
  return read_as<std::int8_t, std::uint8_t>(at, is_signed);
}

}  // namespace
}  // namespace qknorm
