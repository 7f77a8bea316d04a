// This is the panel kernel. The smaller operand is packed into panels, with its rows across the
// lanes. The larger is never packed: a block of its rows is copied or decoded a chunk at a time,
// into a buffer that stays in L2, and its words are broadcast from there. So a weight is held once,
// in its tensor's own packing, and nothing is prepared ahead.
//
// Each sum takes its products in rising order of k, whatever M, the blocks and the threads.
#include <algorithm>
#include <optional>
#include <vector>

#include "gemm/cpu/gemv.h"
#include "gemm/cpu/side.h"
#include "runtime/sharing.h"
#include "runtime/threads.h"

namespace fewbits::gemm::cpu {
namespace {

using runtime::Share, runtime::SharedTasks;

// These sizes suit one kind of micro-kernel.
struct Blocking {
  int tile_rows, vector_lanes, panel_lanes;
  // Blocks start on whole bytes of D, and where they can on whole tiles too.
  int fewest_rows, even_rows, most_rows;
};

// A block's sums and its rows' chunk take 200 KB each. AMX needs taller blocks, or it would wait
// for panels from L3, and its chips have 2 MB of L2.
constexpr int kMostVectorRows = 96, kMostTileRows = 256;
Blocking blocking_of(const Product& product) {
  if (product.choice.takes_tiles) {
    return {kTileSide, kTileSide, 2 * kTileSide, kTileSide, 2 * kTileSide, kMostTileRows};
  }
  return {kTileRows, product.kernels.lanes, product.kernels.panel_lanes, 8, 24, kMostVectorRows};
}

constexpr int kFewestRowsOfThread = 48;
constexpr int kMostBlockLanes = kMostBlockColumns;
// Sums are written this many lanes at a time, which is a cache line of the narrowest results.
constexpr int kWrittenLanes = 64;
// Up to this size each thread packs its own panels: on Ice Lake, reading them from another core's
// cache takes longer than packing them.
constexpr int64_t kMostPrivateBytes = 320 << 10, kMostPrivateTileBytes = 1100 << 10;
// Waking the other threads takes as long as this many multiplies of a vector.
constexpr int64_t kWorthThreads = 1 << 14;

thread_local Scratch panel_scratch, lane_param_scratch;

// A thread holds AMX's registers for as long as this lives.
class TileScope {
 public:
  explicit TileScope(const TileLoops* tiles) : tiles_(tiles) {
    if (tiles_) tiles_->configure();
  }
  TileScope(const TileScope&) = delete;
  ~TileScope() {
    if (tiles_) tiles_->release();
  }

 private:
  const TileLoops* tiles_;
};

// Marks the rows or the lanes of a block that have had a tiny number in any chunk so far.
class TinyMarks {
 public:
  // Adds the marks of `count` from `first` on, and returns whether any of those is marked now.
  bool add(const int32_t* found, int first, int count, bool starts) {
    int32_t any = 0, *own = marks + first;
    for (int i = 0; i < count; ++i) any |= own[i] = found[i] | (starts ? 0 : own[i]);
    return any != 0;
  }

  int32_t marks[std::max(kMostBlockLanes, kMostTileRows)];
};

class PanelKernel {
 public:
  // With `packs_a`, `rest` may hold later rows of A. They are multiplied by each block of B while
  // it is in cache.
  PanelKernel(const Product& product, const Part& part, bool packs_a, const Gemv* rest)
      : product_(product),
        rest_(rest),
        kernels_(product.kernels),
        tiles_(product.choice.takes_tiles ? kernels_.tiles : nullptr),
        sizes_(blocking_of(product)),
        batch_(part.batch),
        packs_a_(packs_a),
        chunks_(kernels_, product.choice, product.k, packs_a),
        rows_(product, part, chunks_, !packs_a, false),
        lanes_(product, part, chunks_, packs_a, true),
        chunk_count_(chunks_.count()),
        // A panel's chunk is written in whole squares.
        chunk_pitch_(round_up(chunks_.words(0), kSpareWords)),
        panel_words_((chunk_count_ - 1) * chunk_pitch_ +
                     round_up(chunks_.words(chunk_count_ - 1), kSpareWords)) {}

  // The packed operand is taken in slabs, to bound the memory.
  void run(int threads) {
    const int64_t slabs = ceil_div(4 * panel_words_ * lanes_.count, Scratch::kKeptBytes);
    const int64_t most = round_up(ceil_div(lanes_.count, slabs), sizes_.panel_lanes);
    const int64_t vectors = ceil_div(std::min<int64_t>(most, lanes_.count), kernels_.lanes);
    for (int64_t first = 0; first < lanes_.count; first += most) {
      slab_first_ = static_cast<int32_t>(lanes_.first + first);
      slab_lanes_ = static_cast<int>(std::min(most, lanes_.count - first));
      multiply_slab(vectors * panel_words_ > kWorthThreads / rows_.count ? threads : 1);
    }
  }

 private:
  // These are the slab's lanes from `first_lane` on, in the memory of the thread that reserved
  // them.
  struct Panels {
    int32_t* words;
    QuantParams params;
    int first_lane;
  };

  Panels reserve_panels(int first_lane, int lanes) const {
    const int64_t padded = round_up(lanes, sizes_.vector_lanes);
    const int64_t count = padded * ceil_div(int64_t{product_.k}, chunks_.segment);
    return {panel_scratch.reserve<int32_t>(padded * panel_words_),
            lanes_.params_in(lane_param_scratch, count, padded), first_lane};
  }

  static void release_panels() {
    panel_scratch.release_if_large();
    lane_param_scratch.release_if_large();
  }

  int width_of_panel(int lane) const {
    return std::min(sizes_.panel_lanes, round_up(slab_lanes_ - lane, sizes_.vector_lanes));
  }

  int32_t* panel_at(const Panels& panels, int lane, int64_t chunk) const {
    return panels.words + (lane - panels.first_lane) * panel_words_ +
           chunk * chunk_pitch_ * width_of_panel(lane);
  }

  QuantParams lane_params_at(const Panels& panels, int lane, int64_t chunk) const {
    const QuantParams& all = panels.params;
    if (!all.totals) return {};
    const int64_t at =
        chunk * (chunks_.columns / chunks_.segment) * all.pitch + lane - panels.first_lane;
    return {all.zeros ? all.zeros + at : nullptr, all.totals + at, all.scales + at, all.pitch};
  }

  int lanes_of_panel(int lane) const { return std::min(sizes_.panel_lanes, slab_lanes_ - lane); }

  void pack(const Panels& panels, int lane, int64_t chunk) const {
    const int width = width_of_panel(lane);
    const auto [words, params] =
        lanes_.fetch(slab_first_ + lane, lanes_of_panel(lane), width, chunk, rows_);
    kernels_.transpose(words, width, chunks_.words(chunk), {panel_at(panels, lane, chunk), width});
    const QuantParams to = lane_params_at(panels, lane, chunk);
    const auto transpose = [&, segments = params.pitch](const auto* from, auto* into) {
      for (int segment = 0; segment < segments; ++segment) {
        for (int i = 0; i < width; ++i) into[segment * to.pitch + i] = from[i * segments + segment];
      }
    };
    if (lanes_.has_zeros) transpose(params.zeros, to.zeros);
    if (lanes_.needs_totals(rows_)) transpose(params.totals, to.totals);
    if (chunks_.arithmetic == Arithmetic::kScaled) transpose(params.scales, to.scales);
  }

  struct Block {
    int32_t first_row;
    int rows, lane, lanes;
  };

  // Returns whether threads should divide the lanes among them. Each then fetches all the rows and
  // cannot help another, but it packs only its own panels, and its blocks are not thin.
  bool has_few_rows(int threads) const {
    return rows_.count <
           std::clamp(slab_lanes_, kFewestRowsOfThread * threads, 4 * kMostVectorRows * threads);
  }

  int width_of_blocks(int threads) const {
    const int panel = sizes_.panel_lanes;
    int across = ceil_div(slab_lanes_, kMostBlockLanes);
    if (has_few_rows(threads) && threads * panel <= slab_lanes_) {
      across = round_up(across, threads);
    }
    while (threads > 1 && int64_t{rows_.count} * across < kFewestRowsOfThread * threads &&
           2 * across * panel <= slab_lanes_) {
      across *= 2;
    }
    return round_up(ceil_div(slab_lanes_, across), panel);
  }

  // Each column of blocks has a team of threads, each with a share of its rows.
  void multiply_slab(int threads) const {
    const int width = width_of_blocks(threads), columns = ceil_div(slab_lanes_, width);
    const bool is_few = has_few_rows(threads);
    const int team = is_few && columns % threads == 0   ? 1
                     : is_few && threads % columns == 0 ? threads / columns
                                                        : threads;
    const int unit = team == 1                               ? sizes_.most_rows
                     : rows_.count >= team * kMostVectorRows ? sizes_.even_rows
                                                             : sizes_.fewest_rows;
    const int64_t height = round_up(ceil_div(int64_t{rows_.count}, team), unit);
    std::vector<Share> shares(columns * team);
    for (size_t i = 0; i < shares.size(); ++i) {
      const int64_t first = i % team * height, end = std::min<int64_t>(first + height, rows_.count);
      shares[i].assign(first, end, std::max(unit, sizes_.even_rows), sizes_.most_rows);
    }

    const bool is_private = team == 1 || 4 * panel_words_ * width <=
                                             (tiles_ ? kMostPrivateTileBytes : kMostPrivateBytes);
    const Panels common = is_private ? Panels{} : reserve_panels(0, slab_lanes_);
    const int panel = sizes_.panel_lanes;
    SharedTasks packing(is_private ? 0 : ceil_div(slab_lanes_, panel) * chunk_count_);
    runtime::parallel_for(threads, shares.size(), [&](int64_t index, int) {
      packing.help([&](int64_t task) {
        pack(common, static_cast<int>(task / chunk_count_) * panel, task % chunk_count_);
      });
      const int lane = static_cast<int>(index / team) * width;
      const int lanes = std::min(width, slab_lanes_ - lane);
      const Panels panels = is_private ? reserve_panels(lane, lanes) : common;
      const auto block_of = [&](Share::Piece piece) {
        return Block{static_cast<int32_t>(rows_.first + piece.first), piece.count, lane, lanes};
      };
      ColumnOperands epilogue;
      bool packs = is_private;
      for (int turn = 0; turn < team; ++turn) {
        Share& share = shares[index / team * team + (index + turn) % team];
        for (Block block; (block = block_of(share.take())).rows > 0; packs = false) {
          multiply_block(block, block_of(share.peek()), panels, packs, epilogue);
          if (rest_ && slab_first_ + lane == lanes_.first)
            rest_->multiply_columns(block.first_row, block.rows);
        }
      }
      if (is_private) release_panels();
    });
    release_panels();
  }

  // Sums are written as soon as they are complete, while they and D are still in cache. With
  // `packs`, each panel is packed just before its use, from memory that was prefetched during the
  // one before.
  void multiply_block(const Block& block, const Block& next, const Panels& panels, bool packs,
                      ColumnOperands& epilogue) const {
    thread_local Scratch sum_scratch, wide_scratch;
    const TileScope scope(tiles_);
    const bool is_wide = product_.choice.is_wide;
    const int panel = sizes_.panel_lanes;
    PanelProduct job{};
    job.arithmetic = chunks_.arithmetic;
    job.row_count = round_up(block.rows, sizes_.tile_rows);
    job.rows_are_signed = rows_.form.is_signed, job.lanes_are_signed = lanes_.form.is_signed;
    job.segment_words = chunks_.segment / chunks_.per_word;
    job.row_zeros_are_equal = rows_.source.zero_points.rows_are_equal();
    job.lane_zeros_are_equal = lanes_.source.zero_points.rows_are_equal();
    const int height = round_up(job.row_count, kSpareWords);
    const int size = height * round_up(block.lanes, kWrittenLanes);
    int32_t* const sums = sum_scratch.reserve<int32_t>(size);
    int64_t* const wide_sums = wide_scratch.reserve<int64_t>(is_wide ? size : 0);
    std::fill_n(wide_sums, is_wide ? size : 0, 0);
    const Window results = results_of(block, 0, block.lanes);
    if (results.first_column != epilogue.first_column)
      product_.writer.read_column_operands(results, epilogue);
    const bool finds_tiny = job.arithmetic == Arithmetic::kBfloat16;
    TinyMarks tiny_rows, tiny_lanes;
    for (int64_t chunk = 0; chunk < chunk_count_; ++chunk) {
      const bool is_last = chunk + 1 == chunk_count_;
      if (!chunks_.has_earlier_rows(chunk)) {
        const auto rows = rows_.fetch(block.first_row, block.rows, job.row_count, chunk, lanes_);
        job.rows = rows.words, job.row_params = rows.params;
      }
      const bool has_tiny_row =
          finds_tiny && tiny_rows.add(job.row_params.totals, 0, job.row_count, chunk == 0);
      const Window next_rows = is_last ? rows_.window(next.first_row, next.rows, 0)
                                       : rows_.window(block.first_row, block.rows, chunk + 1);
      const PrefetchRange upcoming_rows =
          next_rows.rows > 0 ? rows_.source.upcoming(next_rows) : PrefetchRange{};
      job.words = chunks_.words(chunk);
      job.accumulate = chunk > 0 && !is_wide;
      for (int first = 0; first < block.lanes; first += kWrittenLanes) {
        const int end = std::min(first + kWrittenLanes, block.lanes);
        const int pitch = round_up(end - first, sizes_.vector_lanes);
        const bool keeps_sums = chunk_count_ > 1 && !is_wide;
        const Rows<int32_t> group{sums + (keeps_sums ? first : 0) * height, pitch};
        const Window written = results_of(block, first, pitch);
        const bool is_one_job = is_last && !is_wide && !packs_a_ && panel == kWrittenLanes;
        bool is_written = false;
        for (int lane = first; lane < end; lane += panel) {
          const int at = block.lane + lane;
          if (packs) pack(panels, at, chunk);
          job.lanes = width_of_panel(at);
          job.panel = {panel_at(panels, at, chunk), job.lanes};
          job.lane_params = lane_params_at(panels, at, chunk);
          job.sums = group.from(0, lane - first);
          const bool has_tiny_lane =
              finds_tiny && tiny_lanes.add(job.lane_params.totals, lane, job.lanes, chunk == 0);
          job.tiny_rows = has_tiny_row || has_tiny_lane ? tiny_rows.marks : nullptr;
          job.tiny_lanes = tiny_lanes.marks + lane;
          aim_prefetches(job, block, panels, packs, lane, chunk, upcoming_rows);
          if (is_last && lane + panel >= end) job.upcoming[1] = product_.writer.upcoming(written);
          is_written = is_one_job && product_.writer.multiply_and_write(job, written, epilogue);
          if (!is_written) multiply(job);
        }
        if (is_wide) {
          const Rows<int64_t> wide{wide_sums + first * height, pitch};
          kernels_.add_to_wide(group.data, block.rows * pitch, chunks_.shift(chunk), wide.data);
          if (is_last) write_wide(written, wide, epilogue);
        } else if (is_last && !is_written) {
          write(written, group, epilogue);
        }
      }
    }
  }

  void multiply(const PanelProduct& job) const {
    (tiles_                                 ? tiles_->multiply
     : job.arithmetic == Arithmetic::kFloat ? kernels_.multiply_floats
                                            : kernels_.multiply_integers)(job);
  }

  // A job prefetches the next panel, or what that is packed from. A block's last job prefetches the
  // next rows instead. One job of AMX is too short for that, so there each takes a share of them.
  void aim_prefetches(PanelProduct& job, const Block& block, const Panels& panels, bool packs,
                      int lane, int64_t chunk, const PrefetchRange& rows) const {
    const int panel = sizes_.panel_lanes;
    const bool wraps = lane + panel >= block.lanes;
    const int next_lane = block.lane + (wraps ? 0 : lane + panel);
    const int64_t next_chunk = (chunk + wraps) % chunk_count_;
    const PrefetchRange next = !packs ? upcoming_panel(panels, next_lane, next_chunk, job.row_count)
                               : next_chunk == chunk + wraps
                                   ? upcoming_source(next_lane, next_chunk)
                                   : PrefetchRange{};
    const bool takes_rows = wraps && !tiles_;
    job.upcoming[0] = takes_rows ? rows : next;
    job.upcoming[1] = takes_rows && packs ? next : PrefetchRange{};
    if (!tiles_) return;
    const int count = ceil_div(block.lanes, panel), index = lane / panel;
    const int first = rows.row_count * index / count, end = rows.row_count * (index + 1) / count;
    job.upcoming[2] = {rows.rows.from(first), end - first, rows.bytes};
  }

  // Without this prefetch, the first tile would wait for the whole panel to come from L3 or beyond.
  PrefetchRange upcoming_panel(const Panels& panels, int lane, int64_t chunk, int rows) const {
    if (4 * panel_words_ * slab_lanes_ <= kMostPrivateBytes) return {};
    const int bytes = ceil_div(4 * chunks_.words(chunk) * width_of_panel(lane), rows);
    return {{reinterpret_cast<const uint8_t*>(panel_at(panels, lane, chunk)), bytes}, rows, bytes};
  }

  PrefetchRange upcoming_source(int lane, int64_t chunk) const {
    return lanes_.source.upcoming(lanes_.window(slab_first_ + lane, lanes_of_panel(lane), chunk));
  }

  // Returns the window of D that these lanes' sums go to.
  Window results_of(const Block& block, int lane, int width) const {
    const int32_t first = slab_first_ + block.lane + lane;
    const int lanes = std::min(width, block.lanes - lane);
    return packs_a_ ? Window{batch_, first, lanes, block.first_row, block.rows}
                    : Window{batch_, block.first_row, block.rows, first, lanes};
  }

  void write(const Window& results, Rows<int32_t> sums, const ColumnOperands& epilogue) const {
    if (!packs_a_) return product_.writer.write(results, sums, epilogue);
    thread_local Scratch scratch;
    const auto transposed =
        scratch.reserve_rows<int32_t>(kWrittenLanes, round_up(results.columns, kSpareWords));
    kernels_.transpose(sums, results.columns, results.rows, transposed);
    product_.writer.write(results, transposed, epilogue);
  }

  void write_wide(const Window& results, Rows<int64_t> sums, const ColumnOperands& epilogue) const {
    thread_local Scratch wide_scratch, scratch;
    const int pitch = round_up(results.columns, kSpareWords);
    if (packs_a_) {
      const auto transposed = wide_scratch.reserve_rows<int64_t>(results.rows, pitch);
      for (int i = 0; i < results.rows; ++i) {
        for (int j = 0; j < results.columns; ++j) transposed[i][j] = sums[j][i];
      }
      sums = transposed;
    }
    product_.writer.write_wide(results, sums, scratch.reserve_rows<int32_t>(results.rows, pitch),
                               epilogue);
  }

  const Product& product_;
  const Gemv* const rest_;
  const Kernels& kernels_;
  const TileLoops* const tiles_;  // It is null unless they are used.
  const Blocking sizes_;
  const BatchIndex batch_;
  const bool packs_a_;
  const Chunks chunks_;
  const Side rows_, lanes_;
  const int64_t chunk_count_, chunk_pitch_, panel_words_;

  int32_t slab_first_ = 0;
  int slab_lanes_ = 0;
};

// Costs count packed words. With A across the lanes the sums need transposing, which costs half as
// much, and a row that only fills a vector or a tile costs an eighth of packing B.
bool should_pack_a(const Product& product, int rows) {
  const Blocking sizes = blocking_of(product);
  const double words =
      1.0 * product.k / Chunks::integers_per_word(product.kernels, product.choice.arithmetic);
  const double m = rows, n = product.n;
  // Under a block of rows, the multiplies are too few to hide the reading of B's next panel.
  const int64_t idle_rows = rows < kMostVectorRows ? 0
                                                   : round_up(int64_t{rows}, sizes.vector_lanes) -
                                                         round_up(int64_t{rows}, sizes.tile_rows);
  return m * (words + n / 2) + idle_rows * n * words / 8 < n * words;
}

}  // namespace

void multiply_panels(const Product& product, const Part& part, int threads) {
  // The 49th pixel of a 7 x 7 image would have a whole vector of a panel to itself. Integer sums
  // are the same in the GEMV kernel.
  const int rows = part.end_row - part.first_row, lanes = greater(product.kernels.lanes, 8);
  const bool has_lone_row = rows % lanes == 1 && rows < 8 * lanes && product.choice.gemv_rows > 0 &&
                            product.choice.arithmetic == Arithmetic::kInteger &&
                            !product.choice.takes_tiles;
  const bool packs_a = should_pack_a(product, rows - has_lone_row);
  Part most = part, last = part;
  std::optional<Gemv> rest;
  if (packs_a && has_lone_row) {
    last.first_row = --most.end_row;
    rest.emplace(product, last);
  }
  PanelKernel(product, most, packs_a, rest ? &*rest : nullptr).run(threads);
}

}  // namespace fewbits::gemm::cpu
