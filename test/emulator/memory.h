// Emulates loads, stores and asynchronous copies.
#pragma once

#include <array>

#include "machine.h"

// emulator/__init__.py puts this in the 128 bytes of a tensor map.
struct TensorMap {
  Word address, byte_strides[5];
  uint32_t sizes[5], box[5], element_bytes, swizzle_bytes;
  struct {
    int8_t lower, upper, step;
  } walk[3];
};

inline Word swizzle(Word address, Word span) {
  return span ? address ^ (address >> 7) % (span / 16) << 4 : address;
}

inline Space space_of(const Instruction& op) {
  if (op.text.find(".shared") != std::string::npos) return Space::kShared;
  return op.has("local") ? Space::kLocal : Space::kGeneric;
}

inline bool decode_access(Instruction& op, bool writes) {
  return op.for_each_lane([&op, writes, space = space_of(op)](Warp& warp, int lane) {
    const Type type = op.types[0];
    const int bytes = type.bits / 8, count = op.operands[writes].size();
    uint8_t* data =
        reach(warp, lane, space, op.address(warp, lane, !writes), bytes * count, writes);
    for (int i = 0; i < count; ++i, data += bytes) {
      Word& word = op.at(warp, lane, writes, i);
      if (writes) {
        std::memcpy(data, &word, bytes);
      } else {
        std::memcpy(&word, data, bytes);
        word = type.whole(word);
      }
    }
  });
}

inline bool decode_atomic(Instruction& op) {
  if (op.starts("red.global.add")) {
    return op.for_each_lane([&op, type = op.types[0]](Warp& warp, int lane) {
      const int bytes = type.bits / 8, count = op.operands[1].size();
      uint8_t* data =
          reach(warp, lane, space_of(op), op.address(warp, lane, 0), count * bytes, true);
      for (int i = 0; i < count; ++i, data += bytes) {
        Word word = 0, given = op.at(warp, lane, 1, i);
        std::memcpy(&word, data, bytes);
        word = type.kind == 'f' ? type.rounded(type.real(word) + type.real(given)) : word + given;
        std::memcpy(data, &word, bytes);
      }
    });
  }
  if (!op.has("and") && !op.has("or") && !(op.has("max") && op.has("u32"))) return false;
  // `red` is an atomic that has no result.
  return op.for_each_lane([&op, results = int(op.starts("atom."))](Warp& warp, int lane) {
    auto& word = *reinterpret_cast<uint32_t*>(
        reach(warp, lane, space_of(op), op.address(warp, lane, results), 4, true));
    const uint32_t before = word, given = op.at(warp, lane, results + 1);
    word = op.has("and") ? before & given : op.has("or") ? before | given : std::max(before, given);
    if (results) op.at(warp, lane, 0) = before;
  });
}

inline bool decode_matrices(Instruction& op, bool writes) {
  return op.for_whole_warp([&op, writes, transposed = op.has("trans")](Warp& warp) {
    uint16_t* rows[32];
    const int count = op.operands[writes].size();
    for (int lane = 0; lane < 8 * count; ++lane) {
      rows[lane] = reinterpret_cast<uint16_t*>(
          reach(warp, lane, Space::kShared, op.address(warp, lane, !writes), 16, writes));
    }
    for (int index = 0; index < count * 64; ++index) {
      const int matrix = index / 64, row = index / 8 % 8, column = index % 8;
      uint16_t& stored =
          transposed ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
      char* held =
          reinterpret_cast<char*>(&op.at(warp, index % 64 / 2, writes, matrix)) + index % 2 * 2;
      writes ? std::memcpy(&stored, held, 2) : std::memcpy(held, &stored, 2);
    }
  });
}

// Like compute-sanitizer, it wants all of the source to exist even where a part is replaced by
// zeros.
inline void copy_asynchronously(const Instruction& op, Warp& warp, int lane) {
  const Word bytes = uint32_t(op.at(warp, lane, 2));
  const Word valid = op.operands.size() > 3 ? uint32_t(op.at(warp, lane, 3)) : bytes;
  expect(valid <= bytes, "a copy's source is longer than the copy");
  const Word address = op.address(warp, lane, 0);
  uint8_t* to = reach(warp, lane, Space::kShared, address, bytes, true);
  const uint8_t* from =
      valid ? reach(warp, lane, Space::kGeneric, op.address(warp, lane, 1), bytes, false) : to;
  std::memset(to, kPoison, bytes);
  warp.copies[lane].add([=, &warp] {
    std::memset(to, 0, bytes), std::memcpy(to, from, valid);
    warp.block->proxies.access(warp.thread(lane), address, true);
  });
}

struct Box {
  TensorMap map;
  int32_t first[5] = {}, shifts[5] = {};

  Box(const Instruction& op, Warp& warp, int lane, int operand) {
    std::memcpy(&map, reach(warp, lane, Space::kGeneric, op.at(warp, lane, operand), 64, false),
                sizeof map);
    for (size_t axis = 1; axis < op.operands[operand].size(); ++axis) {
      first[axis - 1] = op.at(warp, lane, operand, axis);
    }
    expect(first[0] * map.element_bytes % 16 == 0, "a box starts between multiples of 16 bytes");
    expect(op.has("im2col") == is_of_patches(), "a load does not suit its tensor map");
    for (int axis = 1; is_of_patches() && axis < 4; ++axis) {
      shifts[axis] = uint16_t(op.at(warp, lane, 3, axis - 1));
      expect(shifts[axis] < 32, "a tap lies too far into its filter");
      expect(first[axis] >= map.walk[axis - 1].lower && !is_past_corner(first[axis], axis),
             "a filter starts outside the corners");
    }
  }

  bool is_of_patches() const { return map.walk[0].step != 0; }

  bool is_past_corner(int64_t at, int axis) const {
    return at >= int64_t{map.sizes[axis]} + map.walk[axis - 1].upper;
  }

  // Moves to the next element, innermost axis first. Patches walk on across rows and images.
  void advance(int64_t (&at)[5]) const {
    for (int axis = 0; axis < 5; ++axis) {
      const bool walks = is_of_patches() && axis > 0;
      at[axis] += walks && axis < 4 ? map.walk[axis - 1].step : 1;
      if (walks ? axis == 4 || !is_past_corner(at[axis], axis)
                : at[axis] < first[axis] + int64_t{map.box[axis]})
        return;
      at[axis] = walks ? map.walk[axis - 1].lower : first[axis];
    }
  }

  Word bytes() const {
    return Word{map.element_bytes} * map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.box[4];
  }

  // Calls move(in shared memory, in the tensor) for each element. Outside the tensor that is null.
  template <class Move>
  void for_each(Cluster& cluster, Word address, bool writes, Move move) const {
    expect(address % 128 == 0, "a box is misaligned in shared memory");
    int64_t cursor[5] = {first[0], first[1], first[2], first[3], first[4]};
    for (Word index = 0; index < bytes() / map.element_bytes; ++index, advance(cursor)) {
      Word place = map.address;
      bool is_inside = true;
      for (int axis = 0; axis < 5; ++axis) {
        const int64_t at = cursor[axis] + shifts[axis];
        is_inside &= at >= 0 && at < map.sizes[axis];
        place += at * map.byte_strides[axis];
      }
      move(cluster.shared(swizzle(address + index * map.element_bytes, map.swizzle_bytes),
                          map.element_bytes),
           is_inside ? cluster.global(place, map.element_bytes, writes) : nullptr);
    }
  }
};

inline void load_box(const Instruction& op, Warp& warp, int lane) {
  Cluster& cluster = *warp.block->cluster;
  const Box box(op, warp, lane, 1);
  const Word to = op.address(warp, lane, 0) & 0xffffff,
             barrier = op.address(warp, lane, 2) & 0xffffff;
  const size_t mask = 3 + box.is_of_patches();
  const Lanes blocks =
      op.operands.size() > mask ? uint16_t(op.at(warp, lane, mask)) : 1 << warp.block->rank;
  for_lanes(blocks, [&](Word rank) {
    std::memset(cluster.shared(rank << 24 | to, box.bytes()), kPoison, box.bytes());
    cluster.blocks[rank].proxies.write_asynchronously(to, box.bytes());
    cluster.loads_in_flight.push_back([=, &cluster] {
      box.for_each(cluster, rank << 24 | to, false, [&](uint8_t* near, const uint8_t* far) {
        far ? std::memcpy(near, far, box.map.element_bytes)
            : std::memset(near, 0, box.map.element_bytes);
      });
      cluster.barrier(rank << 24 | barrier).update(0, -int64_t(box.bytes()));
    });
  });
}

inline void store_box(const Instruction& op, Warp& warp, int lane) {
  const Box box(op, warp, lane, 0);
  warp.block->proxies.read_asynchronously(warp.thread(lane), op.address(warp, lane, 1),
                                          box.bytes());
  warp.stores[lane].add([box, from = op.address(warp, lane, 1), &cluster = *warp.block->cluster] {
    box.for_each(cluster, from, true, [&](const uint8_t* near, uint8_t* far) {
      if (far) std::memcpy(far, near, box.map.element_bytes);
    });
  });
}

#define EACH_LANE(name, action) \
  if (op.starts(name)) return op.for_each_lane([&op](Warp& warp, int lane) { action; })

inline void arrive_after_copies(const Instruction& op, Warp& warp, int lane) {
  Cluster& cluster = *warp.block->cluster;
  warp.copies[lane].commit();
  cluster.loads_in_flight.push_back([&cluster, copies = std::exchange(warp.copies[lane], {}),
                                     barrier = op.address(warp, lane, 0)]() mutable {
    copies.wait(0);
    cluster.barrier(barrier).update(1, 0);
  });
}

inline void store_asynchronously(const Instruction& op, Warp& warp, int lane) {
  Cluster& cluster = *warp.block->cluster;
  const Word to = uint32_t(op.address(warp, lane, 0)), barrier = op.address(warp, lane, 2);
  expect(to % 16 == 0 && &cluster.owner(to) == &cluster.owner(barrier), "a stray remote store");
  std::array<uint32_t, 4> words;
  for (int i = 0; i < 4; ++i) words[i] = op.at(warp, lane, 1, i);
  std::memset(cluster.shared(to, 16), kPoison, 16);
  // The stores of a warp land together, which keeps the list short.
  auto& loads = cluster.loads_in_flight;
  std::function<void()> earlier = [] {};
  if (lane) earlier = std::move(loads.back()), loads.pop_back();
  loads.push_back([=, &cluster, earlier = std::move(earlier)] {
    earlier();
    std::memcpy(cluster.shared(to, 16), words.data(), 16);
    cluster.barrier(barrier).update(0, -16);
  });
}

inline bool decode_memory(Instruction& op) {
  op.needs_whole_warp = op.starts("st.async");
  EACH_LANE("st.async", store_asynchronously(op, warp, lane));
  if (op.starts("ld.") || op.starts("st.")) return decode_access(op, op.starts("st."));
  if (op.starts("ldmatrix.") || op.starts("stmatrix.")) return decode_matrices(op, op.starts("st"));
  if (op.starts("atom.") || op.starts("red.")) return decode_atomic(op);
  EACH_LANE("cp.async.cg.", copy_asynchronously(op, warp, lane));
  EACH_LANE("cp.async.ca.", copy_asynchronously(op, warp, lane));
  EACH_LANE("cp.async.mbarrier.arrive.noinc", arrive_after_copies(op, warp, lane));
  EACH_LANE("cp.async.commit_group", warp.copies[lane].commit());
  EACH_LANE("cp.async.wait_group", warp.copies[lane].wait(op.at(warp, lane, 0)));
  EACH_LANE("cp.async.bulk.commit_group", warp.stores[lane].commit());
  EACH_LANE("cp.async.bulk.wait_group", warp.stores[lane].wait(op.at(warp, lane, 0)));
  EACH_LANE("cp.async.bulk.tensor", (op.has("bulk_group") ? store_box : load_box)(op, warp, lane));
  EACH_LANE("cp.async.bulk.prefetch", );
  EACH_LANE("prefetch.", );
  return false;
}
