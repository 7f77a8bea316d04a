// A Worker does one thread's share of a quantization, by taking ranges of elements through the
// stages.
#pragma once

#include "quant/cpu/stages.h"
#include "quant/cpu/tally.h"
#include "quant/recipe.h"

namespace fewbits::quant::cpu {

// Returns the last element up to `index` whose code starts a byte, whatever the codes' width.
inline int64_t byte_boundary_before(const Blocking& blocking, int64_t index) {
  return index - index % blocking.row_length % 8;
}

class Worker {
 public:
  Worker(const Operands& operands, const Stages& stages) : operands_(operands), stages_(stages) {}

  // Folds the elements [first, end) into `keys`, whose first entries are those of `first_block`.
  void measure(int64_t first, int64_t end, int64_t first_block, Keys keys);

  // Stores the scales and zero points of the blocks [first_block, end_block).
  void choose(const Recipe& recipe, float global, int64_t first_block, int64_t end_block,
              Keys keys);

  // Both ends must fall on whole bytes of the codes. With `fetches_next`, the range of input after
  // this one is fetched meanwhile; otherwise this one is, a little ahead.
  void convert(Operation operation, const Recipe& recipe, int64_t first, int64_t end,
               bool fetches_next);

  // Measures, chooses and quantizes as many of a slab's first blocks as one stage can, and returns
  // that count. They have kMicroBlock elements each.
  int quantize_at_once(const Recipe& recipe, int64_t first_block, int64_t end_block);

  // These compare the input's elements [first, end) with what they were rounded to.
  void tally_codes(const Recipe& recipe, Range<float> unclipped, int64_t first, int64_t end,
                   Sums& sums);
  void tally_values(Values y, int64_t first, int64_t end, Sums& sums);

 private:
  template <class Entry>
  struct alignas(64) Buffer {
    Entry entries[kChunk + 4 * kPadding];
    operator Entry*() { return entries; }
  };

  bool outgrows_caches() const;
  Values input_values(int64_t first, int count);
  Factors load_factors(Operation operation, const Recipe& recipe, int64_t first, int count);
  void store_zeros(const Codec& element, int64_t first_block, int count);
  void move_codes(Operation operation, int bits, int64_t first, int count);
  bool has_codes_in_place(int bits, int count) const;
  Codes codes_at(int bits, int64_t first, int count);
  Codes read_codes(int bits, int64_t first, int count);
  int chunk_at(int64_t first, int64_t end) const;
  void convert_floats(Operation, const Codec&, const Factors&, int64_t first, int count);
  void convert_doubles(Operation, const Codec&, const Factors&, int64_t first, int count);

  const Operands& operands_;
  const Stages& stages_;
  Buffer<float> values_, rounded_, scales_, zeros_, first_bits_, per_block_;
  Buffer<int32_t> codes_;
};

}  // namespace fewbits::quant::cpu
