// This is AMX's micro-kernel. Up to 2 x 2 tiles of sums stay in registers, beside two tiles of rows
// and two of the panel. The panel stays in L1 and the rows stream from L2, which bounds the speed.
#include "gemm/cpu/isa/tile_registers.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {
namespace {

// Spreads the cache lines of a job's ranges evenly over its steps.
class TilePrefetcher {
 public:
  explicit TilePrefetcher(const PanelProduct& job) : range_(job.upcoming), end_(range_ + 3) {
    int lines = 0;
    for (const PrefetchRange& each : job.upcoming)
      lines += each.row_count * ceil_div(each.bytes, 64);
    lines_in_step_ =
        ceil_div(lines, ceil_div(job.row_count, 2 * kTileSide) * job.words / kTileSide);
  }

  FB_INLINE void step() {
    for (int lines = lines_in_step_; lines > 0; --lines, next_ += 64) {
      if (next_ >= row_end_ && !start_row()) return;
      __builtin_prefetch(next_, 0, 2);
    }
  }

 private:
  FB_INLINE bool start_row() {
    for (; range_ < end_; ++range_, row_ = 0) {
      if (row_ >= range_->row_count) continue;
      next_ = range_->rows[row_++];
      row_end_ = next_ + range_->bytes;
      return true;
    }
    return false;
  }

  const PrefetchRange *range_, *end_;
  const uint8_t *next_ = nullptr, *row_end_ = nullptr;
  int row_ = 0, lines_in_step_;
};

// Tiles 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the panel.
template <TileProduct kProduct, bool kTall, bool kWide>
FB_INLINE void multiply_square(const PanelProduct& job, int row, TilePrefetcher& prefetcher) {
  const Rows<int32_t> sums = job.sums.from(row);
#define FB_FOR_SUMS(visit)                      \
  visit(0, sums);                               \
  if (kWide) visit(1, sums.from(0, kTileSide)); \
  if (kTall) visit(2, sums.from(kTileSide));    \
  if (kTall && kWide) visit(3, sums.from(kTileSide, kTileSide))
#define FB_START(tile, at) job.accumulate ? load_tile<tile, true>(at) : clear_tile<tile>()
#define FB_STORE(tile, at) store_tile<tile>(at)
  FB_FOR_SUMS(FB_START);
  Rows<const int32_t> rows = job.rows.from(row), panel = job.panel;
  for (int left = job.words; left > 0; left -= kTileSide) {
    load_tile<4, true>(rows);
    load_tile<6>(panel);
    add_tile_product<kProduct, 0, 4, 6>();
    if (kWide) load_tile<7>(panel.from(0, kTileSide)), add_tile_product<kProduct, 1, 4, 7>();
    if (kTall) load_tile<5, true>(rows.from(kTileSide)), add_tile_product<kProduct, 2, 5, 6>();
    if (kTall && kWide) add_tile_product<kProduct, 3, 5, 7>();
    prefetcher.step();
    rows = rows.from(0, kTileSide), panel = panel.from(kTileSide);
  }
  FB_FOR_SUMS(FB_STORE);
#undef FB_STORE
#undef FB_START
#undef FB_FOR_SUMS
}

template <TileProduct kProduct, bool kWide>
void multiply_rows(const PanelProduct& job) {
  TilePrefetcher prefetcher(job);
  int row = 0;
  for (; row + kTileSide < job.row_count; row += 2 * kTileSide) {
    multiply_square<kProduct, true, kWide>(job, row, prefetcher);
  }
  if (row < job.row_count) multiply_square<kProduct, false, kWide>(job, row, prefetcher);
}

template <TileProduct kProduct>
void multiply_as(const PanelProduct& job) {
  (job.lanes > kTileSide ? multiply_rows<kProduct, true> : multiply_rows<kProduct, false>)(job);
}

// The sum of (row - y)(lane - z) is that of row * lane, less y times the lane's total, less z times
// the total of (row - y).
void subtract_zero_points(const PanelProduct& job) {
  const QuantParams &rows = job.row_params, &lanes = job.lane_params;
  const auto subtract = [&](const int32_t* by_row, const int32_t* by_lane) {
    for (int lane = 0; lane < job.lanes; lane += kLanes) {
      const Ints factors = load<Ints>(by_lane + lane);
      for (int row = 0; row < job.row_count; ++row) {
        int32_t* sums = job.sums[row] + lane;
        store(sums, load<Ints>(sums) - by_row[row] * factors);
      }
    }
  };
  if (rows.zeros) subtract(rows.zeros, lanes.totals);
  if (lanes.zeros) subtract(rows.totals, lanes.zeros);
}

// Returns one row's sums for a vector of lanes, without the tiles, and so with subnormal numbers.
Floats unflushed_sums(const PanelProduct& job, int row, int lane) {
  Floats even = job.accumulate ? load<Floats>(job.sums[row] + lane) : Floats{}, odd{};
  for (int word = 0; word < job.words; ++word) {
    const Ints x = Ints{} + job.rows[row][word], y = load<Ints>(job.panel[word] + lane);
    even = multiply_add(even, Floats(x << 16), Floats(y << 16));
    odd = multiply_add(odd, Floats(x & ~0xffff), Floats(y & ~0xffff));
  }
  return even + odd;
}

// Only a sum whose own row or lane has had a tiny number is replaced. Its bits then do not depend
// on which others share its job, and so not on the count of threads.
void multiply_with_tiny_numbers(const PanelProduct& job) {
  PanelProduct some = job;
  some.row_count = kTileSide;
  for (PrefetchRange& range : some.upcoming) range = {};
  for (int first = 0; first < job.row_count; first += kTileSide) {
    some.rows = job.rows.from(first), some.sums = job.sums.from(first);
    Floats kept[kTileSide][2 * kTileSide / kLanes];
    const auto for_each_tiny = [&](auto visit) {
      for (int row = 0; row < kTileSide; ++row) {
        for (int lane = 0; lane < job.lanes; lane += kLanes) {
          const Ints is_tiny =
              (load<Ints>(job.tiny_lanes + lane) | job.tiny_rows[first + row]) != 0;
          if (numeric::Lanes<Floats>::any(is_tiny)) visit(row, lane, is_tiny);
        }
      }
    };
    for_each_tiny([&](int row, int lane, Ints) {
      kept[row][lane / kLanes] = unflushed_sums(some, row, lane);
    });
    multiply_as<TileProduct::kBfloat16>(some);
    for_each_tiny([&](int row, int lane, Ints is_tiny) {
      int32_t* sums = some.sums[row] + lane;
      store(sums, is_tiny ? kept[row][lane / kLanes] : load<Floats>(sums));
    });
  }
}

void multiply(const PanelProduct& job) {
  if (job.arithmetic == Arithmetic::kBfloat16) {
    return (job.tiny_rows ? multiply_with_tiny_numbers : multiply_as<TileProduct::kBfloat16>)(job);
  }
  constexpr void (*kBySigns[2][2])(const PanelProduct&) = {
      {multiply_as<TileProduct::kUnsignedUnsigned>, multiply_as<TileProduct::kUnsignedSigned>},
      {multiply_as<TileProduct::kSignedUnsigned>, multiply_as<TileProduct::kSignedSigned>}};
  kBySigns[job.rows_are_signed][job.lanes_are_signed](job);
  subtract_zero_points(job);
}

}  // namespace

extern const TileLoops kTileLoops = {configure_tiles, multiply, release_tiles};

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
