#pragma once

// A bfloat16 is held as its bits.
inline unsigned short __ushort_as_bfloat16(unsigned short bits) { return bits; }
inline unsigned short __bfloat16_as_ushort(unsigned short x) { return x; }
inline float __bfloat162float(unsigned short x) {
  return __builtin_bit_cast(float, unsigned(x) << 16);
}
inline unsigned short __float2bfloat16_rn(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
