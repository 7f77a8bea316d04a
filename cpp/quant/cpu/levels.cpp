// Runs the procedure for levels as passes over arrays with an entry for each block. Where it can,
// it cuts the tensor into slabs that share no block, and a thread takes one through all the passes
// while it is in cache. Otherwise the threads share each pass.
#include <cstring>
#include <numeric>

#include "quant/cpu/level_stages.h"
#include "quant/cpu/pool.h"
#include "quant/cpu/segments.h"
#include "quant/level_recipe.h"

namespace fewbits::quant::cpu {
namespace {

using Array = std::unique_ptr<float[]>;

Array array_of(int64_t count, bool is_needed = true) {
  return Array(is_needed ? new float[count + 4 * kPadding] : nullptr);
}

float* from(const Array& array, int64_t first) { return array ? array.get() + first : nullptr; }

template <class Entry>
struct alignas(64) Chunk {
  Entry entries[kChunk + 4 * kPadding];
  operator Entry*() { return entries; }
};

// Returns the address that `chunk` would have if it were element `first` of a tensor.
void* as_tensor(float* chunk, int64_t first) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(chunk) - 4 * first);
}

// Takes a tensor, or a slab of one, through every pass. It is not rotated.
class Passes {
 public:
  Passes(const LevelRecipe& recipe, const LevelCall& call, float global, int threads)
      : recipe_(recipe),
        nesting_(recipe.nesting),
        element_(recipe.cast.own_element->codec),
        call_(call),
        operands_(call.operands),
        blocks_(operands_.blocking.blocks()),
        global_(global),
        threads_(threads) {}

  void run() {
    if (threads_ == 1 && quantize_with_micro_exponents(recipe_, call_)) return;
    call_.operation == Operation::kDequantize ? load_factors() : choose_factors();
    const Blocking& blocking = operands_.blocking;
    const auto border = [&](int64_t task) {
      const int64_t index = task * kTaskElements;
      return index >= blocking.elements() ? blocking.elements()
                                          : byte_boundary_before(blocking, index);
    };
    runtime::parallel_for(threads_, ceil_div(blocking.elements(), kTaskElements),
                          [&](int64_t task, int) { convert(border(task), border(task + 1)); });
  }

 private:
  // Calls body(first, count) for chunks of entries, each of which starts a byte of every stream.
  template <class Body>
  void for_each_chunk(int64_t entries, Body body, int length = kChunk) const {
    runtime::parallel_for(threads_, ceil_div(entries, length), [&](int64_t task, int) {
      body(task * length, int(std::min<int64_t>(length, entries - task * length)));
    });
  }

  int chunk_of_blocks() const { return nesting_.moves && threads_ > 1 ? kPadding : kChunk; }

  // Gives each of `count` entries of a grid the value of the block that it lies in.
  void spread(const Blocking& blocking, const float* values, int64_t first, int count,
              float* to) const {
    for_each_segment(blocking, first, count, [&](const Segment& segment) {
      stages_.repeat(values + segment.first_block, segment.head, segment.length, segment.count,
                     to + segment.offset);
    });
  }

  // Returns the products of the levels above for each block of a level, given those of the next.
  Array products_above(const LevelBuffer* levels, int count, int index, const Array& of_next,
                       float top) const {
    const int64_t blocks = levels[index].blocking.blocks();
    Array products = array_of(blocks);
    if (index + 1 == count) {
      products[0] = top;
      for (int64_t filled = 1; filled < blocks; filled *= 2) {
        std::memcpy(&products[filled], &products[0], 4 * std::min(filled, blocks - filled));
      }
      return products;
    }
    const Blocking grid = over(levels[index].blocking, levels[index + 1].blocking);
    // A stage may write past its chunk, so one thread takes them in order.
    for (int64_t first = 0; first < blocks; first += kLongestSegment) {
      spread(grid, of_next.get(), first, int(std::min<int64_t>(kLongestSegment, blocks - first)),
             &products[first]);
    }
    return products;
  }

  void store_codes(uint8_t* stream, int bits, const int32_t* codes, int64_t first,
                   int count) const {
    if (stream) stages_.pack(codes, count, bits, stream + first / 8 * bits);
  }

  // Stores the levels from `index` up, and returns their products for each block of the level
  // below.
  Array choose_upper(const Level* levels, const LevelBuffer* buffers, int count, int index,
                     const float* reaches_below, float top) const {
    if (index == count) return products_above(buffers, count, index - 1, {}, top);
    Operands below{};
    below.blocking = over(buffers[index - 1].blocking, buffers[index].blocking);
    below.input = reaches_below, below.input_type = FloatType::kFloat32;
    KeyArray keys = WorkerPool(below, threads_).measure(false);
    // The key of a magnitude is its own bits.
    const float* reaches = reinterpret_cast<const float*>(keys.from(0).highest);
    Array products = choose_upper(levels, buffers, count, index + 1, reaches, top);
    for_each_chunk(below.blocking.blocks(), [&](int64_t first, int length) {
      Chunk<int32_t> codes;
      level_stages_.choose_upper(nesting_, levels[index], element_, reaches + first, length, codes,
                                 &products[first]);
      store_codes(buffers[index].codes, levels[index].format.bits, codes, first, length);
    });
    return products_above(buffers, count, index - 1, products, top);
  }

  Array means() const {
    const Blocking& blocking = operands_.blocking;
    const float unit = mean_unit(blocking);
    int64_t runs = ceil_div(blocking.block[0] * blocking.block[1] * blocking.block[2], kSummedRun);
    Array sums = array_of(blocks_ * runs);
    for_each_chunk(blocks_ * runs, [&](int64_t first, int count) {
      for (int64_t i = first; i < first + count; ++i) {
        sums[i] = sum_of_magnitudes(operands_, unit, i / runs, i % runs);
      }
    });
    for (int64_t terms; (terms = runs) > 1;) {
      runs = ceil_div(terms, kSummedRun);
      for (int64_t i = 0; i < blocks_ * runs; ++i) {
        sums[i] = sum_of_run(&sums[i / runs * terms], terms, i % runs);
      }
    }
    for (int64_t i = 0; i < blocks_; ++i) sums[i] = mean_of(blocking, unit, i, sums[i]);
    return sums;
  }

  void choose_factors() {
    const bool is_mean = nesting_.fit == Fit::kMean, has_bias = nesting_.bias_count > 0;
    KeyArray keys;
    if (is_mean) keys.reset(blocks_, false);
    if (!is_mean) keys = WorkerPool(operands_, threads_).measure(nesting_.needs_lowest());
    const Array reaches = is_mean ? means() : array_of(blocks_);
    const Array biases = array_of(blocks_, has_bias);
    const auto finest = [&](int64_t first, int count) -> FinestBlocks {
      return {
          &operands_, first, count, keys.from(first), {from(reaches, first), from(biases, first)}};
    };
    const auto fit = [&](int64_t first, int count) {
      level_stages_.fit(nesting_, element_, finest(first, count));
    };
    if (!is_mean) for_each_chunk(blocks_, fit, chunk_of_blocks());

    const LevelBuffers& levels = call_.levels;
    factors_.scale = choose_upper(nesting_.scales, levels.scales, nesting_.scale_count, 1,
                                  reaches.get(), global_);
    if (has_bias) {
      factors_.bias =
          choose_upper(nesting_.biases, levels.biases, nesting_.bias_count, 1, biases.get(), 1);
    }
    factors_.zero = array_of(blocks_, nesting_.has_zero_point);
    factors_.inverse = array_of(blocks_, nesting_.division != Division::kExact);
    factors_.shift = array_of(blocks_, has_bias && factors_.inverse);
    const auto choose = [&](int64_t first, int count) {
      Chunk<int32_t> scale_codes, bias_codes;
      const FactorArrays factors{from(factors_.scale, first), from(factors_.bias, first),
                                 from(factors_.zero, first), from(factors_.shift, first),
                                 from(factors_.inverse, first)};
      level_stages_.choose_finest(nesting_, element_, finest(first, count), factors, scale_codes,
                                  bias_codes);
      store_codes(levels.scales[0].codes, nesting_.scales[0].format.bits, scale_codes, first,
                  count);
      store_codes(levels.biases[0].codes, nesting_.biases[0].format.bits, bias_codes, first, count);
      if (!operands_.zero_points) return;
      for (int i = 0; i < count; ++i) scale_codes[i] = integer::code_of(element_, factors.zero[i]);
      store_codes(operands_.zero_points, element_.bits, scale_codes, first, count);
    };
    for_each_chunk(blocks_, choose, chunk_of_blocks());
  }

  Array load_products(const Level* levels, const LevelBuffer* buffers, int count, float top) const {
    Array products;
    for (int index = count - 1; index >= 0; --index) {
      products = products_above(buffers, count, index, products, top);
      const int bits = levels[index].format.bits;
      for_each_chunk(buffers[index].blocking.blocks(), [&](int64_t first, int length) {
        Chunk<int32_t> codes;
        stages_.unpack(buffers[index].codes + first / 8 * bits, length, bits, codes);
        level_stages_.multiply_level(levels[index], codes, length, &products[first]);
      });
    }
    return products;
  }

  void load_factors() {
    const LevelBuffers& levels = call_.levels;
    factors_.scale = load_products(nesting_.scales, levels.scales, nesting_.scale_count, global_);
    factors_.bias = load_products(nesting_.biases, levels.biases, nesting_.bias_count, 1);
    factors_.zero = array_of(blocks_, nesting_.has_zero_point);
    for (int64_t block = 0; factors_.zero && block < blocks_; ++block) {
      factors_.zero[block] = load_zero(element_, operands_, operands_.float_zero_points, block);
    }
  }

  // Under plain, positive scales over long runs, the stages of simple schemes convert a chunk.
  // Returns whether they did.
  bool convert_directly(int64_t first, int count) const {
    const Codec& element = recipe_.cast.element->codec;
    const Blocking& blocking = operands_.blocking;
    const int64_t run = blocking.block[2];
    const Values x = values_from(operands_.input_type, operands_.input, first);
    const Values y = values_from(operands_.output_type, operands_.output, first);
    if (factors_.bias || factors_.zero || factors_.inverse || !is_equal_runs(blocking) ||
        run % kCoarse != 0 || count % kPadding != 0 || operands_.mask ||
        blocking.row_length != blocking.elements() || element.rounding == Rounding::kStochastic ||
        x.type == FloatType::kFloat64 || y.type == FloatType::kFloat64) {
      return false;
    }
    const float* of_blocks = &factors_.scale[first / run];
    const int64_t blocks = (first + count - 1) / run + 1 - first / run;
    if (!std::all_of(of_blocks, of_blocks + blocks, [](float scale) { return scale > 0; }))
      return false;
    float scales[kChunk / kCoarse + kPadding];
    const int entries = count / kCoarse, length = int(std::min<int64_t>(run, kChunk) / kCoarse);
    const int head = int(std::min<int64_t>(run - first % run, count) / kCoarse);
    if (length > 1) stages_.repeat(of_blocks, head, length, entries, scales);

    Factors factors{};
    factors.scales = length > 1 ? scales : of_blocks, factors.largest = largest_float(y.type);
    factors.is_coarse = factors.is_ordinary = factors.are_positive = true;
    factors.zero_point = ZeroPoint::kNone, factors.infinities = Infinities::kOverflow;
    factors.lookahead = {kChunk / 4, 0};
    Chunk<int32_t> buffer;
    uint8_t* const stream = operands_.codes ? operands_.codes + first / 8 * element.bits : nullptr;
    const bool is_in_place = element.bits == 4 || element.bits == 8;
    const Codes codes = is_in_place ? Codes{stream, element.bits} : Codes{buffer, 32};
    if (call_.operation == Operation::kFakeQuantize) {
      stages_.round(element, factors, x, count, y, nullptr);
    } else if (call_.operation == Operation::kQuantize) {
      stages_.encode(element, factors, x, count, codes);
      if (!is_in_place) stages_.pack(buffer, count, element.bits, stream);
    } else {
      if (!is_in_place) stages_.unpack(stream, count, element.bits, buffer);
      stages_.decode(element, factors, codes, count, y);
    }
    return true;
  }

  // The elements pass through one chunk of floats, which a plain cast rounds, encodes or decodes.
  void convert(int64_t first, int64_t end) const {
    const Operation operation = call_.operation;
    const bool encodes = operation != Operation::kDequantize,
               decodes = operation != Operation::kQuantize;
    const bool needs_scale = decodes || !factors_.inverse;
    Operands cast = operands_;
    cast.input_type = cast.output_type = FloatType::kFloat32;
    std::unique_ptr<Worker> worker;
    Chunk<float> values, scales, biases, zeros, shifts, inverses;
    while (first < end) {
      int64_t stop = first + kChunk;
      stop = stop >= end ? end : byte_boundary_before(operands_.blocking, stop);
      const int count = int(stop - first);
      if (convert_directly(first, count)) {
        first = stop;
        continue;
      }
      const auto spread_into = [&](float* to, const Array& of_blocks, bool is_needed = true) {
        if (of_blocks && is_needed) spread(operands_.blocking, of_blocks.get(), first, count, to);
        return of_blocks && is_needed ? to : nullptr;
      };
      const FactorArrays factors{
          spread_into(scales, factors_.scale, needs_scale),
          spread_into(biases, factors_.bias, needs_scale), spread_into(zeros, factors_.zero),
          spread_into(shifts, factors_.shift), spread_into(inverses, factors_.inverse)};
      if (encodes) {
        const Values x = values_from(operands_.input_type, operands_.input, first);
        stages_.widen(x.type, x.data, count, values);
        level_stages_.to_elements(nesting_, factors, count, values);
      }
      cast.input = cast.output = as_tensor(values, first);
      if (!worker) worker = std::make_unique<Worker>(cast, stages_);
      worker->convert(operation, recipe_.cast, first, stop, /*fetches_next=*/false);
      if (decodes) {
        const Values y = values_from(operands_.output_type, operands_.output, first);
        level_stages_.from_elements(nesting_, factors, largest_float(y.type), count, values);
        stages_.narrow(y.type, values, count, y.data);
      }
      first = stop;
    }
  }

  const LevelRecipe& recipe_;
  const Nesting& nesting_;
  const Codec& element_;
  const LevelCall& call_;
  const Operands& operands_;
  const int64_t blocks_;
  const float global_;
  const int threads_;
  const Stages& stages_ = FB_ACTIVE_ISA(kStages);
  const LevelStages& level_stages_ = FB_ACTIVE_ISA(kLevelStages);
  BlockFactors<Array> factors_;
};

// Slabs cut the outermost axis. Each holds a multiple of eight blocks of every level along that
// axis, so that it starts a byte of every stream.
class Slabs {
 public:
  Slabs(const LevelRecipe& recipe, const LevelCall& call) : recipe_(recipe), call_(call) {
    const Blocking& blocking = call.operands.blocking;
    while (axis_ < 2 && blocking.sizes[axis_] == 1) ++axis_;
    size_ = blocking.sizes[axis_], inner_ = blocking.elements() / size_;
    int64_t unit = 1;
    const auto keep_whole = [&](int64_t length) {
      const int64_t factor = length / std::gcd(unit, length);
      unit = factor > size_ / unit ? size_ : unit * factor;
    };
    const Nesting& nesting = recipe.nesting;
    for (int i = 0; i < nesting.scale_count; ++i)
      keep_whole(8 * call.levels.scales[i].blocking.block[axis_]);
    for (int i = 0; i < nesting.bias_count; ++i)
      keep_whole(8 * call.levels.biases[i].blocking.block[axis_]);
    if (axis_ == 2 && pads_rows()) keep_whole(blocking.row_length);
    if (const int64_t run = call.rotation.length) keep_whole(run / std::gcd(run, inner_));
    length_ = unit * std::max<int64_t>(kTaskElements / inner_ / unit, 1);
  }

  int64_t count() const { return ceil_div(size_, length_); }

  LevelCall operator[](int64_t index) const {
    const int64_t start = index * length_, first = start * inner_;
    const int64_t size = std::min(length_, size_ - start);
    const auto narrow = [&](Blocking& blocking) {
      const int64_t first_block =
          start / blocking.block[axis_] * (blocking.blocks() / blocking.grid[axis_]);
      blocking.sizes[axis_] = size, blocking.grid[axis_] = ceil_div(size, blocking.block[axis_]);
      return first_block;
    };
    const auto skip = [](uint8_t*& stream, int64_t entries, int bits) {
      if (stream) stream += entries / 8 * bits;
    };
    LevelCall slab = call_;
    const Nesting& nesting = recipe_.nesting;
    for (int i = 0; i < nesting.scale_count; ++i) {
      LevelBuffer& level = slab.levels.scales[i];
      skip(level.codes, narrow(level.blocking), nesting.scales[i].format.bits);
    }
    for (int i = 0; i < nesting.bias_count; ++i) {
      LevelBuffer& level = slab.levels.biases[i];
      skip(level.codes, narrow(level.blocking), nesting.biases[i].format.bits);
    }
    Operands& o = slab.operands;
    const int bits = recipe_.cast.element->codec.bits;
    const int64_t row_length = o.blocking.row_length;
    skip(o.zero_points, narrow(o.blocking), o.float_zero_points ? 32 : bits);
    if (!pads_rows()) skip(o.codes, first, bits), o.blocking.row_length = o.blocking.elements();
    if (pads_rows()) o.codes += first / row_length * packed_bytes(row_length, bits);
    if (o.input) o.input = values_from(o.input_type, o.input, first).data;
    if (o.output) o.output = values_from(o.output_type, o.output, first).data;
    if (o.mask) o.mask += first;
    o.offset += first;
    return slab;
  }

 private:
  bool pads_rows() const {
    return call_.operands.blocking.row_length != call_.operands.blocking.elements();
  }

  const LevelRecipe& recipe_;
  const LevelCall& call_;
  int axis_ = 0;
  int64_t size_, inner_, length_;
};

// Points the call at a rotated float32 copy of its input, and at the same memory for its result.
Array rotate_input(LevelCall& call, int threads) {
  Operands& o = call.operands;
  const int64_t elements = o.blocking.elements();
  Array values = array_of(elements);
  if (call.operation != Operation::kDequantize) {
    rotate({call.rotation, false, 1, elements, o.input_type, FloatType::kFloat32, o.input,
            values.get()},
           threads);
  }
  o.input = o.output = values.get();
  o.input_type = o.output_type = FloatType::kFloat32;
  return values;
}

void run_rotated(const LevelRecipe& recipe, const LevelCall& call, float global, int threads) {
  if (!call.rotation.length) return Passes(recipe, call, global, threads).run();
  LevelCall inner = call;
  const Array values = rotate_input(inner, threads);
  Passes(recipe, inner, global, threads).run();
  if (call.operation == Operation::kQuantize) return;
  const Operands& o = call.operands;
  rotate({call.rotation, true, 1, o.blocking.elements(), FloatType::kFloat32, o.output_type,
          values.get(), o.output},
         threads);
}

float largest_magnitude(const LevelCall& call, int threads) {
  const Operands& o = call.operands;
  const int64_t elements = o.blocking.elements();
  if (!call.rotation.length)
    return measure_tensor(o.input_type, o.input, elements, false, threads).highest;
  std::vector<int32_t> keys(threads);
  runtime::parallel_for(threads, ceil_div(elements, kTaskElements), [&](int64_t task, int thread) {
    const int64_t first = task * kTaskElements, count = std::min(kTaskElements, elements - first);
    LevelCall part = call;
    part.operands =
        as_one_block(o.input_type, values_from(o.input_type, o.input, first).data, count);
    const Array values = rotate_input(part, 1);
    const float found = measure_tensor(FloatType::kFloat32, values.get(), count, false, 1).highest;
    keys[thread] = std::max(keys[thread], bits_of(found));
  });
  return bit_cast<float>(*std::max_element(keys.begin(), keys.end()));
}

float global_scale(const LevelRecipe& recipe, const LevelCall& call, int threads) {
  const Nesting& nesting = recipe.nesting;
  const Operands& o = call.operands;
  if (!nesting.has_global) return 1;
  if (call.operation == Operation::kDequantize) return *o.global;
  const float global = o.given_global.is_present
                           ? accept_global(o.given_global.at(0))
                           : derive_global(nesting.global_target, largest_magnitude(call, threads));
  if (o.global) store_global(nesting.scales[0].format.bits, o, global);
  return global;
}

}  // namespace

void run(const LevelRecipe& recipe, const LevelCall& call, int threads) {
  const float global = global_scale(recipe, call, threads);
  const Operands& operands = call.operands;
  if (call.operation == Operation::kQuantize && operands.zero_points) {
    std::memset(operands.zero_points, 0, zero_point_bytes(recipe.cast.element->codec, operands));
  }
  const Slabs slabs(recipe, call);
  if (slabs.count() < 2 * threads) return run_rotated(recipe, call, global, threads);
  runtime::parallel_for(threads, slabs.count(),
                        [&](int64_t index, int) { run_rotated(recipe, slabs[index], global, 1); });
}

}  // namespace fewbits::quant::cpu
