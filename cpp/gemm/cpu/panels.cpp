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
#include "gemm/cpu/strassen.h"
#include "runtime/sharing.h"
#include "runtime/threads.h"

namespace fewbits::gemm::cpu {
namespace {

using runtime::Share, runtime::SharedTasks;

// A block's sums and its rows' chunk take 200 KB each.
constexpr int kMostBlockRows = 96;
// Blocks start on whole bytes of D, and where they can on whole tiles too.
constexpr int kFewestBlockRows = 8, kEvenBlockRows = 24, kFewestRowsOfThread = 48;
constexpr int kMostBlockLanes = kMostBlockColumns;
// Sums are written this many lanes at a time, which is a cache line of the narrowest results.
constexpr int kWrittenLanes = 64;
// A block needs this many lanes to repay Strassen's additions on its rows.
constexpr int kWorthStrassen = 256;
// Up to this size each thread packs its own panels: on Ice Lake, reading them from another core's
// cache takes longer than packing them.
constexpr int64_t kMostPrivateBytes = 320 << 10;
// Waking the other threads takes as long as this many multiplies of a vector.
constexpr int64_t kWorthThreads = 1 << 14;

thread_local Scratch panel_scratch, lane_param_scratch;

struct Side {
  const Source& source;
  int32_t first, count;
  IntegerForm form;
  bool has_zeros;
};

class PanelKernel {
 public:
  // With `packs_a`, `rest` may hold later rows of A. They are multiplied by each block of B while
  // it is in cache.
  PanelKernel(const Product& product, const Part& part, bool packs_a, const Gemv* rest)
      : product_(product),
        rest_(rest),
        kernels_(product.kernels),
        batch_(part.batch),
        arithmetic_(product.choice.arithmetic),
        packs_a_(packs_a),
        rows_(side(part, !packs_a, false)),
        lanes_(side(part, packs_a, true)),
        per_word_(arithmetic_ == Arithmetic::kFloat ? 1 : kernels_.integers_per_word),
        segment_(arithmetic_ == Arithmetic::kScaled ? product.choice.segment
                                                    : kChunkWords * per_word_),
        chunk_(kChunkWords * per_word_ / segment_ * segment_),
        chunks_(ceil_div(int64_t{product.k}, chunk_)),
        // A panel's chunk is written in whole squares.
        chunk_pitch_(round_up(chunk_ / per_word_, kSpareWords)),
        panel_words_((chunks_ - 1) * chunk_pitch_ + round_up(words_of(chunks_ - 1), kSpareWords)) {}

  // The packed operand is taken in slabs, to bound the memory.
  void run(int threads) {
    const int64_t slabs = ceil_div(4 * panel_words_ * lanes_.count, Scratch::kKeptBytes);
    const int64_t most = round_up(ceil_div(lanes_.count, slabs), kernels_.panel_lanes);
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
    const int64_t padded = round_up(lanes, kernels_.lanes);
    const int64_t count = padded * ceil_div(int64_t{product_.k}, segment_);
    return {panel_scratch.reserve<int32_t>(padded * panel_words_),
            params_in(lane_param_scratch, count, padded, lanes_), first_lane};
  }

  static void release_panels() {
    panel_scratch.release_if_large();
    lane_param_scratch.release_if_large();
  }

  Side side(const Part& part, bool is_a, bool for_panel) const {
    const Source& source = is_a ? product_.a : product_.b;
    const IntegerForm form = for_panel
                                 ? source.form_against((is_a ? product_.b : product_.a).own_form())
                                 : source.own_form();
    Side side{source, is_a ? part.first_row : 0, is_a ? part.end_row - part.first_row : product_.n,
              form, arithmetic_ != Arithmetic::kFloat && source.has_zeros(form)};
    if (side.has_zeros && source.has_one_zero()) {
      const int zero = source.only_zero(batch_, form);
      if (kernels_.integers_per_word == 2) side.form.offset = static_cast<int16_t>(zero);
      side.has_zeros = zero != side.form.offset;
    }
    return side;
  }

  int depth_of(int64_t chunk) const {
    return static_cast<int>(std::min<int64_t>(chunk_, product_.k - chunk * chunk_));
  }
  int words_of(int64_t chunk) const { return ceil_div(depth_of(chunk), per_word_); }

  Window window_of(int32_t first_row, int rows, int64_t chunk) const {
    return {batch_, first_row, rows, static_cast<int32_t>(chunk * chunk_), depth_of(chunk)};
  }

  int width_of_panel(int lane) const {
    return std::min(kernels_.panel_lanes, round_up(slab_lanes_ - lane, kernels_.lanes));
  }

  int32_t* panel_at(const Panels& panels, int lane, int64_t chunk) const {
    return panels.words + (lane - panels.first_lane) * panel_words_ +
           chunk * chunk_pitch_ * width_of_panel(lane);
  }

  QuantParams params_in(Scratch& scratch, int64_t count, int64_t pitch, const Side& side) const {
    if (arithmetic_ == Arithmetic::kFloat) return {};
    count += kSpareWords;
    int32_t* memory = scratch.reserve<int32_t>(3 * count);
    return {side.has_zeros ? memory : nullptr, memory + count,
            reinterpret_cast<float*>(memory + 2 * count), pitch};
  }

  struct Fetched {
    Rows<const int32_t> words;
    QuantParams params;
  };

  // Returns a window's words and quantization parameters, with rows of zeros up to `padded_rows`.
  Fetched fetch(const Side& side, const Window& window, int padded_rows) const {
    thread_local Scratch word_scratches[2], param_scratches[2];
    const bool is_panel = &side == &lanes_;
    Scratch &word_scratch = word_scratches[is_panel], &param_scratch = param_scratches[is_panel];
    const int segments = ceil_div(window.columns, segment_),
              count = ceil_div(window.columns, per_word_);
    const QuantParams params = params_in(param_scratch, padded_rows * segments, segments, side);
    Rows<const int32_t> words{};
    // A transposition reads whole squares.
    if (window.rows == padded_rows && (!is_panel || count % kernels_.lanes == 0)) {
      words = side.source.in_place(window, arithmetic_, side.form);
    }
    if (!words.data) {
      const auto copy = word_scratch.reserve_rows<int32_t>(kMostBlockRows, kRowPitch);
      arithmetic_ == Arithmetic::kFloat ? side.source.floats(window, view_as<float>(copy))
                                        : side.source.integers(window, side.form, copy);
      for (int row = window.rows; row < padded_rows; ++row) std::fill_n(copy[row], count, 0);
      words = copy;
    }
    if (side.has_zeros) side.source.zeros(window, side.form, segment_, params.zeros);
    if (arithmetic_ == Arithmetic::kScaled) {
      side.source.steps(window, segment_, params.scales);
      std::fill(params.scales + window.rows * segments, params.scales + padded_rows * segments,
                0.0f);
    }
    if ((is_panel ? rows_ : lanes_).has_zeros) {
      kernels_.add_up(side.form.is_signed, words, window.rows, count, segment_ / per_word_,
                      {params.totals, segments});
      for (int segment = 0; !is_panel && side.has_zeros && segment < segments; ++segment) {
        const int length = std::min(segment_, window.columns - segment * segment_);
        for (int i = segment; i < window.rows * segments; i += segments) {
          params.totals[i] -= length * params.zeros[i];
        }
      }
    }
    return {words, params};
  }

  QuantParams lane_params_at(const Panels& panels, int lane, int64_t chunk) const {
    if (arithmetic_ == Arithmetic::kFloat) return {};
    const QuantParams& all = panels.params;
    const int64_t at = chunk * (chunk_ / segment_) * all.pitch + lane - panels.first_lane;
    return {all.zeros ? all.zeros + at : nullptr, all.totals + at, all.scales + at, all.pitch};
  }

  Window window_of_panel(int lane, int64_t chunk) const {
    return window_of(slab_first_ + lane, std::min(kernels_.panel_lanes, slab_lanes_ - lane), chunk);
  }

  void pack(const Panels& panels, int lane, int64_t chunk) const {
    const int width = width_of_panel(lane);
    const auto [words, params] = fetch(lanes_, window_of_panel(lane, chunk), width);
    kernels_.transpose(words, width, words_of(chunk), {panel_at(panels, lane, chunk), width});
    const QuantParams to = lane_params_at(panels, lane, chunk);
    const auto transpose = [&, segments = params.pitch](const auto* from, auto* into) {
      for (int segment = 0; segment < segments; ++segment) {
        for (int i = 0; i < width; ++i) into[segment * to.pitch + i] = from[i * segments + segment];
      }
    };
    if (lanes_.has_zeros) transpose(params.zeros, to.zeros);
    if (rows_.has_zeros) transpose(params.totals, to.totals);
    if (arithmetic_ == Arithmetic::kScaled) transpose(params.scales, to.scales);
  }

  struct Block {
    int32_t first_row;
    int rows, lane, lanes;
  };

  // Returns whether threads should divide the lanes among them. Each then fetches all the rows and
  // cannot help another, but it packs only its own panels, and its blocks are not thin.
  bool has_few_rows(int threads) const {
    return rows_.count <
           std::clamp(slab_lanes_, kFewestRowsOfThread * threads, 4 * kMostBlockRows * threads);
  }

  int width_of_blocks(int threads) const {
    const int panel = kernels_.panel_lanes;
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
    const int unit = team == 1                              ? kMostBlockRows
                     : rows_.count >= team * kMostBlockRows ? kEvenBlockRows
                                                            : kFewestBlockRows;
    const int64_t height = round_up(ceil_div(int64_t{rows_.count}, team), unit);
    std::vector<Share> shares(columns * team);
    for (size_t i = 0; i < shares.size(); ++i) {
      const int64_t first = i % team * height, end = std::min<int64_t>(first + height, rows_.count);
      shares[i].assign(first, end, std::max(unit, kEvenBlockRows), kMostBlockRows);
    }

    const bool is_private = team == 1 || 4 * panel_words_ * width <= kMostPrivateBytes;
    const Panels common = is_private ? Panels{} : reserve_panels(0, slab_lanes_);
    const int panel = kernels_.panel_lanes;
    SharedTasks packing(is_private ? 0 : ceil_div(slab_lanes_, panel) * chunks_);
    runtime::parallel_for(threads, shares.size(), [&](int64_t index, int) {
      packing.help([&](int64_t task) {
        pack(common, static_cast<int>(task / chunks_) * panel, task % chunks_);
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
    const bool is_wide = product_.choice.is_wide;
    const int panel = kernels_.panel_lanes,
              size = kMostBlockRows * round_up(block.lanes, kWrittenLanes);
    int32_t* const sums = sum_scratch.reserve<int32_t>(size);
    int64_t* const wide_sums = wide_scratch.reserve<int64_t>(is_wide ? size : 0);
    const Window results = results_of(block, 0, block.lanes);
    if (results.first_column != epilogue.first_column)
      product_.writer.read_column_operands(results, epilogue);
    PanelProduct job{};
    job.arithmetic = arithmetic_;
    job.row_count = round_up(block.rows, kTileRows);
    job.rows_are_signed = rows_.form.is_signed;
    job.segment_words = segment_ / per_word_;
    job.row_zeros_are_equal = rows_.source.zero_points.rows_are_equal();
    job.lane_zeros_are_equal = lanes_.source.zero_points.rows_are_equal();
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const bool is_last = chunk + 1 == chunks_;
      const Fetched rows =
          fetch(rows_, window_of(block.first_row, block.rows, chunk), job.row_count);
      const Window next_rows = is_last ? window_of(next.first_row, next.rows, 0)
                                       : window_of(block.first_row, block.rows, chunk + 1);
      job.rows = rows.words;
      job.row_params = rows.params;
      job.words = words_of(chunk);
      job.accumulate = chunk > 0 && !is_wide;
      job.lane_params = lane_params_at(panels, block.lane, chunk);
      std::optional<Strassen> strassen;
      if (block.lanes >= kWorthStrassen && Strassen::suits(kernels_, job))
        strassen.emplace(kernels_, job);
      for (int first = 0; first < block.lanes; first += kWrittenLanes) {
        const int end = std::min(first + kWrittenLanes, block.lanes);
        const int pitch = round_up(end - first, kernels_.lanes);
        const Rows<int32_t> group{sums + (chunks_ > 1 ? first : 0) * kMostBlockRows, pitch};
        const Window written = results_of(block, first, pitch);
        const bool is_one_job = is_last && !is_wide && !packs_a_ && panel == kWrittenLanes;
        bool is_written = false;
        for (int lane = first; lane < end;) {
          const int count = strassen && lane + 2 * panel <= first + pitch ? 2 : 1;
          PanelProduct jobs[2];
          for (int i = 0; i < count; ++i, lane += panel) {
            if (packs) pack(panels, block.lane + lane, chunk);
            PanelProduct& one = jobs[i] = job;
            one.lanes = width_of_panel(block.lane + lane);
            one.panel = panel_at(panels, block.lane + lane, chunk);
            one.lane_params = lane_params_at(panels, block.lane + lane, chunk);
            one.sums = group.from(0, lane - first);
            const int ahead = lane + count * panel;
            if (ahead < block.lanes) {
              one.upcoming[0] =
                  packs ? upcoming_source(block.lane + ahead, chunk)
                        : upcoming_panel(panels, block.lane + ahead, chunk, job.row_count);
            } else if (lane + panel >= block.lanes) {
              if (next_rows.rows > 0) one.upcoming[0] = rows_.source.upcoming(next_rows);
              if (packs && !is_last) one.upcoming[1] = upcoming_source(block.lane, chunk + 1);
            }
            if (is_last && lane + panel >= end) {
              one.upcoming[1] = product_.writer.upcoming(written);
            }
          }
          is_written = is_one_job && product_.writer.multiply_and_write(jobs[0], written, epilogue);
          if (is_written) break;
          count == 2 ? strassen->multiply(jobs[0], jobs[1]) : kernels_.multiply_panel(jobs[0]);
        }
        if (is_wide) {
          const Rows<int64_t> wide{wide_sums + first * kMostBlockRows, pitch};
          for (int j = 0; j < block.rows * pitch; ++j)
            wide.data[j] = (chunk > 0 ? wide.data[j] : 0) + group.data[j];
          if (is_last) write_wide(written, wide);
        } else if (is_last && !is_written) {
          write(written, group, epilogue);
        }
      }
    }
  }

  // Without this prefetch, the first tile would wait for the whole panel to come from L3 or beyond.
  PrefetchRange upcoming_panel(const Panels& panels, int lane, int64_t chunk, int rows) const {
    if (4 * panel_words_ * slab_lanes_ <= kMostPrivateBytes) return {};
    const int bytes = ceil_div(4 * words_of(chunk) * width_of_panel(lane), rows);
    return {{reinterpret_cast<const uint8_t*>(panel_at(panels, lane, chunk)), bytes}, rows, bytes};
  }

  PrefetchRange upcoming_source(int lane, int64_t chunk) const {
    return lanes_.source.upcoming(window_of_panel(lane, chunk));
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

  void write_wide(const Window& results, Rows<int64_t> sums) const {
    for (int i = 0; i < results.rows; ++i) {
      for (int j = 0; j < results.columns; ++j) {
        product_.writer.write_wide(batch_, results.first_row + i, results.first_column + j,
                                   packs_a_ ? sums[j][i] : sums[i][j]);
      }
    }
  }

  const Product& product_;
  const Gemv* const rest_;
  const Kernels& kernels_;
  const BatchIndex batch_;
  const Arithmetic arithmetic_;
  const bool packs_a_;
  const Side rows_, lanes_;
  const int per_word_, segment_, chunk_;  // These count columns.
  const int64_t chunks_, chunk_pitch_, panel_words_;

  int32_t slab_first_ = 0;
  int slab_lanes_ = 0;
};

// Costs count packed words. With A across the lanes the sums need transposing, which costs half as
// much, and a row that only fills a vector or a tile costs an eighth of packing B.
bool should_pack_a(const Product& product, int rows) {
  const bool is_float = product.choice.arithmetic == Arithmetic::kFloat;
  const double words = product.k / (is_float ? 1.0 : product.kernels.integers_per_word);
  const double m = rows, n = product.n;
  // Under a block of rows, the multiplies are too few to hide the reading of B's next panel.
  const int64_t idle_rows = rows < kMostBlockRows ? 0
                                                  : round_up(int64_t{rows}, product.kernels.lanes) -
                                                        round_up(int64_t{rows}, kTileRows);
  return m * (words + n / 2) + idle_rows * n * words / 8 < n * words;
}

}  // namespace

void multiply_panels(const Product& product, const Part& part, int threads) {
  // The 49th pixel of a 7 x 7 image would have a whole vector of a panel to itself. Integer sums
  // are the same in the GEMV kernel.
  const int rows = part.end_row - part.first_row, lanes = greater(product.kernels.lanes, 8);
  const bool has_lone_row = rows % lanes == 1 && rows < 8 * lanes && product.choice.gemv_rows > 0 &&
                            product.choice.arithmetic == Arithmetic::kInteger;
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
