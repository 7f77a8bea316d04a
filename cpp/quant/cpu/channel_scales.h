// Holds an activation's scales and zero points as floats, for the CPU's loops.
#pragma once

#include <algorithm>
#include <memory>

#include "quant/activations.h"

namespace fewbits::quant::cpu {

struct ChannelScales {
  // Each array starts over after the last channel, for `extra` more entries.
  ChannelScales(const Activation& x, int64_t extra) {
    const Operands& stored = x.operands;
    const int64_t channels = x.channels();
    const int64_t lines = ceil_div(channels + extra, 16);
    memory_.reset(new Line[3 * lines]());
    scales = memory_[0].floats, zeros = memory_[lines].floats, inverses = memory_[2 * lines].floats;
    for (int64_t i = 0; i < channels; ++i) {
      scales[i] = stored.scales ? reinterpret_cast<const float*>(stored.scales)[i] : 1;
      inverses[i] = 1 / scales[i];
      if (stored.zero_points)
        zeros[i] = load_zero(x.element(), stored, stored.float_zero_points, i);
      are_moderate &= magnitude(scales[i]) <= 0x1p40f && magnitude(zeros[i]) <= 0x1p20f;
      are_ordinary &= are_moderate && scales[i] >= 0x1p-40f;
      least = lesser(least, magnitude(scales[i]));
      reach = greater(reach, (256 + magnitude(zeros[i])) * magnitude(scales[i]));
    }
    for (float* each : {scales, zeros, inverses}) {
      // Each copy doubles what is there, which is a whole number of turns.
      for (int64_t done = channels; done < channels + extra; done *= 2) {
        std::copy_n(each, std::min(done, channels + extra - done), each + done);
      }
    }
  }

  float *scales, *zeros, *inverses;
  bool are_moderate = true;  // No value can overflow.
  bool are_ordinary = true;  // They are also positive, and not tiny.
  // If they are moderate, these bound the magnitudes of the scales and of integer codes' values.
  float least = infinity<float>(), reach = 0;

 private:
  // A load that crosses two lines takes twice as long.
  struct alignas(64) Line {
    float floats[16];
  };

  std::unique_ptr<Line[]> memory_;
};

}  // namespace fewbits::quant::cpu
