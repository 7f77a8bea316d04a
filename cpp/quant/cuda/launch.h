// The host's code for every quantizing kernel shares these.
#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "quant/cuda/arguments.h"
#include "quant/recipe.h"
#include "runtime/errors.h"

namespace fewbits::quant::cuda {

// Writes the text of a kernel, which is a Config of constants and an entry point that passes it to
// a template.
class Source {
 public:
  Source(const char* header, const Arguments& arguments, runtime::Stream& stream)
      : stream_(stream),
        is_needed_(!stream.knows_next_kernel()),
        // The compiler is free to move the load of a seed, even ahead of the wait.
        is_programmatic_(stream.gpu().capability == 90 && !arguments.operands.stored_seed) {
    if (!is_needed_) return;
    text_.reserve(2048);
    append("#include \"quant/cuda/", header, "\"\nusing namespace fewbits::quant;\n");
    // The limit leaves room for the threads past the end.
    const int64_t reach = std::max(arguments.elements * (arguments.groups_per_row.value ? 8 : 1),
                                   arguments.pieces.count);
    constants_ = reach < (int64_t{1} << 31) - (1 << 20) ? "  using Index = uint32_t;\n"
                                                        : "  using Index = uint64_t;\n";
    set("kInput", "FloatType", arguments.operands.input_type);
  }

  Source& describe(const Recipe& recipe, const std::string& definitions, const Operands& operands) {
    if (!is_needed_) return *this;
    text_ += definitions;
    constants_ += "  static FB_INLINE Codec element() { return " + scope_ + "::element(); }\n";
    constants_ += "  static FB_INLINE Scaling scaling() { return " + scope_ + "::scaling(); }\n";
    set("kNeedsDouble", recipe.element->codec.needs_double);
    set("kScaleBits", recipe.scaling.format.bits);
    return set("kFloatZeros", operands.float_zero_points);
  }

  // Does that, and sets the constants that convert_span reads too.
  Source& describe_conversion(Operation operation, const Recipe& recipe, const Operands& operands);

  template <class Value>
  Source& set(const char* name, const char* type, Value value) {
    if (!is_needed_) return *this;
    ((constants_ += "  static constexpr auto ") += name) += " = ";
    (((constants_ += type) += '(') += std::to_string(static_cast<int64_t>(value))) += ");\n";
    return *this;
  }
  Source& set(const char* name, bool value) { return set(name, "bool", value); }
  Source& set(const char* name, int value) { return set(name, "int", value); }

  // Lets the next kernel set itself up while this one still waits for the one before.
  Source& brief() { return is_brief_ = true, *this; }

  // These go before the Config, and inside it.
  Source& define(const std::string& definitions, const std::string& members) {
    append(definitions);
    if (is_needed_) constants_ += members;
    return *this;
  }

  // What `describe` sets goes into a Config of its own, which is the main one's member `name`.
  template <class Describe>
  Source& nest(const char* name, Describe describe) {
    if (!is_needed_) return *this;
    std::string outer = std::exchange(constants_, "");
    scope_ = std::string("::") + name;
    append("namespace ", name, " {\n");
    describe();
    append("struct Config {\n", constants_, "};\n}\n");
    constants_ = outer + "  using " + name + " = " + std::exchange(scope_, "") + "::Config;\n";
    return *this;
  }

  // Gives each block that much dynamic shared memory.
  Source& share(int bytes) { return shared_bytes_ = bytes, *this; }

  template <class KernelArguments>
  void launch(const char* kernel, int64_t thread_blocks, int threads, KernelArguments& arguments,
              const std::string& bounds = "") {
    require(thread_blocks >> 31 == 0, "the tensor is too large for one launch: split it");
    append("struct Config {\n", constants_, "};\nextern \"C\" __global__ void __launch_bounds__(",
           bounds.empty() ? std::to_string(threads) : bounds, ") fewbits_", kernel,
           "(const __grid_constant__ cuda::", KernelArguments::kName,
           " arguments) {\n  cuda::start_after_previous_kernel<", is_brief_ ? "true" : "false",
           ">();\n  cuda::", kernel, "<Config>(arguments);\n}\n");
    runtime::LaunchShape shape;
    shape.grid[0] = static_cast<unsigned>(thread_blocks);
    shape.threads = threads;
    shape.shared_bytes = shared_bytes_;
    shape.programmatic_launch = is_programmatic_;
    void* pointers[] = {&arguments};
    stream_.launch(text_, shape, pointers);
  }

 private:
  template <class... Parts>
  void append(const Parts&... parts) {
    if (is_needed_) (text_.append(parts), ...);
  }

  runtime::Stream& stream_;
  // Writing the text takes half as long as a launch, so it is skipped where it would not be read.
  bool is_needed_;
  bool is_programmatic_, is_brief_ = false;
  int shared_bytes_ = 0;
  std::string text_, constants_, scope_;
};

int64_t next_power_of_two(int64_t n);
Divisor divisor(uint64_t value);
Arguments arguments_for(const Operands& operands);

bool is_aligned(const void* pointer);
bool is_aligned(const Operands& operands);
// Returns whether every span of that length, counted from the tensor's start, lies within one
// block.
bool spans_fit(const Blocking& blocking, int length);
bool pads_rows(const Blocking& blocking);
Lookup lookup_for(const Blocking& blocking);
// Names the quick code for a float format, if there is any.
Encoder minifloat_encoder(const Codec& codec);
// Names the quick code for quantizing to any format, if there is any.
Encoder encoder_for(const Recipe& recipe, const Operands& operands);

// Launches the kernel that measures blocks, and returns their keys.
uint32_t* measure(const Operands& operands, bool has_lowest, runtime::Stream& stream);

}  // namespace fewbits::quant::cuda
