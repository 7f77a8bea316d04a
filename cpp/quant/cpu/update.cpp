// Shares an update out among threads. A task decodes some thousands of elements of one entry,
// evaluates the expression on them, and rounds the results while they are still in cache.
#include "quant/cpu/pool.h"
#include "quant/cpu/prefetch.h"
#include "quant/cpu/segments.h"
#include "quant/update_backends.h"

namespace fewbits::quant::cpu {
namespace {

// A few strips fit in L1 together, and a task's values in L2.
constexpr int64_t kStrip = 512, kTask = 8 * 1024;
// A thread takes this many tasks in a row, so that it can fetch the next one's memory.
constexpr int64_t kTasksInTurn = 8;

struct Task {
  const UpdateEntry* entry;
  int64_t first, end;
};

// A task takes whole rows, or a piece of a long one. Rows that end with their runs count as one.
void add_tasks(const UpdateEntry& entry, int width, std::vector<Task>& tasks) {
  const int64_t elements = entry.rows * entry.length;
  const int64_t length = entry.length % width == 0 ? elements : entry.length;
  const int64_t band = std::max<int64_t>(kTask / length, 1) * length;
  for (int64_t start = 0; start < elements; start += band) {
    const int64_t end = std::min(start + band, elements);
    for (int64_t first = start; first < end; first += kTask) {
      tasks.push_back({&entry, first, std::min(first + kTask, end)});
    }
  }
}

Blocking blocking_of(const UpdateForm& form, const UpdateEntry& entry) {
  const int64_t elements = entry.rows * entry.length;
  const bool pads_rows = form.is_packed && entry.length * form.bits() % 8 != 0;
  const int64_t length = form.run && entry.length % form.run != 0 ? entry.length : elements;
  return make_blocking({1, elements / length, length},
                       {1, 1, form.run ? std::min<int64_t>(form.run, length) : length},
                       pads_rows ? entry.length : elements);
}

int64_t blocks_before(const Blocking& b, int64_t element) {
  return element / b.sizes[2] * b.grid[2] + element % b.sizes[2] / b.block[2];
}

// Returns where a whole array would start, if `part` held its entries from `first` on.
template <class Entry>
Entry* as_whole(Entry* part, int64_t first) {
  return reinterpret_cast<Entry*>(reinterpret_cast<uintptr_t>(part) - first * sizeof(Entry));
}

// Does one thread's tasks.
class Updater {
 public:
  Updater(const Update& update, const UpdateNumbers& numbers)
      : update_(update),
        numbers_(numbers),
        stages_(FB_ACTIVE_ISA(kStages)),
        interpret_(expression::active_interpreter()),
        worker_(operands_, stages_),
        coefficients_(update.coefficients->result_count * kStrip),
        scratch_(scratch_floats(*update.program, kStrip)) {}

  void run(const Task& task) {
    if (task.entry != entry_) start(*task.entry);
    for (size_t i = 0; i < update_.arguments.size(); ++i) read(i, task);
    evaluate(task);
    for (size_t i = 0; i < update_.results.size(); ++i) write(i, task);
    stages_.fence();
  }

 private:
  void start(const UpdateEntry& entry) {
    entry_ = &entry;
    float numbers[1 + UpdateNumbers::kMost] = {entry.count.read()};
    float coefficients[expression::kMostInstructions];
    for (int i = 0; i < update_.number_count; ++i) numbers[1 + i] = numbers_.numbers[i].read();
    expression::evaluate(*update_.coefficients, numbers, coefficients);
    for (int i = 0; i < update_.coefficients->result_count; ++i) {
      std::fill_n(&coefficients_[i * kStrip], kStrip, coefficients[i]);
    }
  }

  void aim_at(const UpdateForm& form, UpdateEntry::Memory memory) {
    operands_ = {};
    operands_.blocking = blocking_of(form, *entry_);
    operands_.scales = memory.scales;
    if (form.is_packed) operands_.codes = static_cast<uint8_t*>(memory.data);
  }

  void read(int index, const Task& task) {
    const UpdateForm& form = update_.arguments[index];
    const UpdateEntry::Memory memory = entry_->arguments[index];
    if (!form.is_packed) {
      return stages_.widen(form.type, values_from(form.type, memory.data, task.first).data,
                           task.end - task.first, values_[index]);
    }
    aim_at(form, memory);
    operands_.output = as_whole<float>(values_[index], task.first);
    worker_.convert(Operation::kDequantize, *form.recipe, task.first, task.end, false);
  }

  // Unless it is inlined, GCC drops a function that only prefetches.
  FB_INLINE void prefetch_strip(int index, int64_t first) const {
    const UpdateForm& form = update_.arguments[index];
    const int bits = form.is_packed ? form.bits() : 8 * bytes_of(form.type);
    for (int64_t bit = first * bits; bit < (first + kStrip) * bits; bit += 512) {
      prefetch_past(entry_->arguments[index].data, bit / 8);
    }
  }

  // The results take the places of the first arguments.
  void evaluate(const Task& task) {
    const int64_t count = task.end - task.first;
    const int tensors = update_.arguments.size();
    float* strips[UpdateEntry::kMostArguments + expression::kMostInstructions];
    for (int i = 0; i < update_.coefficients->result_count; ++i) {
      strips[tensors + i] = &coefficients_[i * kStrip];
    }
    for (int64_t start = 0; start < count; start += kStrip) {
      for (int i = 0; i < tensors; ++i) {
        strips[i] = values_[i] + start;
        prefetch_strip(i, task.end + start);
      }
      interpret_(*update_.program, strips, strips, std::min(kStrip, count - start),
                 scratch_.data());
    }
  }

  void write(int index, const Task& task) {
    const UpdateForm& form = update_.results[index];
    const UpdateEntry::Memory memory = entry_->results[index];
    if (!form.recipe) {
      return stages_.narrow(form.type, values_[index], task.end - task.first,
                            values_from(form.type, memory.data, task.first).data);
    }
    aim_at(form, memory);
    operands_.input = as_whole<float>(values_[index], task.first);
    operands_.stored_seed = numbers_.seed;
    operands_.offset = entry_->offset + index * UpdateEntry::kStreamLength;
    if (!form.is_packed) operands_.output = memory.data, operands_.output_type = form.type;
    if (form.run) choose_scales(form, task);
    if (form.least > 0) raise(form, task, values_[index]);
    worker_.convert(form.is_packed ? Operation::kQuantize : Operation::kFakeQuantize, *form.recipe,
                    task.first, task.end, false);
  }

  void choose_scales(const UpdateForm& form, const Task& task) {
    const int64_t first = blocks_before(operands_.blocking, task.first);
    const int64_t end = blocks_before(operands_.blocking, task.end);
    if (!form.is_packed) operands_.scales = as_whole<uint8_t>(scales_, first * form.scale_bytes());
    keys_.reset(end - first, false);
    worker_.measure(task.first, task.end, first, keys_.from(0));
    worker_.choose(*form.recipe, 1, first, end, keys_.from(0));
  }

  void raise(const UpdateForm& form, const Task& task, float* values) const {
    const Scaling& scaling = form.recipe->scaling;
    const auto scale_of = [&](int64_t block) {
      return scale_value<float>(scaling, read_code(operands_.scales, block, scaling.format.bits));
    };
    for_each_segment(operands_.blocking, task.first, task.end - task.first, [&](Segment segment) {
      float* x = values + segment.offset;
      for (int64_t block = segment.first_block; segment.count > 0; ++block) {
        const int count = std::min(segment.length, segment.count);
        stages_.raise(floor_under(form.least, form.run ? scale_of(block) : 1), count, x);
        x += count, segment.count -= count;
      }
    });
  }

  const Update& update_;
  const UpdateNumbers& numbers_;
  const Stages& stages_;
  const expression::Evaluate interpret_;
  const UpdateEntry* entry_ = nullptr;
  Operands operands_{};
  Worker worker_;
  KeyArray keys_;
  std::vector<float> coefficients_, scratch_;
  alignas(64) float values_[UpdateEntry::kMostArguments][kTask + kPadding] = {};
  // A fake quantization keeps its scales here. Each element may be a row, and so have its own.
  alignas(64) uint8_t scales_[kTask * sizeof(float)];
};

}  // namespace

void run(const Update& update, const std::vector<UpdateEntry>& entries,
         const UpdateNumbers& numbers, int threads) {
  std::vector<Task> tasks;
  for (const UpdateEntry& entry : entries) add_tasks(entry, update.width(), tasks);
  std::vector<std::unique_ptr<Updater>> updaters(std::max(threads, 1));
  const int64_t count = tasks.size();
  const int64_t turn = std::clamp<int64_t>(count / (4 * updaters.size()), 1, kTasksInTurn);
  runtime::parallel_for(updaters.size(), ceil_div(count, turn), [&](int64_t index, int thread) {
    if (!updaters[thread]) updaters[thread] = std::make_unique<Updater>(update, numbers);
    for (int64_t i = index * turn; i < std::min(count, (index + 1) * turn); ++i) {
      updaters[thread]->run(tasks[i]);
    }
  });
}

}  // namespace fewbits::quant::cpu
