// A Recipe holds everything about a quantization that does not depend on the tensor. The back ends
// that run one are declared here too.
#pragma once

#include <memory>
#include <string>

#include "quant/forms.h"
#include "quant/host_codec.h"
#include "quant/operands.h"
#include "runtime/stream.h"

namespace fewbits::quant {

struct Recipe {
  using SharedCodec = std::shared_ptr<const HostCodec>;

  // `own_element` rounds in the format's own way, for the mse rule.
  Recipe(SharedCodec element, SharedCodec own_element, const HostCodec& scale_format,
         const Scaling& scaling);

  SharedCodec element;
  SharedCodec own_element;
  Scaling scaling;
  // These define element() and scaling() for NVRTC.
  std::string source;
  std::string own_source;
};

// Checks that the block fits the sizes, and works out the rest.
Blocking make_blocking(const int64_t (&sizes)[3], const int64_t (&block)[3], int64_t row_length);
Operands as_one_block(FloatType type, const void* input, int64_t count);

// A back end's fake quantization finds its own room for the scales and zero points. The caller
// holds a runtime::DefaultFloats.
namespace cpu {
void run(Operation operation, const Recipe& recipe, Operands operands, int threads);
void min_max(FloatType type, const void* input, int64_t count, void* output, int threads);
// Fills the scales and zero points from the given ones, and touches no codes.
void store_scales(const Recipe& recipe, Operands operands);
}  // namespace cpu

namespace cuda {
void run(Operation operation, const Recipe& recipe, Operands operands, runtime::Stream& stream);
void min_max(FloatType type, const void* input, int64_t count, void* output,
             runtime::Stream& stream);
void store_scales(const Recipe& recipe, const Operands& operands, runtime::Stream& stream);
// A form that is not wanted has no recipe.
void quantize_forms(const Recipe* const (&recipes)[2], const Forms& forms, runtime::Stream& stream);
// Returns whether the last bit of a quotient under 2^-60 can never change its code.
bool ignores_tiny_quotients(const Codec& codec);
}  // namespace cuda

// These give the bytes that the scales take, the global one included, and place them in memory.
int64_t scale_bytes(const Scaling& scaling, const Blocking& blocking);
void place_scales(const Scaling& scaling, void* memory, Operands& operands);

// These do the same for the scales and zero points together.
int64_t scratch_bytes(const Recipe& recipe, const Operands& operands);
void place_scratch(const Recipe& recipe, void* memory, Operands& operands);

}  // namespace fewbits::quant
