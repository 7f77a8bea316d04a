// Repeats the launches of a call on other tensors of the same kinds, and runs no Python between.
#pragma once

#include <memory>

#include "bindings/launcher.h"

namespace fewbits::bindings {

class Replay {
 public:
  // Calls the function. Returns its result, and a list of the (launcher, call, d) that it ran.
  static py::tuple launches_of(const py::function& function);
  static void note(py::handle launcher, py::handle call, py::handle d);
  // Puts None in that list, for a step that no replay would repeat.
  static void note_other_step();

  // `tensors` are the call's inputs, and then those that it wrote, each of which has an allocator.
  // `outputs` are places among them. Returns null if
  // two of them share an address, or if a launch used any other memory.
  static std::unique_ptr<Replay> of(const py::list& launches, const py::list& tensors,
                                    const py::list& allocators, std::vector<size_t> outputs);

  // The inputs must have the types, shapes, strides and alignments of the first ones. It reads only
  // the given scales from `call`.
  py::list run(py::handle call, const py::list& inputs) const;

 private:
  struct Launch {
    py::object owner;
    Launcher* launcher;
    Binder::Borrowed borrowed;
    std::vector<size_t> places;  // Each buffer that has memory lies in this tensor.
  };

  std::vector<Launch> launches_;
  py::list allocators_;
  std::vector<size_t> outputs_;
  size_t input_count_ = 0;
};

}  // namespace fewbits::bindings
