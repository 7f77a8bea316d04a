#include "gemm/cpu/gemv.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "runtime/threads.h"

namespace fewbits::gemm::cpu {
namespace {

constexpr int kLongestStep = 8 * kSpareWords;
// A task takes about this much of B, so that later tokens find it in cache.
constexpr int64_t kTaskBytes = 256 << 10;
// Waking the other threads takes as long as reading this much.
constexpr int64_t kWorthThreads = 64 << 10;

thread_local Scratch token_scratch, block_scratch, sum_scratch;

// The epilogue will read these scales, which are no more likely to be cached than the weights.
void prefetch_row_scales(const Reader& scales, const Window& weights) {
  if (scales.rows_are_equal() || scales.matrix().row.run != 1) return;
  const Rows<const uint8_t> rows = scales.bytes(weights);
  for (int row = 0; row < weights.rows; row += 16) __builtin_prefetch(rows[row]);
}

}  // namespace

Gemv::Gemv(const Product& product, const Part& part)
    : product_(product),
      kernels_(product.kernels),
      form_(product.choice.gemv_form),
      is_integer_(form_ == GemvForm::kIntegers || form_ == GemvForm::kWholes),
      a_{part.batch, part.first_row, part.end_row - part.first_row, 0, product.k},
      token_count_(a_.rows),
      scales_(&product.b.scales) {
  const int64_t words =
      ceil_div(int64_t{product_.k}, form_ == GemvForm::kIntegers ? kernels_.integers_per_word : 1);
  // Reading a transposed A fills a whole square of rows.
  const int rows =
      is_k_major(product_.a.values.matrix()) ? round_up(a_.rows + 1, kGemvTokens) : kMostTokens;
  tokens_ = token_scratch.reserve_rows<int32_t>(rows, round_up(words, kLongestStep) + kSpareWords);
  if (form_ == GemvForm::kIntegers) {
    prepare_integers(words);
  } else if (form_ == GemvForm::kFloats || form_ == GemvForm::kDecoded) {
    prepare_floats();
  } else {
    prepare_wholes();
  }
}

Gemv::~Gemv() {
  token_scratch.release_if_large();
  block_scratch.release_if_large();
}

void Gemv::multiply_all(int threads) {
  const int64_t row_bytes = ceil_div(int64_t{product_.k} * product_.b.values.format().bits, 8);
  const int64_t n = product_.n;
  if (n * row_bytes * token_count_ < kWorthThreads) threads = 1;
  const int64_t most = std::min<int64_t>(ceil_div(kTaskBytes, row_bytes), kMostBlockColumns);
  const int64_t width = round_up(ceil_div(n, round_up(ceil_div(n, most), 2 * threads)), 16);
  rows_to_next_task_ = threads * width;
  runtime::parallel_for(threads, ceil_div(n, width), [&](int64_t task, int) {
    multiply_columns(static_cast<int32_t>(task * width),
                     static_cast<int>(std::min(width, n - task * width)));
  });
}

void Gemv::clear_after(int64_t words) const {
  for (int t = 0; t < round_up(token_count_, token_count_ > 2 ? kGemvTokens : 1); ++t) {
    std::fill(tokens_[t] + (t < a_.rows ? words : 0), tokens_[t + 1], 0);
  }
}

void Gemv::prepare_integers(int64_t words) {
  const Source& a = product_.a;
  const IntegerForm form = a.own_form();
  a.integers(a_, form, tokens_);
  a.zeros(a_, form, product_.k, token_zeros_);
  const int count = static_cast<int>(words);
  kernels_.add_up(form.is_signed, tokens_, a_.rows, count, count, {token_totals_, 1});
  // The tokens' zero points are multiplied by the weights' totals, which a token of ones yields.
  token_count_ +=
      std::any_of(token_zeros_, token_zeros_ + a_.rows, [](int32_t zero) { return zero != 0; });
  clear_after(words);
  if (token_count_ == a_.rows) return;
  if (kernels_.integers_per_word == 4) {
    std::memset(tokens_[a_.rows], 1, product_.k);
  } else {
    std::fill_n(tokens_[a_.rows], words, 0x00010001);
    if (product_.k % 2 != 0) tokens_[a_.rows][words - 1] = 1;
  }
}

bool Gemv::tokens_fit_bfloat16() const {
  const Source& a = product_.a;
  return a.values.format().decoder == Format::Decoder::kBfloat16 && !a.scales.has_effect();
}

bool Gemv::can_scale_last(const Format& format) const {
  const Matrix& zeros = product_.b.zero_points.matrix();
  return (!zeros.is_present() || zeros.element.is_integer()) &&
         kernels_.are_moderate(view_as<float>(tokens_)[a_.rows - 1], product_.k) &&
         (format.decoder != Format::Decoder::kTable ||
          kernels_.are_moderate(format.values, 1 << format.bits));
}

void Gemv::prepare_wholes() {
  const Source& a = product_.a;
  codes_ = *whole_codes(product_.b.values.format());
  if (product_.b.biases()) {
    a.floats(a_, view_as<float>(tokens_));
    sum_tokens_by_block();
  }
  const int per_lane = wholes_per_lane(codes_.bits);
  thread_local Scratch scratch;
  Rows<float> scales{};
  if (!is_integer_) {
    scales = scratch.reserve_rows<float>(a_.rows, ceil_div(product_.k, per_lane));
    a.steps(a_, per_lane, scales.data);
    find_blocks(per_lane);
  }
  const Rows<const uint8_t> bytes = a.bytes(a_);
  for (int t = 0; t < a_.rows; ++t) {
    kernels_.prepare_whole_token(codes_, bytes[t], product_.k, scales[t], tokens_[t]);
    if (!is_integer_ || !product_.b.zero_points.has_effect()) continue;
    const auto* token = reinterpret_cast<const int8_t*>(bytes[t]);
    token_totals_[t] = std::accumulate(token, token + product_.k, 0), token_zeros_[t] = 0;
  }
  clear_after(tokens_.pitch);
  scratch.release_if_large();
}

void Gemv::prepare_floats() {
  product_.a.floats(a_, view_as<float>(tokens_));
  const Format& format = product_.b.values.format();
  clear_after(product_.k);
  if (form_ == GemvForm::kDecoded) return;
  if (a_.rows % kGemvTokens == 1 && !can_scale_last(format)) {
    ++token_count_;
    clear_after(product_.k);
  }
  if (product_.b.biases()) sum_tokens_by_block();
  const int per_lane = kernels_.codes_per_lane(format);
  for (int left = micro_levels(product_.b_factor, per_lane, product_.k); left > 0; --left) {
    scales_ = scales_->above();
  }
  for (int t = 0; t < a_.rows; ++t)
    kernels_.permute_tokens(per_lane, view_as<float>(tokens_)[t], product_.k);
  if (format.bits <= 8) find_blocks(per_lane);
}

void Gemv::find_blocks(int per_lane) {
  const int lanes = kernels_.lanes;
  const int64_t steps = ceil_div(int64_t{product_.k}, per_lane * lanes), run = scales_->run();
  int32_t* lane_blocks = block_scratch.reserve<int32_t>(steps * (lanes + 1));
  int32_t* first_blocks = lane_blocks + steps * lanes;
  int32_t block = 0;
  for (int64_t step = 0, k = 0; step < steps; ++step) {
    for (int lane = 0; lane < lanes; ++lane, k += per_lane) {
      block += k < product_.k && k >= (block + 1) * run;
      if (lane == 0) first_blocks[step] = block;
      lane_blocks[step * lanes + lane] = block - first_blocks[step];
    }
  }
  const BlockLength length = run >= product_.k               ? BlockLength::kRow
                             : run % (per_lane * lanes) == 0 ? BlockLength::kSteps
                                                             : BlockLength::kLanes;
  blocks_ = {{}, {}, first_blocks, lane_blocks, {}, length, {}};
}

void Gemv::sum_tokens_by_block() {
  const int64_t run = product_.b.biases()->run(), blocks = ceil_div(int64_t{product_.k}, run);
  token_sums_ = sum_scratch.reserve_rows<float>(a_.rows, blocks + kSpareWords);
  for (int t = 0; t < a_.rows; ++t) {
    const float* token = view_as<float>(tokens_)[t];
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t end = std::min<int64_t>((block + 1) * run, product_.k);
      double halves[2] = {};
      for (int64_t k = block * run; k < end; ++k) halves[k % 2] += token[k];
      token_sums_[t][block] = static_cast<float>(halves[0] + halves[1]);
      has_finite_sums_ &= std::isfinite(token_sums_[t][block]);
    }
    std::fill_n(token_sums_[t] + blocks, kSpareWords, 0.0f);
  }
}

void Gemv::add_biases(const Window& weights, Rows<float> sums) const {
  const Reader& biases = *product_.b.biases();
  const int count = biases.entry_count(weights);
  thread_local Scratch scratch;
  const Rows<float> entries = scratch.reserve_rows<float>(weights.rows, count);
  biases.read_entries(weights, entries);
  for (int t = 0; t < a_.rows; ++t) {
    kernels_.add_dot_products(entries, weights.rows, count, token_sums_[t], sums[t]);
  }
}

MicroScales Gemv::read_micro_levels(const Window& weights, const BlockScales& blocks) const {
  MicroScales found{{}, blocks};
  thread_local Scratch scratch[2];
  int index = 0;
  for (const Reader* level = &product_.b.scales; level != scales_;
       level = level->above(), ++index) {
    Rows<const uint8_t> bits = level->bytes(weights);
    // The kernel reads whole words, so for the last rows it gets a copy with room after it.
    if ((product_.n - weights.first_row - weights.rows) * bits.pitch < 8) {
      const int64_t bytes =
          (weights.rows - 1) * bits.pitch + ceil_div(level->entry_count(weights), 8);
      uint8_t* copy = scratch[index].reserve<uint8_t>(bytes);
      bits.data = static_cast<const uint8_t*>(std::memcpy(copy, bits.data, bytes));
    }
    const float* values = level->format().values;
    found.levels[index] = {bits, level->run(), {values[0], values[1]}};
  }
  return found;
}

bool Gemv::keeps_zeros_packed() const {
  const Source& b = product_.b;
  const Element& element = b.values.matrix().element;
  const Matrix& zeros = b.zero_points.matrix();
  const int32_t run = b.zero_points.run();
  return kernels_.takes_packed_zeros && form_ == GemvForm::kFloats && token_count_ == 1 &&
         element.is_integer() && element.bits == 4 && zeros.element.storage == element.storage &&
         zeros.element.bits == 4 && run >= 32 && zeros.column.run == run &&
         zeros.column.stride == 4 && zeros.row.run == 1 &&
         zeros.row.stride == 4 * ceil_div(int64_t{product_.k}, run) && zeros.row.stride % 8 == 0 &&
         zeros.offset(a_.batch, 0, 0) % 8 == 0;
}

BlockScales Gemv::read_blocks(const Window& weights) const {
  const Source& b = product_.b;
  BlockScales blocks = blocks_;
  if (!blocks.first_blocks) return blocks;
  thread_local Scratch scale_scratch, zero_scratch;
  const auto read = [&](const Reader& reader, Scratch& scratch) -> Rows<const float> {
    // A kernel loads whole vectors of them, so some rows must follow.
    if (weights.first_row + weights.rows <= product_.n - kSpareWords) {
      if (const auto entries = reader.entries_in_place(weights); entries.data) return entries;
    }
    const auto entries = scratch.reserve_rows<float>(weights.rows, reader.entry_count(weights));
    reader.read_entries(weights, entries);
    return entries;
  };
  blocks.scales = read(*scales_, scale_scratch);
  if (keeps_zeros_packed()) {
    // The kernel reads whole words, so it gets a copy with room after it.
    const Rows<const uint8_t> stored = b.zero_points.bytes(weights);
    const auto copy = zero_scratch.reserve_rows<uint8_t>(weights.rows, stored.pitch);
    std::memcpy(copy.data, stored.data, weights.rows * stored.pitch);
    blocks.packed_zeros = copy;
  } else if (b.zero_points.has_effect()) {
    blocks.zeros = read(b.zero_points, zero_scratch);
  }
  const Matrix& scales = scales_->matrix();
  if (scales.is_present() && scales.row.run == 1 &&
      weights.first_row + rows_to_next_task_ < product_.n) {
    blocks.upcoming = scales_->bytes(weights).from(rows_to_next_task_);
  }
  return blocks;
}

void Gemv::subtract_zero_points(const Window& weights, IntegerForm form, Rows<int32_t> sums) const {
  if (token_count_ == a_.rows && product_.b.has_one_zero()) {
    const int32_t zero = product_.b.only_zero(weights.batch, form);
    for (int t = 0; t < a_.rows; ++t) {
      const int32_t excess = zero * token_totals_[t];
      // Compilers vectorise an inner loop of constant length.
      for (int32_t* sum = sums[t]; sum < sums[t] + weights.rows; sum += kSpareWords) {
        for (int j = 0; j < kSpareWords; ++j) sum[j] -= excess;
      }
    }
    return;
  }
  int32_t zeros[kMostBlockColumns];
  product_.b.zeros(weights, form, product_.k, zeros);
  const int32_t* totals = sums[a_.rows];
  for (int t = 0; t < a_.rows; ++t) {
    const int32_t zero = token_zeros_[t], centred_total = token_totals_[t] - product_.k * zero;
    int32_t* sum = sums[t];
    for (int j = 0; j < weights.rows; ++j) {
      sum[j] -= zeros[j] * centred_total + (zero != 0 ? zero * totals[j] : 0);
    }
  }
}

void Gemv::multiply_decoded(const Window& weights, Rows<int32_t> sums) const {
  constexpr int kAtOnce = 4;
  thread_local Scratch scratch;
  const auto rows = scratch.reserve_rows<float>(kAtOnce, tokens_.pitch);
  Format floats;
  kernels_.prepare_format({Storage::kFloat32, 32, false, false, nullptr}, floats);
  for (int first = 0; first < weights.rows; first += kAtOnce) {
    const Window some = weights.some_rows(first, kAtOnce);
    product_.b.floats(some, rows);
    for (int t = 0; t < token_count_; t += kGemvTokens) {
      kernels_.gemv_floats({as_bytes(rows), some.rows, product_.k, tokens_.from(t),
                            std::min(kGemvTokens, token_count_ - t), false, sums.from(t, first)},
                           floats, {});
    }
  }
  scratch.release_if_large();
}

void Gemv::multiply_columns(int32_t first, int count) const {
  const Source& b = product_.b;
  const bool takes_bytes = form_ == GemvForm::kIntegers;
  const IntegerForm form = takes_bytes ? b.form_against(product_.a.own_form()) : IntegerForm{};
  thread_local Scratch scratch;
  const auto sums = scratch.reserve_rows<int32_t>(kMostTokens, kMostBlockColumns + kSpareWords);
  const Window weights{a_.batch, first, count, 0, product_.k};
  const Window results{a_.batch, a_.first_row, a_.rows, first, count};
  if (form_ == GemvForm::kDecoded) {
    multiply_decoded(weights, sums);
    return product_.writer.write(results, sums);
  }
  const BlockScales blocks = read_blocks(weights);
  if (is_integer_) prefetch_row_scales(b.scales, weights);
  GemvJob job{takes_bytes ? b.bytes(weights) : b.values.bytes(weights),
              count,
              product_.k,
              {},
              0,
              tokens_fit_bfloat16(),
              {}};
  const MicroScales micro = read_micro_levels(weights, blocks);
  for (int t = 0; t < token_count_; t += kGemvTokens) {
    job.tokens = tokens_.from(t);
    job.token_count = std::min(kGemvTokens, token_count_ - t);
    job.sums = sums.from(t);
    if (takes_bytes) {
      kernels_.gemv_integers(job, form);
    } else if (form_ != GemvForm::kFloats) {
      kernels_.gemv_wholes(job, codes_, is_integer_ ? nullptr : &blocks);
    } else if (scales_ != &b.scales) {
      kernels_.gemv_microscaled(job, b.values.format(), micro);
    } else {
      kernels_.gemv_floats(job, b.values.format(), blocks);
    }
  }
  if (b.biases()) add_biases(weights, view_as<float>(sums));
  if (is_integer_ && (b.has_zeros(form) || token_count_ > a_.rows)) {
    subtract_zero_points(weights, form, sums);
  }
  product_.writer.write(results, sums);
}

}  // namespace fewbits::gemm::cpu
