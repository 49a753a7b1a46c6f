// Included first, this builds the AMX product for a CPU without AMX, and lets a sanitizer see what
// a tile reads and writes. The instructions are written out from Intel's definitions.
#include <immintrin.h>

#include <cassert>
#include <cstdint>
#include <cstring>

struct Tile {
  uint8_t bytes[16][64];
};
inline thread_local Tile tiles[8];
inline thread_local bool is_configured;

inline Tile& tile_at(int n) { return assert(is_configured), tiles[n]; }

inline void emulated_configure(const uint8_t* shapes) {
  for (int n = 0; n < 8; n++) assert(shapes[16 + 2 * n] == 64 && shapes[48 + n] == 16);
  is_configured = shapes[0] == 1;
}

template <typename Left, typename Right>
void emulated_dot(Tile& onto, const Tile& a, const Tile& b) {
  uint32_t sums[16][16];
  std::memcpy(sums, &onto, sizeof sums);
  for (int m = 0; m < 16; m++) {
    for (int n = 0; n < 16; n++) {
      for (int k = 0; k < 64; k++) {
        sums[m][n] += Left(a.bytes[m][k]) * Right(b.bytes[k / 4][4 * n + k % 4]);
      }
    }
  }
  std::memcpy(&onto, sums, sizeof sums);
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbsud
#undef _tile_dpbusd
#undef _tile_dpbuud
#define __AMX_INT8__ 1
#define _tile_loadconfig emulated_configure
#define _tile_release() (is_configured = false)
#define _tile_zero(n) (tile_at(n) = {})
#define _tile_loadd(n, from, stride) (assert(stride == 64), std::memcpy(&tile_at(n), from, 1024))
#define _tile_stream_loadd _tile_loadd
#define _tile_stored(n, to, stride) (assert(stride == 64), std::memcpy(to, &tile_at(n), 1024))
#define _tile_dpbssd(c, a, b) emulated_dot<int8_t, int8_t>(tile_at(c), tile_at(a), tile_at(b))
#define _tile_dpbsud(c, a, b) emulated_dot<int8_t, uint8_t>(tile_at(c), tile_at(a), tile_at(b))
#define _tile_dpbusd(c, a, b) emulated_dot<uint8_t, int8_t>(tile_at(c), tile_at(a), tile_at(b))
#define _tile_dpbuud(c, a, b) emulated_dot<uint8_t, uint8_t>(tile_at(c), tile_at(a), tile_at(b))
