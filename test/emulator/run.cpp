// Runs a kernel that emulator/ptx.py has translated: one cluster at a time, its warps in a seeded
// random order.
#include <random>
#include <sstream>

#include "arithmetic.h"
#include "barriers.h"
#include "tensor_cores.h"

namespace {

struct Program {
  int register_count, local_bytes;
  std::vector<std::pair<int, Word>> constants;
  std::vector<std::pair<int, std::string>> specials;
  std::vector<Instruction> instructions;
};

struct Shape {
  Word blocks, threads, cluster, shared_bytes;
};

template <class T, class Read>
void read_list(std::istream& in, std::vector<T>& list, Read read) {
  size_t count;
  in >> count;
  list.resize(count);
  for (T& each : list) read(each);
}

void read(std::istream& in, Instruction& op) {
  in >> op.text >> op.guard >> op.guard_value >> op.target;
  read_list(in, op.operands, [&](auto& list) { read_list(in, list, [&](int& x) { in >> x; }); });
  std::istringstream words(op.text);
  for (std::string word; std::getline(words, word, '.');) {
    op.words.push_back(word);
    if (const Type type = type_named(word); type.kind) op.types.push_back(type);
  }
  const bool is_known = op.words[0] == "bra" || op.text == "ret" || decode_memory(op) ||
                        decode_barrier(op) || decode_tensor_cores(op) || decode_arithmetic(op);
  if (!is_known) throw std::runtime_error("the emulator lacks " + op.text);
}

void read(std::istream& in, Program& program) {
  in >> program.register_count >> program.local_bytes;
  read_list(in, program.constants, [&](auto& pair) { in >> pair.first >> pair.second; });
  read_list(in, program.specials, [&](auto& pair) { in >> pair.first >> pair.second; });
  read_list(in, program.instructions, [&](Instruction& op) { read(in, op); });
}

void end(Warp& warp, int lane) {
  for (const auto& group : warp.stores[lane].queue)
    expect(group.empty(), "a thread ends before its stores");
  warp.live &= ~(1u << lane);
  --warp.block->live_threads;
}

// Returns the lanes that went on.
Lanes step(const Instruction& op, Warp& warp, Lanes lanes) {
  Lanes active = op.guard < 0 ? lanes : 0;
  if (op.guard >= 0) {
    for_lanes(lanes, [&](int lane) {
      active |= Lanes(int(warp.registers[op.guard][lane] & 1) == op.guard_value) << lane;
    });
  }
  if (op.needs_whole_warp && active && active != warp.live) return 0;
  const Lanes moved = op.run && active ? op.run(warp, active) | (lanes & ~active) : lanes;
  for_lanes(moved, [&](int lane) { ++warp.next[lane]; });
  if (op.target >= 0) {
    for_lanes(active, [&](int lane) { warp.next[lane] = op.target; });
  } else if (!op.run) {
    for_lanes(active, [&](int lane) { end(warp, lane); });
  }
  return moved;
}

// The lanes that are furthest behind go first, which makes those that parted meet again.
bool advance(const Program& program, Warp& warp, int steps) {
  bool has_moved = false;
  for (Lanes blocked = 0; (warp.live & ~blocked) && steps > 0; --steps) {
    int next = INT32_MAX;
    Lanes lanes = 0;
    for_lanes(warp.live & ~blocked, [&](int lane) { next = std::min(next, warp.next[lane]); });
    for_lanes(warp.live, [&](int lane) { lanes |= Lanes(warp.next[lane] == next) << lane; });
    const Instruction& op = program.instructions.at(next);
    try {
      const Lanes moved = step(op, warp, lanes);
      has_moved |= moved != 0;
      blocked = moved && !op.starts("bar") ? blocked & ~moved : moved ? 0 : blocked | lanes;
    } catch (const std::runtime_error& fault) {
      throw std::runtime_error(std::string(fault.what()) + ", at " + op.text + " in warp " +
                               std::to_string(warp.index));
    }
  }
  return has_moved;
}

void start(const Program& program, const Shape& shape, Word block_index, Warp& warp) {
  const Word first_thread = 32 * warp.index;
  const std::map<std::string, Word> values = {
      {"%tid.x", first_thread},    {"%laneid", 0},
      {"%ntid.x", shape.threads},  {"%ctaid.x", block_index},
      {"%nctaid.x", shape.blocks}, {"%shared", warp.block->rank << 24}};
  warp.live = ~0u;
  warp.local.assign(32 * program.local_bytes, kPoison);
  for (int lane = 0; lane < 32; ++lane) {
    for (const auto& [index, value] : program.constants) warp.registers[index][lane] = value;
    for (const auto& [index, name] : program.specials) {
      warp.registers[index][lane] =
          values.at(name) + (name == "%tid.x" || name == "%laneid") * lane;
    }
  }
}

void run_cluster(const Program& program, const Shape& shape, Word first_block, Cluster& cluster,
                 std::vector<Word>& registers, std::mt19937& random) {
  std::vector<Warp> warps(shape.cluster * shape.threads / 32);
  registers.resize(warps.size() * program.register_count * 32, ~Word{0});
  for (size_t index = 0; index < warps.size(); ++index) {
    Warp& warp = warps[index];
    warp.index = index % (shape.threads / 32);
    if (warp.index == 0) {
      cluster.blocks.push_back({&cluster, cluster.blocks.size(), int(shape.threads),
                                std::vector<uint8_t>(shape.shared_bytes, kPoison),
                                ProxyOrder(shape.threads, shape.shared_bytes)});
    }
    warp.block = &cluster.blocks.back();
    warp.registers = reinterpret_cast<Word(*)[32]>(&registers[index * program.register_count * 32]);
    start(program, shape, first_block + warp.block->rank, warp);
  }
  const auto is_live = [](const Warp& warp) { return warp.live != 0; };
  std::vector<Warp*> order;
  for (Warp& warp : warps) order.push_back(&warp);
  // An arrival can free others without moving the warp itself, so one idle round proves nothing.
  for (int idle_rounds = 0; std::any_of(warps.begin(), warps.end(), is_live);) {
    std::shuffle(order.begin(), order.end(), random);
    bool has_moved = false;
    for (Warp* warp : order) has_moved |= advance(program, *warp, 40 << random() % 8);
    auto& loads = cluster.loads_in_flight;
    for (size_t count = has_moved ? random() % 2 : 1 + loads.size() / 4; count && !loads.empty();
         --count) {
      std::swap(loads[random() % loads.size()], loads.back());
      loads.back()();
      loads.pop_back();
      has_moved = true;
    }
    idle_rounds = has_moved ? 0 : idle_rounds + 1;
    if (idle_rounds < 3) continue;
    std::string places;
    for (const Warp& warp : warps) {
      if (warp.live) places += " " + program.instructions[warp.next[__builtin_ctz(warp.live)]].text;
    }
    throw std::runtime_error("the kernel hangs at" + places);
  }
  expect(cluster.loads_in_flight.empty(), "a block ends before its loads");
}

}  // namespace

// Returns the fault, or null.
extern "C" const char* run(const char* text, const Shape* shape, const Region* regions,
                           int region_count) {
  static std::string fault;
  try {
    std::istringstream in(text);
    Program program;
    read(in, program);
    std::mt19937 random(1);
    std::vector<Word> registers;
    for (Word block = 0; block < shape->blocks; block += shape->cluster) {
      Cluster cluster{{regions, regions + region_count}};
      run_cluster(program, *shape, block, cluster, registers, random);
    }
    return nullptr;
  } catch (const std::exception& error) {
    fault = error.what();
    return fault.c_str();
  }
}
