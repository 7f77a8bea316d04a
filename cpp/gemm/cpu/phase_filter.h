// A PhaseFilter is B with only the taps of one phase. It reads them where they lie.
#pragma once

#include "gemm/cpu/phase.h"
#include "gemm/cpu/source.h"

namespace fewbits::gemm::cpu {

// Taps are written in order, and each may spill into the next. So the rows of every `out` need
// kSpareWords to spare, however many columns they have.
class PhaseFilter : public Source {
 public:
  // `whole` reads all the taps of `b`.
  PhaseFilter(const Kernels& kernels, const Factor& b, const Source& whole, const Phase& phase)
      : Source(kernels, b), whole_(whole), phase_(phase) {}

  void floats(const Window& window, Rows<float> out) const override;
  void centred(const Window& window, Rows<float> out) const override;
  bool bfloat16s(const Window& window, Rows<int32_t> out) const override;
  void integers(const Window& window, IntegerForm form, Rows<int32_t> out) const override;
  Rows<const int32_t> in_place(const Window& window, Arithmetic arithmetic,
                               IntegerForm form) const override;
  PrefetchRange upcoming(const Window& window) const override;
  Rows<const uint8_t> bytes(const Window& window) const override;
  void zeros(const Window& window, IntegerForm form, int segment, int32_t* out) const override;
  void steps(const Window& window, int segment, float* out) const override;

 private:
  // Calls read(piece, column) for each contiguous piece of B, which is at that column of the
  // window.
  template <class Read>
  void for_each_piece(const Window& window, const Read& read) const;
  // Has read(piece, to) write the entries of `reader` densely, for each row and segment.
  template <class T, class Read>
  void read_segments(const Reader& reader, const Window& window, int segment, T* out,
                     const Read& read) const;

  const Source& whole_;
  const Phase& phase_;
};

}  // namespace fewbits::gemm::cpu
