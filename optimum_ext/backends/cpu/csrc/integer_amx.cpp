// Integer products on Intel's matrix unit. One instruction gives a block's sums for 16 rows and a strip, which then go
// through memory to be scaled. The unit works a few blocks ahead of that scaling, so that neither waits for the other.
#include "blockwise.h"

#if defined(__AMX_INT8__)
namespace oe {
namespace {

constexpr int kWords = 16;  // of a row in a block
constexpr int kLead = 3;    // blocks that have been started before the one that is being scaled

// Starts block `index` in one register of sums, and stores the block before it from another.
OE_INLINE void turn(uint64_t index, const float* left, const uint8_t* right, Ints (&sums)[4][kAmxRows]) {
#define OE_TURN(started, a, b, stored)  \
  if (right) {                          \
    _tile_zero(started);                \
    _tile_loadd(a, left, sizeof(Vec));  \
    _tile_loadd(b, right, sizeof(Vec)); \
    _tile_dpbsud(started, a, b);        \
  }                                     \
  if (index > 0) _tile_stored(stored, sums[stored], sizeof(Vec))
  switch (index % 4) {  // the instructions name their registers
    case 0:
      OE_TURN(0, 4, 6, 3);
      break;
    case 1:
      OE_TURN(1, 5, 7, 0);
      break;
    case 2:
      OE_TURN(2, 4, 6, 1);
      break;
    case 3:
      OE_TURN(3, 5, 7, 2);
      break;
  }
#undef OE_TURN
}

// Rows past the tile's last are computed from whatever follows it, and dropped.
template <int Rows>
__attribute__((noinline)) void multiply_rows(const BlockTile& tile, Vec* __restrict results) {
  Amx::shape({Rows, Rows, Rows, Rows, Rows, Rows, kAmxRows, kAmxRows});
  const Head head = tile.head;
  FetchNext<kStrips> fetch(tile, kStrips * tile.blocks);
  const int64_t blocks = tile.blocks, pitch = tile.rows;
  Ints sums[4][kAmxRows];
  int64_t started = 0;
  const auto advance = [&]() __attribute__((always_inline)) {
    const int64_t s = started >= blocks, b = started - s * blocks;
    const uint8_t* right = b < blocks ? tile.sources[s] + tile.offsets[b] : nullptr;
    turn(started++, tile.staged + b * pitch * kWords, right, sums);
  };
  _Pragma("GCC unroll 1") for (int i = 0; i < kLead; ++i) advance();
  _Pragma("GCC unroll 1") for (int s = 0; s < kStrips; ++s) {
    Vec totals[Rows] = {};
    const BlockScale* rows = tile.scales(kWords);
    for (int64_t b = 0; b < blocks; ++b, rows += pitch) {
      advance();
      fetch.step();
      const Ints* block = sums[(started - 1 - kLead) & 3];
      const Vec scales = head.scales(tile.strips[s] + tile.heads[b]),
                zeros = head.zeros(tile.strips[s] + tile.heads[b]);
      OE_UNROLL for (int r = 0; r < Rows; ++r) totals[r] = add_block(totals[r], block[r], scales, zeros, rows[r]);
    }
    OE_UNROLL for (int r = 0; r < Rows; ++r) results[r * kStrips + s] = totals[r];
  }
}

}  // namespace

void multiply_on_amx(const BlockTile& tile, Vec* results) {
  with_constant<kAmxRows / 4>(ceil_div(tile.rows, 4), [&](auto fours) { multiply_rows<4 * fours>(tile, results); });
}

}  // namespace oe
#endif
