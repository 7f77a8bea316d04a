// Emulates the instructions by which lanes, warps and blocks meet.
#pragma once

#include "memory.h"

inline Lanes meet_in_warp(Warp& warp, Lanes lanes) {
  warp.at_warp_barrier |= lanes & ~warp.past_warp_barrier;
  if (warp.at_warp_barrier == warp.live) {
    warp.past_warp_barrier = std::exchange(warp.at_warp_barrier, 0);
    warp.block->proxies.meet_in_warp(warp.index);
  }
  const Lanes passing = lanes & warp.past_warp_barrier;
  warp.past_warp_barrier &= ~passing;
  return passing;
}

inline Lanes meet_in_block(const Instruction& op, Warp& warp, Lanes lanes) {
  const int lane = __builtin_ctz(lanes);
  Meeting& meeting = warp.block->meetings[op.at(warp, lane, 0) % 16];
  const int wanted = op.operands.size() > 1 ? op.at(warp, lane, 1) : warp.block->live_threads;
  warp.block->proxies.meet_in_warp(warp.index);
  if (!warp.at_meeting) warp.awaited_round = meeting.round, meeting.arrived += 32;
  if (meeting.arrived >= wanted) meeting = {0, meeting.round + 1};
  warp.at_meeting = warp.awaited_round == meeting.round;
  return warp.at_meeting ? 0 : lanes;
}

inline Lanes wait_for_cluster(Warp& warp, Lanes lanes) {
  Cluster& cluster = *warp.block->cluster;
  int live = 0;
  for (const Block& block : cluster.blocks) live += block.live_threads;
  if (cluster.meeting.arrived >= live) cluster.meeting = {0, cluster.meeting.round + 1};
  Lanes passing = 0;
  for_lanes(lanes, [&](int lane) {
    passing |= Lanes(warp.cluster_round[lane] != cluster.meeting.round) << lane;
  });
  return passing;
}

// The kernels only ever loop until it succeeds, so it may as well block.
inline Lanes wait_for_phase(const Instruction& op, Warp& warp, Lanes lanes) {
  Lanes passing = 0;
  for_lanes(lanes, [&](int lane) {
    const Word phase = warp.block->cluster->barrier(op.address(warp, lane, 1)).phase;
    op.at(warp, lane, 0) = (phase ^ op.at(warp, lane, 2)) & 1;
    passing |= op.at(warp, lane, 0) << lane;
  });
  return passing;
}

inline void shuffle(const Instruction& op, Warp& warp) {
  Word taken[32];
  for (int lane = 0; lane < 32; ++lane) {
    const int given = op.at(warp, lane, 2) % 32, group = op.at(warp, lane, 3) >> 8 & 31;
    taken[lane] = op.at(warp, op.has("idx") ? (lane & group) | (given & ~group) : lane ^ given, 1);
  }
  for (int lane = 0; lane < 32; ++lane) op.at(warp, lane, 0) = taken[lane];
}

inline bool decode_barrier(Instruction& op) {
  if (op.starts("shfl.sync.idx") || op.starts("shfl.sync.bfly")) {
    return op.for_whole_warp([&op](Warp& warp) { shuffle(op, warp); });
  }
  if (op.starts("vote.sync.any")) {
    return op.for_whole_warp([&op](Warp& warp) {
      Word any = 0;
      for (int lane = 0; lane < 32; ++lane) any |= op.at(warp, lane, 1) & 1;
      for (int lane = 0; lane < 32; ++lane) op.at(warp, lane, 0) = any;
    });
  }
  if (op.starts("bar.warp.sync")) op.run = meet_in_warp;
  if (op.starts("barrier.cluster.wait")) op.run = wait_for_cluster;
  if (op.starts("mbarrier.try_wait.parity"))
    op.run = [&op](Warp& w, Lanes l) { return wait_for_phase(op, w, l); };
  if (op.starts("bar.sync")) {
    op.needs_whole_warp = true;
    op.run = [&op](Warp& warp, Lanes lanes) { return meet_in_block(op, warp, lanes); };
  }
  EACH_LANE("barrier.cluster.arrive", Meeting& meeting = warp.block->cluster->meeting;
            warp.cluster_round[lane] = meeting.round; ++meeting.arrived);
  EACH_LANE(
      "mbarrier.init", const int count = op.at(warp, lane, 1);
      warp.block->barriers[op.address(warp, lane, 0) & 0xffffff] = (MemoryBarrier{count, count}));
  EACH_LANE("mbarrier.arrive.", const int bytes = op.operands.size() > 2 ? op.at(warp, lane, 2) : 0;
            warp.block->proxies.arrive(warp.thread(lane));
            warp.block->cluster->barrier(op.address(warp, lane, 1)).update(1, bytes));
  EACH_LANE("fence.proxy.async", warp.block->proxies.fence(warp.thread(lane)));
  // Beyond the proxies, the order of memory is not modelled.
  EACH_LANE("fence.", );
  EACH_LANE("griddepcontrol.", );
  EACH_LANE("setmaxnreg.", );
  EACH_LANE("trap", expect(false, "a device-side assertion fails"));
  return bool(op.run);
}
