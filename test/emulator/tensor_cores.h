// Emulates mma.sync and wgmma. Sums are rounded once an instruction, so only exact ones match a
// real chip.
#pragma once

#include <array>

#include "memory.h"

// Holds 32 bytes of K, for one row of A or one column of B.
using Row = std::array<double, 32>;

// An instruction takes 32 bytes of K, except that one on doubles takes 4 for each register of B.
inline int depth_of(const Instruction& op) {
  return op.types[1].bits == 64 ? 4 * op.operands[2].size() : 256 / op.types[1].bits;
}

// A warp's register holds 8 rows by 4 words, at a word a lane. Successive registers go down the
// rows first, and then along K.
inline std::vector<Row> rows_in_registers(const Instruction& op, Warp& warp, int operand,
                                          Type type) {
  const int per_word = std::max(32 / type.bits, 1);
  const int count = op.operands[operand].size() * 32 * per_word / depth_of(op);
  std::vector<Row> matrix(count);
  for (int i = 0; i < count; ++i) {
    for (int k = 0; k < depth_of(op); ++k) {
      const int word = k / per_word;
      const Word held = op.at(warp, i % 8 * 4 + word % 4, operand, i / 8 + word / 4 * count / 8);
      matrix[i][k] = type.real(held >> k % per_word * type.bits);
    }
  }
  return matrix;
}

// Reads a tile now. The wait for the instruction then checks that nobody wrote to it meanwhile.
inline std::vector<Row> rows_in_shared_memory(Warp& warp, Word descriptor, int first, int count,
                                              Type type, bool is_transposed) {
  expect(descriptor >> 62, "only swizzled tiles are modelled");
  const Word span = 256 >> (descriptor >> 62), size = type.bits / 8;
  const auto field = [&](int bit) { return (descriptor >> bit & 0x3fff) * 16; };
  std::vector<Row> matrix(count);
  std::vector<std::pair<const uint8_t*, uint8_t>> seen;
  for (int i = first; i < first + count; ++i) {
    for (int k = 0; k < 256 / type.bits; ++k) {
      const Word row = is_transposed ? k : i, byte = (is_transposed ? i : k) * size;
      const Word address =
          field(0) + row / 8 * field(32) + row % 8 * span + byte / span * field(16) + byte % span;
      const Word place = warp.block->rank << 24 | swizzle(address, span);
      const uint8_t* data = warp.block->cluster->shared(place, size);
      if (byte % 16 == 0) warp.block->proxies.read_asynchronously(warp.thread(0), place, 16);
      Word bits = 0;
      std::memcpy(&bits, data, size);
      matrix[i - first][k] = type.real(bits);
      if (k % 8 == 0) seen.emplace_back(data + size - 1, data[size - 1]);
    }
  }
  warp.products.add([seen = std::move(seen)] {
    for (const auto& [place, byte] : seen) expect(*place == byte, "a tile changed under wgmma");
  });
  return matrix;
}

// Adds to operand `addend`, or to nothing where that is negative.
inline void multiply(const Instruction& op, Warp& warp, const std::vector<Row>& rows,
                     const std::vector<Row>& columns, int addend) {
  const Type type = op.types[0];
  for (int lane = 0; lane < 32; ++lane) {
    for (size_t index = 0; index < op.operands[0].size(); ++index) {
      const Row& row = rows[lane / 4 + index / 2 % 2 * 8];
      const Row& column = columns[index / 4 * 8 + lane % 4 * 2 + index % 2];
      double sum = addend < 0 ? 0 : type.real(op.at(warp, lane, addend, index));
      for (int k = 0; k < depth_of(op); ++k) sum += row[k] * column[k];
      op.at(warp, lane, 0, index) = type.kind == 'f' ? type.rounded(sum) : Word(int64_t(sum));
    }
  }
}

inline void multiply_in_warpgroup(const Instruction& op, Warp& warp) {
  const bool from_registers = op.operands[1].size() == 4, is_wide = op.types[1].bits == 16;
  const int last = op.operands.size() - 1;
  const auto rows = from_registers
                        ? rows_in_registers(op, warp, 1, op.types[1])
                        : rows_in_shared_memory(warp, op.at(warp, 0, 1), warp.index % 4 * 16, 16,
                                                op.types[1], is_wide && op.at(warp, 0, last - 1));
  const auto columns = rows_in_shared_memory(warp, op.at(warp, 0, 2), 0, 2 * op.operands[0].size(),
                                             op.types[2], is_wide && op.at(warp, 0, last));
  multiply(op, warp, rows, columns, op.at(warp, 0, 3) & 1 ? 0 : -1);
}

#define WHOLE_WARP(name, action) \
  if (op.starts(name)) return op.for_whole_warp([&op](Warp& warp) { action; })

inline bool decode_tensor_cores(Instruction& op) {
  WHOLE_WARP("mma.sync", multiply(op, warp, rows_in_registers(op, warp, 1, op.types[1]),
                                  rows_in_registers(op, warp, 2, op.types[2]), 3));
  WHOLE_WARP("wgmma.mma_async", multiply_in_warpgroup(op, warp));
  WHOLE_WARP("wgmma.commit_group", warp.products.commit());
  WHOLE_WARP("wgmma.wait_group", warp.products.wait(op.at(warp, 0, 0)));
  WHOLE_WARP("wgmma.fence", );
  return false;
}
