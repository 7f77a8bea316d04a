// Parallel loops run on torch's own OpenMP threads, because a second pool would compete with it for
// the cores.
#pragma once

#include <cstdint>
#include <functional>

namespace fewbits::runtime {

// Calls body(task, worker) once for each task in [0, tasks), with worker in [0, threads). Tasks are
// handed out in order as workers fall free. The body runs with subnormals kept and rounding to
// nearest, whatever the caller has set. The first exception that it throws is thrown again here.
void parallel_for(int threads, int64_t tasks, const std::function<void(int64_t, int)>& body);

}  // namespace fewbits::runtime
