// These back ends run an update, which quant/update.h describes.
#pragma once

#include <algorithm>
#include <vector>

#include "expression/cpu/program.h"
#include "quant/recipe.h"
#include "quant/update.h"

namespace fewbits::quant {

// This says how a tensor is held. A result that has a recipe and is not packed is fake-quantized.
struct UpdateForm {
  static constexpr int kShortestRun = 16, kLongestRun = 512;

  FloatType type;        // of its values
  const Recipe* recipe;  // It has no zero points and no global scale, and may be null.
  bool is_packed;
  int run;      // of elements along a row that share a scale: a power of two, or 0 for none
  float least;  // A result that must stay above zero has its least positive element here.

  int bits() const { return recipe->element->codec.bits; }
  int scale_bytes() const { return recipe->scaling.format.bits / 8; }
};

struct Update {
  const expression::Program *program, *coefficients;
  // These define each of the two as the struct `Expression`.
  std::string source, coefficient_source;
  int number_count;
  std::vector<UpdateForm> arguments, results;

  // Rows can be cut at every multiple of this.
  int width() const {
    int most = UpdateForm::kShortestRun;
    for (const UpdateForm& form : arguments) most = std::max(most, form.run);
    for (const UpdateForm& form : results) most = std::max(most, form.run);
    return most;
  }
};

namespace cpu {
void run(const Update& update, const std::vector<UpdateEntry>& entries,
         const UpdateNumbers& numbers, int threads);
}  // namespace cpu

namespace cuda {
// Writes the part of the kernel's source that is the same for every call.
std::string definitions_of(const Update& update);
void run(const Update& update, const std::string& definitions,
         const std::vector<UpdateEntry>& entries, const UpdateNumbers& numbers,
         runtime::Stream& stream);
}  // namespace cuda

}  // namespace fewbits::quant
