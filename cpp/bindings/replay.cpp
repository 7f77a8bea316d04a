#include "bindings/replay.h"

#include <algorithm>

namespace fewbits::bindings {
namespace {

thread_local py::list* noted_launches = nullptr;

// Visits each buffer that has memory, always in the same order.
template <class Visit>
void for_each_buffer(Binder::Borrowed& borrowed, Visit visit) {
  const auto one = [&](gemm::Buffer& buffer) {
    if (buffer.data) visit(buffer);
  };
  const auto operand = [&](gemm::PerOperand<gemm::Buffer>& own) {
    for (gemm::Buffer* each : {&own.values, &own.scales, &own.zero_points}) one(*each);
    for (gemm::Buffer& each : own.upper_scales) one(each);
    for (gemm::Buffer& each : own.biases) one(each);
  };
  for (gemm::Buffers& all : borrowed.buffers) {
    for (auto* each : {&all.a, &all.b, &all.c, &all.d}) operand(*each);
    for (auto* each : {&all.bias, &all.group_ends, &all.seed, &all.alpha}) one(*each);
    for (auto& each : all.inputs) operand(each);
    for (auto& each : all.more_results) operand(each);
  }
}

uint8_t* address_of(py::handle tensor) { return static_cast<uint8_t*>(outline_of(tensor).data); }

}  // namespace

py::tuple Replay::launches_of(const py::function& function) {
  py::list launches;
  struct Restore {
    py::list* outer;
    ~Restore() { noted_launches = outer; }
  } restore{std::exchange(noted_launches, &launches)};
  return py::make_tuple(function(), launches);
}

void Replay::note(py::handle launcher, py::handle call, py::handle d) {
  if (noted_launches) noted_launches->append(py::make_tuple(launcher, call, d));
}

void Replay::note_other_step() {
  if (noted_launches) noted_launches->append(py::none());
}

std::unique_ptr<Replay> Replay::of(const py::list& launches, const py::list& tensors,
                                   const py::list& allocators, std::vector<size_t> outputs) {
  require(allocators.size() <= tensors.size() &&
              std::all_of(outputs.begin(), outputs.end(),
                          [&](size_t place) { return place < tensors.size(); }),
          "the allocators or the outputs are not those of the tensors");
  std::vector<uint8_t*> addresses;
  for (py::handle each : tensors) {
    uint8_t* address = address_of(each);
    if (std::count(addresses.begin(), addresses.end(), address)) return nullptr;
    addresses.push_back(address);
  }
  auto found = std::make_unique<Replay>();
  for (py::handle each : launches) {
    const py::tuple parts = py::reinterpret_borrow<py::object>(each);
    auto* launcher = parts[0].cast<Launcher*>();
    Launch launch{parts[0], launcher, launcher->borrow(parts[1], parts[2]), {}};
    for_each_buffer(launch.borrowed, [&](const gemm::Buffer& buffer) {
      const auto place = std::find(addresses.begin(), addresses.end(), buffer.data);
      launch.places.push_back(place - addresses.begin());
    });
    if (std::count(launch.places.begin(), launch.places.end(), addresses.size())) return nullptr;
    found->launches_.push_back(std::move(launch));
  }
  found->allocators_ = allocators;
  found->outputs_ = std::move(outputs);
  found->input_count_ = tensors.size() - allocators.size();
  return found;
}

py::list Replay::run(py::handle call, const py::list& inputs) const {
  require(inputs.size() == input_count_, "the tensors are not those that were recorded");
  std::vector<py::object> tensors;
  std::vector<uint8_t*> addresses;
  tensors.reserve(input_count_ + allocators_.size());
  addresses.reserve(tensors.capacity());
  for (py::handle each : inputs) tensors.push_back(py::reinterpret_borrow<py::object>(each));
  for (py::handle allocate : allocators_) tensors.push_back(allocate());
  for (const py::object& each : tensors) addresses.push_back(address_of(each));
  for (const Launch& launch : launches_) {
    Binder::Borrowed borrowed = launch.borrowed;
    const size_t* place = launch.places.data();
    for_each_buffer(borrowed, [&](gemm::Buffer& buffer) { buffer.data = addresses[*place++]; });
    launch.launcher->run_borrowed(std::move(borrowed), call);
  }
  py::list results(outputs_.size());
  for (size_t i = 0; i < outputs_.size(); ++i) results[i] = tensors[outputs_[i]];
  return results;
}

}  // namespace fewbits::bindings
