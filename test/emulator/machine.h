// Holds the state of one cluster of blocks. Every access to memory is checked.
#pragma once

#include <deque>
#include <functional>
#include <utility>
#include <vector>

#include "numbers.h"
#include "proxies.h"

using Lanes = uint32_t;
inline constexpr uint8_t kPoison = 0xff;  // NaN in every float type
// A generic address has one of these in its top byte. Shared ones name their block in bits 24 on.
inline constexpr Word kSharedWindow = Word{1} << 56, kLocalWindow = Word{2} << 56;

template <class Body>
void for_lanes(Lanes lanes, Body body) {
  for (; lanes; lanes &= lanes - 1) body(__builtin_ctz(lanes));
}

struct Region {
  Word start, bytes, is_writable;
};

struct MemoryBarrier {
  int64_t arrivals, pending, bytes;
  Word phase;

  void update(int arrived, int64_t more_bytes) {
    pending -= arrived, bytes += more_bytes;
    expect(pending >= 0, "a barrier has too many arrivals");
    if (pending == 0 && bytes == 0) pending = arrivals, ++phase;
  }
};

// Counts the arrivals at a bar.sync or a barrier.cluster.
struct Meeting {
  int arrived = 0;
  Word round = 0;
};

// Asynchronous work ends as late as it may, so that a missing wait shows.
struct Groups {
  std::deque<std::vector<std::function<void()>>> queue{1};  // the last is still open

  void add(std::function<void()> end) { queue.back().push_back(std::move(end)); }
  void commit() { queue.emplace_back(); }
  void wait(size_t pending) {
    for (; queue.size() > pending + 1; queue.pop_front()) {
      for (const auto& end : queue.front()) end();
    }
  }
};

struct Cluster;

struct Block {
  Cluster* cluster;
  Word rank;
  int live_threads;
  std::vector<uint8_t> shared;
  ProxyOrder proxies;
  std::map<Word, MemoryBarrier> barriers;
  Meeting meetings[16];
};

struct Warp {
  Block* block;
  int index;
  Word (*registers)[32];
  std::vector<uint8_t> local;
  int next[32] = {};
  Lanes live = 0, at_warp_barrier = 0, past_warp_barrier = 0;
  bool at_meeting = false;
  Word awaited_round = 0, cluster_round[32] = {};
  Groups copies[32], stores[32], products;

  int thread(int lane) const { return 32 * index + lane; }
};

enum class Space { kGeneric, kShared, kLocal };

struct Cluster {
  std::vector<Region> regions;
  std::deque<Block> blocks;
  Meeting meeting;
  std::vector<std::function<void()>> loads_in_flight;

  uint8_t* global(Word address, Word bytes, bool writes) const {
    for (const Region& region : regions) {
      if (address < region.start || address + bytes > region.start + region.bytes) continue;
      if (region.is_writable || !writes) return reinterpret_cast<uint8_t*>(address);
    }
    throw std::runtime_error(writes ? "a write outside the result" : "a read outside the tensors");
  }

  Block& owner(Word address) {
    const Word rank = uint32_t(address) >> 24;
    expect(rank < blocks.size() && blocks[rank].live_threads, "shared memory of no running block");
    return blocks[rank];
  }

  uint8_t* shared(Word address, Word bytes) {
    std::vector<uint8_t>& memory = owner(address).shared;
    expect((address & 0xffffff) + bytes <= memory.size(), "an access outside shared memory");
    return &memory[address & 0xffffff];
  }

  MemoryBarrier& barrier(Word address) {
    auto& barriers = owner(address).barriers;
    expect(barriers.count(address & 0xffffff), "a barrier was never initialised");
    return barriers[address & 0xffffff];
  }
};

inline uint8_t* reach(Warp& warp, int lane, Space space, Word address, Word bytes, bool writes) {
  expect(address % bytes == 0, "a misaligned access");
  Cluster& cluster = *warp.block->cluster;
  if (space == Space::kShared || address >> 56 == 1) {
    uint8_t* data = cluster.shared(address, bytes);
    if (Block& block = cluster.owner(address); &block == warp.block) {
      block.proxies.access(warp.thread(lane), address, writes);
    }
    return data;
  }
  if (space == Space::kGeneric && address >> 56 != 2) return cluster.global(address, bytes, writes);
  const Word share = warp.local.size() / 32;
  expect(uint32_t(address) + bytes <= share, "an access outside the stack");
  return &warp.local[lane * share + uint32_t(address)];
}

// One instruction. Every operand is a list of registers: constants have registers too, and an
// address is a base and an offset.
struct Instruction {
  std::string text;
  std::vector<std::string> words;
  std::vector<Type> types;
  std::vector<std::vector<int>> operands;
  int guard, guard_value, target;
  bool needs_whole_warp = false;
  // Returns the lanes that may go on; the others try again later.
  std::function<Lanes(Warp&, Lanes)> run;

  bool has(const char* word) const { return std::count(words.begin(), words.end(), word); }
  bool starts(const char* prefix) const { return text.rfind(prefix, 0) == 0; }

  Word& at(Warp& warp, int lane, int operand, int index = 0) const {
    return warp.registers[operands[operand][index]][lane];
  }
  Word address(Warp& warp, int lane, int operand) const {
    return at(warp, lane, operand) + at(warp, lane, operand, 1);
  }

  template <class Body>
  bool for_each_lane(Body body) {
    run = [body](Warp& warp, Lanes lanes) {
      for_lanes(lanes, [&](int lane) { body(warp, lane); });
      return lanes;
    };
    return true;
  }

  template <class Body>
  bool for_whole_warp(Body body) {
    needs_whole_warp = true;
    run = [body](Warp& warp, Lanes lanes) { return body(warp), lanes; };
    return true;
  }
};
