// Writes the constants of an update's kernel, and launches it on a few entries at a time.
#include "quant/cuda/launch.h"
#include "quant/cuda/update_arguments.h"
#include "quant/update_backends.h"

namespace fewbits::quant::cuda {
namespace {

using Entries = std::vector<const UpdateEntry*>;

// Defines the struct `Form` in a namespace of that name.
std::string form_in(const std::string& name, const UpdateForm& form) {
  std::string text =
      concat("namespace ", name, " {\n", form.recipe ? form.recipe->source : "",
             "struct Form {\n  static constexpr auto kType = FloatType(", int(form.type),
             ");\n  static constexpr bool kIsPacked = ", form.is_packed,
             ", kHasRecipe = ", form.recipe != nullptr, ";\n");
  if (form.recipe) {
    const Codec& element = form.recipe->element->codec;
    text += concat(
        "  static constexpr int kRun = ", form.run, ", kBits = ", form.bits(),
        ", kScaleBits = ", 8 * form.scale_bytes(),
        ";\n  static constexpr float kLeast = ", literal(form.least),
        "f;\n  static constexpr auto kEncoder = cuda::Encoder(", int(minifloat_encoder(element)),
        ");\n  static constexpr bool kIgnoresTinyQuotients = ", ignores_tiny_quotients(element),
        ";\n  static FB_INLINE Codec element() { return ", name,
        "::element(); }\n  static FB_INLINE Scaling scaling() { return ", name, "::scaling(); }\n");
  }
  return text + "};\n}\n";
}

// Defines each form, and the list of them all.
std::string forms_as(const std::string& list, const std::vector<UpdateForm>& forms) {
  std::string text, names;
  for (size_t i = 0; i < forms.size(); ++i) {
    text += form_in(concat(list, i), forms[i]);
    names += concat(i ? ", " : "", list, i, "::Form");
  }
  return concat(text, "using ", list, " = cuda::Forms<", names, ">;\n");
}

// Says whether each span is whole, can be moved as vectors, and starts on a counter of Philox.
bool is_regular(const UpdateEntry& entry) {
  const auto fits = [](UpdateEntry::Memory memory) { return is_aligned(memory.data); };
  return entry.length % kUpdateSpan == 0 && entry.offset % 8 == 0 &&
         std::all_of(std::begin(entry.arguments), std::end(entry.arguments), fits) &&
         std::all_of(std::begin(entry.results), std::end(entry.results), fits);
}

// A row is padded, so that the lanes which share a scale are a power of two within one warp.
int64_t spans_per_row(const UpdateEntry& entry, int width) {
  const int64_t spans = ceil_div(entry.length, kUpdateSpan);
  return entry.length < width ? next_power_of_two(spans) : round_up(spans, width / kUpdateSpan);
}

// Returns the arguments of __launch_bounds__. On an H100, six blocks make AdamW on bfloat16 7%
// faster than four do. Other updates would spill, and float32 is bound by memory anyway.
std::string bounds_for(const Update& update, bool is_regular) {
  const bool is_small =
      update.arguments[0].type == FloatType::kBfloat16 && update.arguments.size() <= 4;
  return std::to_string(kUpdateThreads) + (!is_regular ? ", 2" : is_small ? ", 6" : ", 4");
}

void launch(const Update& update, const std::string& definitions, const UpdateEntry* const* entries,
            int count, const UpdateNumbers& numbers, runtime::Stream& stream) {
  // More rounds spread the cost of finding the entry and its coefficients, but leave a longer tail.
  constexpr int kMostRounds = 8, kFewestBlocksPerSm = 32;
  UpdateArguments arguments{};
  arguments.shared = numbers;
  int64_t spans[UpdateArguments::kMostEntries], all_spans = 0, blocks = 0;
  for (int i = 0; i < count; ++i) {
    const int64_t per_row = spans_per_row(*entries[i], update.width());
    all_spans += spans[i] = entries[i]->rows * per_row;
    require(spans[i] >> 31 == 0, "the tensor is too large for one launch: split it");
    arguments.entries[i] = *entries[i];
    arguments.spans_per_row[i] = divisor(per_row);
  }
  const int64_t fewest_blocks = kFewestBlocksPerSm * stream.gpu().multiprocessors;
  arguments.rounds =
      std::clamp<int64_t>(all_spans / (kUpdateThreads * fewest_blocks), 1, kMostRounds);
  for (int i = 0; i < UpdateArguments::kMostEntries; ++i) {
    arguments.first_blocks[i] = blocks;
    if (i < count) blocks += ceil_div(spans[i], kUpdateThreads * arguments.rounds);
  }

  int stored_numbers = 0;
  for (int i = 0; i < update.number_count; ++i) {
    stored_numbers |= (numbers.numbers[i].stored != nullptr) << i;
  }
  Arguments seeded{};
  seeded.operands.stored_seed = numbers.seed;
  const bool are_regular = is_regular(*entries[0]);
  Source("update.cuh", seeded, stream)
      .define(definitions,
              "  using Program = program::Expression;\n"
              "  using Coefficients = coefficients::Expression;\n"
              "  using Read = ::Read;\n  using Written = ::Written;\n")
      .set("kIsRegular", are_regular)
      .set("kStoredNumbers", stored_numbers)
      .launch("update", blocks, kUpdateThreads, arguments, bounds_for(update, are_regular));
}

}  // namespace

std::string definitions_of(const Update& update) {
  return concat("namespace program {\n", update.source, "}\nnamespace coefficients {\n",
                update.coefficient_source, "}\n", forms_as("Read", update.arguments),
                forms_as("Written", update.results));
}

void run(const Update& update, const std::string& definitions,
         const std::vector<UpdateEntry>& entries, const UpdateNumbers& numbers,
         runtime::Stream& stream) {
  Entries of_each_kernel[2];
  for (const UpdateEntry& entry : entries) of_each_kernel[is_regular(entry)].push_back(&entry);
  for (const Entries& alike : of_each_kernel) {
    for (size_t first = 0; first < alike.size(); first += UpdateArguments::kMostEntries) {
      const int count = std::min<size_t>(alike.size() - first, UpdateArguments::kMostEntries);
      launch(update, definitions, &alike[first], count, numbers, stream);
    }
  }
}

}  // namespace fewbits::quant::cuda
