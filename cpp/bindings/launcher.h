// Runs all the kernels of a planned product in one call from Python.
#pragma once

#include <optional>

#include "bindings/fields.h"
#include "bindings/gemm_problem.h"
#include "bindings/quantizer.h"
#include "gemm/cpu/scratch.h"
#include "gemm/run_cpu.h"
#include "runtime/errors.h"
#include "runtime/floats.h"
#include "runtime/pages.h"

namespace fewbits::bindings {

// A kernel whose result takes the place of an operand's values.
struct Staging {
  gemm::Role operand;
  Binder binder;
  gemm::GpuLaunch launch;
  int64_t bytes;
};

// One launch. Stagings and the other kernels are counted together, and the stagings come first.
struct Step {
  size_t kernel;
  gemm::Piece piece;
};

// Shares one allocation out among the buffers that live only during a call.
class Arena {
 public:
  static int64_t room_for(int64_t bytes) { return round_up(bytes, int64_t{256}); }

  explicit Arena(void* memory) : next_(static_cast<uint8_t*>(memory)) {}

  gemm::Buffer take(int64_t bytes) {
    if (bytes == 0) return {};
    return {std::exchange(next_, next_ + room_for(bytes)), bytes};
  }

 private:
  uint8_t* next_;
};

class Launcher {
 public:
  // Takes a fewbits.gemm._cpu.Program.
  explicit Launcher(const py::object& program)
      : owners_(program),
        cache_(program.attr("cache")),
        device_{field<int>(program, "cuda_index")},
        binder_(py::object(program.attr("problem"))),
        policy_(field<gemm::CpuPolicy>(program, "policy")),
        quantizes_input_(field<bool>(program, "quantizes_input")),
        workspace_bytes_(field<int64_t>(program, "workspace_bytes")),
        scratch_bytes_(Arena::room_for(workspace_bytes_)) {
    for (py::handle launch : program.attr("launches")) launches_.push_back(launch_from(launch));
    for (py::handle staging : program.attr("stagings")) {
      const int64_t bytes = field<int64_t>(staging, "bytes");
      stagings_.push_back({field<gemm::Role>(staging, "role"),
                           Binder(py::object(staging.attr("problem"))),
                           launch_from(py::object(staging.attr("launch"))), bytes});
      scratch_bytes_ += Arena::room_for(bytes);
    }
    for (py::handle step : program.attr("steps")) {
      steps_.push_back({field<size_t>(step, "kernel"), piece_from(py::object(step.attr("piece")))});
    }
    if (!steps_.empty() && field<bool>(program.attr("problem"), "grouped")) {
      group_list_bytes_ = (binder_.call().unbound().parts() + int64_t{1}) * sizeof(gemm::Group);
      scratch_bytes_ += Arena::room_for(group_list_bytes_);
    }
  }

  // Returns a launcher for the first `rows` of M. On the CPU they may be more than were planned.
  // The other arguments are None, or else each a fewbits._ops.quantizing.Quantization: `input`
  // quantizes A first, and `result` stores D's given scales first. With `resizes`, they describe
  // tensors with another count of rows.
  std::unique_ptr<Launcher> for_rows(int32_t rows, const py::object& input,
                                     const py::object& result, bool resizes) const {
    std::unique_ptr<Launcher> found(new Launcher(*this, rows));
    found->owners_ = py::make_tuple(owners_, input, result);
    if (!input.is_none()) {
      found->input_.emplace(input, call_names().input);
      if (resizes) found->input_->set_rows(rows);
      const Quantizer::Buffers sizes = found->input_->sizes();
      for (gemm::Buffer each : {sizes.values, sizes.scales, sizes.zero_points}) {
        found->scratch_bytes_ += Arena::room_for(each.bytes);
      }
    }
    if (!result.is_none()) found->result_.emplace(result, call_names().result);
    if (found->result_ && resizes) found->result_->set_rows(rows);
    return found;
  }

  Binder::Borrowed borrow(py::handle call, py::handle d) const {
    return binder_.borrow(call, d, device_);
  }

  void run(py::handle call, py::handle d) { run_borrowed(borrow(call, d), call); }

  // It reads only the given scales from `call`.
  void run_borrowed(Binder::Borrowed borrowed, py::handle call) {
    if (device_.is_cuda()) {
      TorchStream stream(device_, &kernels_, cache_);
      run_on_gpu(std::move(borrowed), call, stream, nullptr);
    } else {
      gemm::cpu::Scratch scratch;
      void* memory = scratch_bytes_ ? scratch.reserve<uint8_t>(scratch_bytes_) : nullptr;
      if (scratch_bytes_ >= runtime::kAlwaysMappedBytes) {
        runtime::prefer_huge_pages(memory, scratch_bytes_);
      }
      run_on_cpu(bind(std::move(borrowed), call, memory));
    }
  }

  // The tests' emulator gives a stream of its own.
  void run_on(py::handle call, py::handle d, runtime::Stream& stream) const {
    run_on_gpu(borrow(call, d), call, stream, nullptr);
  }

  // Runs the entries of a list, each with its own launcher. This is one of those.
  void run_list(const py::list& launchers, const py::list& calls, const py::list& results) const {
    TorchStream stream(device_, nullptr, cache_);
    run_list_on(launchers, calls, results, stream);
  }

  static void run_list_on(const py::list& launchers, const py::list& calls, const py::list& results,
                          runtime::Stream& stream) {
    gemm::List list;
    for (size_t i = 0; i < launchers.size(); ++i) {
      const auto& each = launchers[i].cast<const Launcher&>();
      each.run_on_gpu(each.borrow(calls[i], results[i]), calls[i], stream, &list);
    }
    list.launch(stream);
  }

  // Returns how many entries of a list one launch takes, for each of its kernels.
  std::vector<int> list_capacities() const {
    std::vector<int> found;
    const auto add = [&](const Binder& binder, const gemm::GpuLaunch& launch) {
      found.push_back(gemm::ListLayout(binder.call().unbound(), !launch.maps.empty()).capacity);
    };
    for (const Staging& each : stagings_) add(each.binder, each.launch);
    for (const gemm::GpuLaunch& each : launches_) add(binder_, each);
    return found;
  }

 private:
  // Grids and scratch memory stay as they were planned. A block that finds no tile ends at once.
  Launcher(const Launcher& whole, int32_t rows)
      : cache_(whole.cache_),
        device_(whole.device_),
        binder_(whole.binder_.with_rows(rows)),
        policy_(whole.policy_),
        quantizes_input_(whole.quantizes_input_),
        workspace_bytes_(whole.workspace_bytes_),
        scratch_bytes_(whole.scratch_bytes_),
        group_list_bytes_(whole.group_list_bytes_),
        launches_(whole.launches_) {
    const int32_t planned = whole.binder_.call().unbound().m;
    require(whole.steps_.empty() || rows <= planned, "a GPU's kernels were planned for fewer rows");
    bool stages_a = false;
    for (const Staging& each : whole.stagings_) {
      const bool is_a = each.operand == gemm::Role::kA;
      stages_a |= is_a;
      stagings_.push_back({each.operand, is_a ? each.binder.with_rows(rows) : each.binder,
                           each.launch, each.bytes});
    }
    for (Step step : whole.steps_) {
      // The M of a kernel that stages B is the product's N.
      if (step.kernel >= stagings_.size() || stagings_[step.kernel].operand == gemm::Role::kA) {
        step.piece.end_m = lesser(step.piece.end_m, rows);
      }
      if (step.piece.first_m < step.piece.end_m) steps_.push_back(step);
    }
    if (rows == planned) return;
    for (gemm::GpuLaunch& launch : launches_) {
      for (gemm::OperandMap& map : launch.maps) {
        const bool is_callers_a = map.operand == gemm::Role::kA && !stages_a;
        if (is_callers_a || map.operand == gemm::Role::kD) map.shape.sizes.at(1) = rows;
      }
    }
  }

  // This holds everything that the kernels take, so that they can run without Python.
  struct Bound {
    Binder::Borrowed borrowed;
    Arena arena;
    std::optional<quant::Operands> input, result;
  };

  Bound bind(Binder::Borrowed borrowed, py::handle call, void* scratch) const {
    Bound bound{std::move(borrowed), Arena(scratch), {}, {}};
    gemm::Buffers& buffers = bound.borrowed.buffers[0];
    const runtime::DefaultFloats floats;
    if (input_) {
      const gemm::Buffer x = buffers.a.values;
      const Quantizer::Buffers sizes = input_->sizes();
      buffers.a = {bound.arena.take(sizes.values.bytes), bound.arena.take(sizes.scales.bytes),
                   bound.arena.take(sizes.zero_points.bytes)};
      bound.input = input_->operands(call, &x, buffers.a, device_);
    }
    if (result_) bound.result = result_->operands(call, nullptr, buffers.d, device_);
    return bound;
  }

  void run_on_cpu(Bound bound) const {
    const gemm::OwnedProblem problem = binder_.bind(bound.borrowed);
    require(problem.sibling_count == 0, "the CPU takes one weight at a time");
    const int threads = torch_threads();
    const py::gil_scoped_release released;
    if (input_ || result_) {
      const runtime::DefaultFloats floats;
      if (input_)
        quant::cpu::run(quant::Operation::kQuantize, input_->recipe(), *bound.input, threads);
      if (result_) quant::cpu::store_scales(result_->recipe(), *bound.result);
    }
    gemm::run_cpu(problem, policy_, threads);
  }

  // With a list, only the quantizing kernels are launched at once.
  void run_on_gpu(Binder::Borrowed borrowed, py::handle call, runtime::Stream& stream,
                  gemm::List* list) const {
    Bound bound =
        bind(std::move(borrowed), call, scratch_bytes_ ? stream.scratch(scratch_bytes_) : nullptr);
    if (input_ && !quantizes_input_)
      quant::cuda::run(quant::Operation::kQuantize, input_->recipe(), *bound.input, stream);
    if (result_) quant::cuda::store_scales(result_->recipe(), *bound.result, stream);
    gemm::Buffers& buffers = bound.borrowed.buffers[0];
    std::vector<gemm::OwnedProblem> staged;
    staged.reserve(stagings_.size());
    for (const Staging& staging : stagings_) {
      // Its kernel reads the operand as A. A problem must have a B too, which it leaves alone.
      gemm::Buffers own;
      own.a = buffers[staging.operand];
      own.b.values = own.a.values;
      own.group_ends = buffers.group_ends;
      own.d.values = buffers[staging.operand].values = bound.arena.take(staging.bytes);
      staged.push_back(staging.binder.call().bind(own, {}));
    }
    gemm::OwnedProblem problem = binder_.bind(bound.borrowed);
    problem.groups = reinterpret_cast<gemm::Group*>(bound.arena.take(group_list_bytes_).data);
    void* workspace = bound.arena.take(workspace_bytes_).data;
    if (quantizes_input_) workspace = const_cast<void*>(bound.input.value().input);
    for (const auto& [kernel, piece] : steps_) {
      const bool is_staging = kernel < staged.size();
      gemm::OwnedProblem& own = is_staging ? staged[kernel] : problem;
      own.piece = piece;
      const auto& launch =
          is_staging ? stagings_[kernel].launch : launches_.at(kernel - staged.size());
      if (list) {
        list->add(launch, !is_staging, own, buffers, stream);
      } else {
        gemm::launch(launch, own, &buffers, workspace, input_.has_value(), stream);
      }
    }
  }

  py::object owners_;  // They own the codecs and the recipes.
  py::object cache_;
  runtime::Device device_;
  Binder binder_;
  gemm::CpuPolicy policy_;
  bool quantizes_input_;
  int64_t workspace_bytes_, scratch_bytes_, group_list_bytes_ = 0;
  std::vector<gemm::GpuLaunch> launches_;
  std::vector<Staging> stagings_;
  std::vector<Step> steps_;
  std::optional<Quantizer> input_, result_;
  std::vector<runtime::Kernel> kernels_;
};

}  // namespace fewbits::bindings
