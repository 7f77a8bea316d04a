// The blocked kernel. The smaller operand is packed into panels, with its rows across the lanes.
// The larger is never packed: a block of its rows is copied or decoded a chunk at a time, into a
// buffer that stays in L2, and its words are broadcast from there. So a weight is held once, in
// its tensor's own packing, and nothing is prepared ahead.
//
// Each sum takes its products in rising order of k, whatever M, the blocks and the threads.
#include <algorithm>
#include <atomic>
#include <optional>
#include <thread>

#include "gemm/cpu/scratch.h"
#include "gemm/cpu/strassen.h"
#include "gemm/cpu/tuned.h"
#include "runtime/threads.h"

namespace fewbits::gemm::cpu {
namespace {

// A block's sums and its rows' chunk take 200 KB each.
constexpr int kMostBlockRows = 96;
constexpr int kFewestBlockRows = 8, kFewestRowsOfThread = 48;
constexpr int kMostBlockLanes = kMostBlockColumns;
// Sums are written so many lanes at a time: a cache line of the narrowest results.
constexpr int kWrittenLanes = 64;
// The lanes that it takes to repay the sums of a block's rows.
constexpr int kWorthStrassen = 256;
// Waking the other threads takes as long as this many multiplies of a vector.
constexpr int64_t kWorthThreads = 1 << 14;

// A first stage within one parallel loop. A second loop would wait for every thread again, which on
// a busy machine takes a time slice; this waits only for those that hold a task.
class SharedTasks {
 public:
  explicit SharedTasks(int64_t count) : count_(count) {}

  // Returns once every task is done.
  template <class Body>
  void help(const Body& body) {
    for (int64_t task; (task = claimed_++) < count_; ++done_) {
      try {
        body(task);
      } catch (...) {
        done_ = count_;
        throw;
      }
    }
    // Yielding at once would hand the core to another process for a whole time slice.
    for (int64_t turns = 0; done_ < count_; ++turns) {
      if (turns > kPatience) std::this_thread::yield();
    }
  }

 private:
  static constexpr int64_t kPatience = 1 << 20;
  const int64_t count_;
  std::atomic<int64_t> claimed_{0}, done_{0};
};

struct Side {
  const Source& source;
  int32_t first, count;
  IntegerForm form;
  bool has_zeros;
};

class Blocked {
 public:
  Blocked(const Product& product, const Part& part, bool packs_a)
      : product_(product),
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
    thread_local Scratch panel_scratch, term_scratch;
    const int64_t slabs = ceil_div(4 * panel_words_ * lanes_.count, Scratch::kKeptBytes);
    const int64_t most = round_up(ceil_div(lanes_.count, slabs), kernels_.panel_lanes);
    const int64_t padded = std::min(most, round_up(int64_t{lanes_.count}, kernels_.lanes));
    panels_ = panel_scratch.reserve<int32_t>(padded * panel_words_);
    const int64_t terms = padded * ceil_div(int64_t{product_.k}, segment_);
    lane_terms_ = terms_in(term_scratch, terms, padded, lanes_);
    const int64_t work = padded * panel_words_;
    for (int64_t first = 0; first < lanes_.count; first += most) {
      slab_first_ = static_cast<int32_t>(lanes_.first + first);
      slab_lanes_ = static_cast<int>(std::min(most, lanes_.count - first));
      multiply_slab(work / kernels_.lanes > kWorthThreads / rows_.count ? threads : 1);
    }
    panel_scratch.release_if_large();
    term_scratch.release_if_large();
  }

 private:
  Side side(const Part& part, bool is_a, bool for_panel) const {
    const Source& source = is_a ? product_.a : product_.b;
    const IntegerForm form = for_panel
                                 ? source.form_against((is_a ? product_.b : product_.a).own_form())
                                 : source.own_form();
    Side side{source, is_a ? part.first_row : 0, is_a ? part.end_row - part.first_row : product_.n,
              form, arithmetic_ != Arithmetic::kFloat && source.has_zeros(form)};
    if (side.has_zeros && source.has_one_zero()) {
      const int zero = load_or(0, source.zero_points.matrix(), batch_, 0, 0) + form.shift();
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

  int32_t* panel_at(int lane, int64_t chunk) const {
    return panels_ + lane * panel_words_ + chunk * chunk_pitch_ * width_of_panel(lane);
  }

  Terms terms_in(Scratch& scratch, int64_t count, int64_t pitch, const Side& side) const {
    if (arithmetic_ == Arithmetic::kFloat) return {};
    count += kSpareWords;
    int32_t* memory = scratch.reserve<int32_t>(3 * count);
    return {side.has_zeros ? memory : nullptr, memory + count,
            reinterpret_cast<float*>(memory + 2 * count), pitch};
  }

  struct Fetched {
    Rows<const int32_t> words;
    Terms terms;
  };

  // A window's words and terms, with rows of zeros up to `padded_rows`.
  Fetched fetch(const Side& side, const Window& window, int padded_rows) const {
    thread_local Scratch word_scratch, term_scratch;
    const bool is_panel = &side == &lanes_;
    const int segments = ceil_div(window.columns, segment_),
              count = ceil_div(window.columns, per_word_);
    const Terms terms = terms_in(term_scratch, padded_rows * segments, segments, side);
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
    if (side.has_zeros) side.source.zeros(window, side.form, segment_, terms.zeros);
    if (arithmetic_ == Arithmetic::kScaled) {
      side.source.steps(window, segment_, terms.scales);
      std::fill(terms.scales + window.rows * segments, terms.scales + padded_rows * segments, 0.0f);
    }
    if ((is_panel ? rows_ : lanes_).has_zeros) {
      kernels_.add_up(side.form.is_signed, words, window.rows, count, segment_ / per_word_,
                      {terms.totals, segments});
      for (int segment = 0; !is_panel && side.has_zeros && segment < segments; ++segment) {
        const int length = std::min(segment_, window.columns - segment * segment_);
        for (int i = segment; i < window.rows * segments; i += segments) {
          terms.totals[i] -= length * terms.zeros[i];
        }
      }
    }
    return {words, terms};
  }

  Terms lane_terms_at(int lane, int64_t chunk) const {
    if (arithmetic_ == Arithmetic::kFloat) return {};
    const Terms& all = lane_terms_;
    const int64_t at = chunk * (chunk_ / segment_) * all.pitch + lane;
    return {all.zeros ? all.zeros + at : nullptr, all.totals + at, all.scales + at, all.pitch};
  }

  void pack(int lane, int64_t chunk) const {
    const int width = width_of_panel(lane);
    const Window window = window_of(slab_first_ + lane, std::min(width, slab_lanes_ - lane), chunk);
    const auto [words, terms] = fetch(lanes_, window, width);
    kernels_.transpose(words, width, words_of(chunk), {panel_at(lane, chunk), width});
    const Terms to = lane_terms_at(lane, chunk);
    const auto transpose = [&, segments = terms.pitch](const auto* from, auto* into) {
      for (int segment = 0; segment < segments; ++segment) {
        for (int i = 0; i < width; ++i) into[segment * to.pitch + i] = from[i * segments + segment];
      }
    };
    if (lanes_.has_zeros) transpose(terms.zeros, to.zeros);
    if (rows_.has_zeros) transpose(terms.totals, to.totals);
    if (arithmetic_ == Arithmetic::kScaled) transpose(terms.scales, to.scales);
  }

  struct Block {
    int32_t first_row;
    int rows, lane, lanes;
  };

  void multiply_slab(int threads) const {
    // Lanes are shared out only where rows alone would leave the threads thin blocks.
    const int panel = kernels_.panel_lanes;
    int across = ceil_div(slab_lanes_, kMostBlockLanes);
    while (threads > 1 && int64_t{rows_.count} * across < kFewestRowsOfThread * threads &&
           2 * across * panel <= slab_lanes_) {
      across *= 2;
    }
    const int width = round_up(ceil_div(slab_lanes_, across), panel);
    const int columns = ceil_div(slab_lanes_, width);
    // Whole blocks go round the threads, and the rows that are left are shared evenly.
    const int team = threads % columns == 0 ? threads / columns : threads;
    const int whole = rows_.count / kMostBlockRows / team * team;
    const int left = rows_.count - whole * kMostBlockRows;
    const int height = std::max(round_up(ceil_div(left, team), 8), kFewestBlockRows);
    const int64_t per_column = whole + ceil_div(left, height), blocks = per_column * columns;
    const auto block_at = [&](int64_t index) -> Block {
      const int down = static_cast<int>(index % per_column), late = std::max(down - whole, 0);
      const int row = (down - late) * kMostBlockRows + late * height;
      const int lane = static_cast<int>(index / per_column) * width;
      return {rows_.first + row,
              down < whole ? kMostBlockRows : std::min(height, rows_.count - row), lane,
              std::min(width, slab_lanes_ - lane)};
    };
    // A thread claims its next block early, to prefetch it. Near the end it only guesses.
    const int64_t workers = std::min<int64_t>(threads, blocks);
    std::atomic<int64_t> unclaimed{workers};
    SharedTasks packing(ceil_div(slab_lanes_, panel) * chunks_);
    runtime::parallel_for(threads, workers, [&](int64_t index, int) {
      packing.help(
          [&](int64_t task) { pack(static_cast<int>(task / chunks_) * panel, task % chunks_); });

      for (int64_t next; index < blocks; index = next) {
        const bool is_plentiful = unclaimed + workers < blocks;
        next = is_plentiful ? unclaimed++ : index + workers;
        multiply_block(block_at(index), block_at(std::min(next, blocks - 1)));
        if (!is_plentiful) next = unclaimed++;
      }
    });
  }

  // Sums leave as soon as they are complete, while they and D are still in cache.
  void multiply_block(const Block& block, const Block& next) const {
    thread_local Scratch sum_scratch, wide_scratch;
    const bool is_wide = product_.choice.is_wide;
    const int panel = kernels_.panel_lanes,
              size = kMostBlockRows * round_up(block.lanes, kWrittenLanes);
    int32_t* const sums = sum_scratch.reserve<int32_t>(size);
    int64_t* const wide_sums = wide_scratch.reserve<int64_t>(is_wide ? size : 0);
    PanelProduct job{};
    job.arithmetic = arithmetic_;
    job.row_count = round_up(block.rows, kTileRows);
    job.rows_are_signed = rows_.form.is_signed;
    job.segment_words = segment_ / per_word_;
    job.row_zeros_are_equal = rows_.source.zero_points.rows_are_equal();
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const bool is_last = chunk + 1 == chunks_;
      const Fetched rows =
          fetch(rows_, window_of(block.first_row, block.rows, chunk), job.row_count);
      const Upcoming next_rows =
          rows_.source.upcoming(is_last ? window_of(next.first_row, next.rows, 0)
                                        : window_of(block.first_row, block.rows, chunk + 1));
      job.rows = rows.words;
      job.row_terms = rows.terms;
      job.words = words_of(chunk);
      job.accumulate = chunk > 0 && !is_wide;
      job.lane_terms = lane_terms_at(block.lane, chunk);
      std::optional<Strassen> strassen;
      if (block.lanes >= kWorthStrassen && Strassen::suits(kernels_, job))
        strassen.emplace(kernels_, job);
      for (int first = 0; first < block.lanes; first += kWrittenLanes) {
        const int end = std::min(first + kWrittenLanes, block.lanes);
        const int pitch = round_up(end - first, kernels_.lanes);
        const Rows<int32_t> group{sums + (chunks_ > 1 ? first : 0) * kMostBlockRows, pitch};
        for (int lane = first; lane < end;) {
          const int count = strassen && lane + 2 * panel <= first + pitch ? 2 : 1;
          PanelProduct jobs[2];
          for (int i = 0; i < count; ++i, lane += panel) {
            PanelProduct& one = jobs[i] = job;
            one.lanes = width_of_panel(block.lane + lane);
            one.panel = panel_at(block.lane + lane, chunk);
            one.lane_terms = lane_terms_at(block.lane + lane, chunk);
            one.sums = group.from(0, lane - first);
            const int ahead = lane + count * panel;
            if (ahead < block.lanes) {
              one.upcoming[0] = upcoming_panel(block.lane + ahead, chunk, job.row_count);
            } else if (lane + panel >= block.lanes) {
              one.upcoming[0] = next_rows;
            }
            if (is_last && lane + panel >= end) {
              one.upcoming[1] = product_.writer.upcoming(results_of(block, first, pitch));
            }
          }
          count == 2 ? strassen->multiply(jobs[0], jobs[1]) : kernels_.multiply_panel(jobs[0]);
        }
        if (is_wide) {
          const Rows<int64_t> wide{wide_sums + first * kMostBlockRows, pitch};
          for (int j = 0; j < block.rows * pitch; ++j)
            wide.data[j] = (chunk > 0 ? wide.data[j] : 0) + group.data[j];
          if (is_last) write_wide(results_of(block, first, pitch), wide);
        } else if (is_last) {
          write(results_of(block, first, pitch), group);
        }
      }
    }
  }

  // The first tile would otherwise wait for all of it, from L3 or beyond.
  Upcoming upcoming_panel(int lane, int64_t chunk, int rows) const {
    const int bytes = ceil_div(4 * words_of(chunk) * width_of_panel(lane), rows);
    return {{reinterpret_cast<const uint8_t*>(panel_at(lane, chunk)), bytes}, rows, bytes};
  }

  // Where in D the sums of some lanes go.
  Window results_of(const Block& block, int lane, int width) const {
    const int32_t first = slab_first_ + block.lane + lane;
    const int lanes = std::min(width, block.lanes - lane);
    return packs_a_ ? Window{batch_, first, lanes, block.first_row, block.rows}
                    : Window{batch_, block.first_row, block.rows, first, lanes};
  }

  void write(const Window& results, Rows<int32_t> sums) const {
    if (!packs_a_) return product_.writer.write(results, sums);
    thread_local Scratch scratch;
    const auto turned =
        scratch.reserve_rows<int32_t>(kWrittenLanes, round_up(results.columns, kSpareWords));
    kernels_.transpose(sums, results.columns, results.rows, turned);
    product_.writer.write(results, turned);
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
  const Kernels& kernels_;
  const BatchIndex batch_;
  const Arithmetic arithmetic_;
  const bool packs_a_;
  const Side rows_, lanes_;
  const int per_word_, segment_, chunk_;  // in columns
  const int64_t chunks_, chunk_pitch_, panel_words_;

  int32_t slab_first_ = 0;
  int slab_lanes_ = 0;
  int32_t* panels_ = nullptr;
  Terms lane_terms_{};
};

}  // namespace

void multiply_panels(const Product& product, const Part& part, int threads) {
  // With A across the lanes the sums need transposing, which costs half as much as packing.
  const bool is_float = product.choice.arithmetic == Arithmetic::kFloat;
  const double words = product.k / (is_float ? 1.0 : product.kernels.integers_per_word);
  const double m = part.end_row - part.first_row, n = product.n;
  Blocked(product, part, m * (words + n / 2) < n * words).run(threads);
}

}  // namespace fewbits::gemm::cpu
