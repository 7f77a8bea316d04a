// These two kernels quantize a matrix and its transpose from one read, or a stack of matrices.
//
//   measure_forms  finds the largest magnitudes that reach beyond a tile: a line's or the tensor's
//   convert_forms  derives the scales, and writes the codes of both forms, each along its own
//   lines,
//                  or else their values for a product that would have to widen the codes
//
// Tile:  a block of threads has 128 x 128 elements in shared memory (form_tile.cuh).
// Speed: memory is the limit up to about 40 instructions an element, for the two forms together.
//        Stochastic rounding takes more.
//
// The Config has a Config for each form, as Straight and Transposed, or else Absent.
#pragma once

#include "quant/cuda/fast_path.cuh"
#include "quant/cuda/form_tile.cuh"
#include "quant/cuda/form_values.cuh"
#include "quant/cuda/hifloat8_table.cuh"
#include "quant/cuda/tally.cuh"

namespace fewbits::quant::cuda {

struct Absent {
  static constexpr bool kExists = false, kTallies = false, kLooksUpCodes = false, kIsRagged = false;
  static constexpr FormBlock kBlock = FormBlock::kRun;
};

// Four blocks leave a thread 64 registers, which is too few where lines end within a rotation's run
// or a draw of random bits. Shared memory has room for three blocks of float32 elements.
template <class Config>
inline constexpr int kFormBlocksPerSm =
    bytes_of(Config::kInput) == 2 && !Config::Transposed::kIsRagged ? 4 : 3;

// The bits of magnitudes sort as they do, with NaN last.
FB_INLINE void raise_key(uint32_t* key, float size) { atomicMax(key, bit_cast<uint32_t>(size)); }

template <class Config>
using TileOf = FormTile<Config::kInput, Config::kIsStack>;

// These are the keys of the tile's matrix, or of the whole stack for a global scale.
template <class Config, class Tile>
FB_INLINE uint32_t* tensor_keys_of(const FormArguments& arguments, const Tile& tile) {
  const int64_t matrix = Config::kBlock == FormBlock::kTensor ? tile.matrix() : 0;
  return arguments.tensor_keys[Config::kSide] + matrix * kTensorKeys;
}

template <class Config, class Tile>
FB_INLINE void measure_form(const FormArguments& arguments, const Tile& tile) {
  if constexpr (Config::kExists) {
    constexpr int kSide = Config::kSide;
    if (Config::kBlock != FormBlock::kLine && !Config::kMeasuresTensor) return;
    float of_tensor = 0;
    FB_UNROLL
    for (int step = 0; step < kFormSteps; ++step) {
      float size = tile.template span<Config>(arguments.forms.of[kSide], step).range(false).highest;
      of_tensor = Lanes<float>::at_least(of_tensor, size);
      if (Config::kBlock != FormBlock::kLine) continue;
      size = largest_of_lanes<1, kSpansPerLine>(size);
      const int32_t line = tile.first_line(kSide) + tile.line_at(step);
      if (tile.place() == 0 && line < tile.lines(kSide)) {
        raise_key(arguments.line_keys[kSide] + tile.lines_before(kSide) + line, size);
      }
    }
    if (!Config::kMeasuresTensor) return;
    of_tensor = largest_of_lanes<1, 32>(of_tensor);
    if (threadIdx.x % 32 == 0) {
      raise_key(tensor_keys_of<Config>(arguments, tile) + threadIdx.x / 32 * kTensorKeyPitch,
                of_tensor);
    }
  }
}

template <class Config>
FB_INLINE void measure_forms(const FormArguments& arguments) {
  // It starts from the end, so that the next kernel finds the start of the matrix in L2.
  const TileOf<Config> tile(arguments.forms, gridDim.x - 1 - blockIdx.x);
  tile.wait();
  measure_form<typename Config::Straight>(arguments, tile);
  measure_form<typename Config::Transposed>(arguments, tile);
}

// Stores the scales that the measuring pass decides, and returns the global one. A line's scale
// goes to the tables, so that it is derived only once.
template <class Config, class Tile>
FB_INLINE float prepare_form(const FormArguments& arguments, const Tile& tile) {
  float global = 1;
  if constexpr (Config::kExists) {
    constexpr int kSide = Config::kSide;
    constexpr bool kIsLine = Config::kBlock == FormBlock::kLine;
    const Scaling scaling = Config::scaling();
    const Form& form = arguments.forms.of[kSide];
    const Operands& operands = form.operands;
    const bool is_first = blockIdx.x == 0 && threadIdx.x == 0;
    float largest = 0;
    if (Config::kIsGivenLargest) {
      largest = magnitude(load_float<float>(Config::kInput, arguments.forms.largest, 0));
    } else if (scaling.has_global || Config::kBlock == FormBlock::kTensor) {
      const uint32_t key =
          tensor_keys_of<Config>(arguments, tile)[threadIdx.x % kFormWarps * kTensorKeyPitch];
      largest = largest_of_lanes<1, kFormWarps>(bit_cast<float>(key));
    }
    if (scaling.has_global) {
      global = derive_global(scaling.global_target, largest);
      if (!Config::kIsWidened && is_first) store_global(scaling.format.bits, operands, global);
    }
    if (Config::kIsWidened && is_first && form.wide_scale) {
      const float stored =
          Config::kBlock == FormBlock::kTensor
              ? derive_scale(scaling, Config::element(), {largest, largest}, global)
              : 1;
      *form.wide_scale = full_scale(scaling, global, stored);
    }
    if (Config::kBlock >= FormBlock::kLine && threadIdx.x / kFormTile == kSide) {
      const int32_t line = tile.first_line(kSide) + threadIdx.x % kFormTile;
      const bool exists = line < tile.lines(kSide);
      const int64_t index = kIsLine ? tile.lines_before(kSide) + line : tile.matrix();
      if (kIsLine) largest = exists ? bit_cast<float>(arguments.line_keys[kSide][index]) : 0;
      const float stored = derive_scale(scaling, Config::element(), {largest, largest}, global);
      if (!Config::kIsWidened && tile.first_place(kSide) == 0 && (kIsLine ? exists : line == 0)) {
        store_scale<Config>(operands, index, stored);
      }
      tile.tables().lines[kSide][threadIdx.x % kFormTile] = {full_scale(scaling, global, stored),
                                                             largest};
    }
    if constexpr (Config::kLooksUpCodes) {
      HiFloat8Table::fill(Config::element(), tile.tables().hifloat8_codes);
    }
    if constexpr (Config::kTallies || Config::kIsWidened) FormValues<Config>::fill(tile.tables());
  }
  return global;
}

template <class Tile>
FB_INLINE void measure_cells(const Tile& tile) {
  float size = 0;
  FB_UNROLL
  for (int step = 0; step < kFormSteps; ++step) {
    size = Lanes<float>::at_least(size, tile.row_span(step).range(false).highest);
  }
  size = largest_of_lanes<kSpansPerLine, 32>(size);
  const int lane = threadIdx.x % 32;
  if (lane < kSpansPerLine) tile.tables().cells[threadIdx.x / 32][lane] = size;
  __syncthreads();
}

// Returns the largest magnitude of the square that holds all the thread's spans.
template <class Config>
FB_INLINE float largest_of_square(const FormTables& tables) {
  constexpr int kCells = Config::kRun / kFormSpan;
  const int first = threadIdx.x / 32 / kCells * kCells, along = threadIdx.x % kSpansPerLine;
  float size = 0;
  FB_UNROLL
  for (int i = first; i < first + kCells; ++i) {
    size = Lanes<float>::at_least(size,
                                  Config::kSide ? tables.cells[along][i] : tables.cells[i][along]);
  }
  return largest_of_lanes<1, kCells>(size);
}

template <class Config, class Input>
FB_INLINE auto encode_span(const Operands& operands, const FormTables& tables, Place place,
                           const Input& x, LineScale block) {
  CodesOf<Config, Input> codes;
  if constexpr (Config::kLooksUpCodes) {
    float t[kFormSpan];
    divide_span<Config>(x, block.largest, block.scale, t);
    if (block.scale == block.scale) codes = HiFloat8Table::encode(tables.hifloat8_codes, t);
  } else if (!quantize_quickly<Config>(operands, place, x, block.largest, block.scale, &codes)) {
    convert_in_block<Config>(operands, place, x, {0, block.largest}, {block.scale, 0}, &codes);
  }
  return codes;
}

template <class Config, class Tile>
FB_INLINE void convert_form(const FormArguments& arguments, const Tile& tile, float global) {
  if constexpr (Config::kExists) {
    constexpr int kSide = Config::kSide, kRun = Config::kRun;
    constexpr bool kIsSquare = Config::kBlock == FormBlock::kSquare;
    const Form& form = arguments.forms.of[kSide];
    FormTables& tables = tile.tables();
    const int32_t length = tile.padded_length(kSide),
                  place = tile.first_place(kSide) + tile.place();
    const int32_t first_line = tile.first_line(kSide) + tile.line_at(0);
    const int32_t end_line = place < length ? tile.lines(kSide) : 0;
    float stored = 1;
    const auto choose = [&](int32_t row_of_blocks, float largest, bool stores) {
      const Scaling scaling = Config::scaling();
      stored = derive_scale(scaling, Config::element(), {largest, largest}, global);
      if (!Config::kIsWidened && stores && tile.place() % kRun == 0) {
        const int64_t above = tile.matrix() * ceil_div(tile.lines(kSide), kIsSquare ? kRun : 1);
        const int64_t index = (above + row_of_blocks) * ceil_div(length, kRun) + place / kRun;
        store_scale<Config>(form.operands, index, stored);
      }
      return LineScale{full_scale(scaling, global, stored), largest};
    };

    LineScale block;
    if constexpr (kIsSquare) {
      const bool is_first = first_line < end_line && first_line % kRun == 0;
      block = choose(first_line / kRun, largest_of_square<Config>(tables), is_first);
    }
    ThreadTally<Config> tally;
#pragma unroll 1
    for (int step = 0; step < kFormSteps; ++step) {
      const int32_t line = first_line + step * kLinesPerStep;
      const bool exists = line < end_line;
      const auto x = tile.template span<Config>(form, step);
      if constexpr (Config::kBlock == FormBlock::kRun) {
        block = choose(line, largest_of_lanes<1, kRun / kFormSpan>(x.range(false).highest), exists);
      } else if constexpr (!kIsSquare) {
        block = tables.lines[kSide][tile.line_at(step)];
      }
      const uint64_t element = (tile.lines_before(kSide) + line) * tile.length(kSide) + place;
      const uint64_t code = (tile.lines_before(kSide) + line) * length + place;
      constexpr int kStoredBits = Config::kIsWidened ? 16 : Config::kBits;
      const Place at{element, code / 8 * kStoredBits, kFormSpan, true};
      Span<Config::kWide, kFormSpan> wide;
      if (exists) {
        const auto codes = encode_span<Config>(form.operands, tables, at, x, block);
        float values[kFormSpan];
        if constexpr (!Config::kIsWidened) codes.store(form.operands.codes + at.code_byte);
        if constexpr (Config::kTallies || Config::kIsWidened) {
          FormValues<Config>::decode_span(tables, codes, values);
        }
        if constexpr (Config::kTallies) tally.add(form, x, block.largest, block.scale, values);
        if constexpr (Config::kIsWidened) wide = FormValues<Config>::widened(values, stored);
      }
      if constexpr (Config::kIsWidened) {
        // A lane may have used its place as scratch, and its neighbour now writes there.
        __syncwarp();
        const int32_t spans_left = (length - (place & ~kFormSpan)) / kFormSpan;
        wide.write_with_neighbour(form.operands.codes + at.code_byte, 0,
                                  line < tile.lines(kSide) ? spans_left : 0);
      }
    }
    if constexpr (Config::kTallies) tally.share(tables);
  }
}

template <class Config>
FB_INLINE void convert_forms(const FormArguments& arguments) {
  using Straight = typename Config::Straight;
  using Transposed = typename Config::Transposed;
  const TileOf<Config> tile(arguments.forms, blockIdx.x);
  const float globals[] = {prepare_form<Straight>(arguments, tile),
                           prepare_form<Transposed>(arguments, tile)};
  tile.wait();
  if (Straight::kBlock == FormBlock::kSquare || Transposed::kBlock == FormBlock::kSquare) {
    measure_cells(tile);
  }
  convert_form<Straight>(arguments, tile, globals[0]);
  convert_form<Transposed>(arguments, tile, globals[1]);
  if (Straight::kTallies || Transposed::kTallies) __syncthreads();
  if constexpr (Straight::kTallies) ThreadTally<Straight>::report(arguments.forms, tile.tables());
  if constexpr (Transposed::kTallies)
    ThreadTally<Transposed>::report(arguments.forms, tile.tables());
}

}  // namespace fewbits::quant::cuda
