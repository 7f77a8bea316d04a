// Checks the order between the two ways into one block's shared memory. Loads and stores take the
// generic proxy, while TMA and wgmma take the async proxy. A barrier alone does not order a generic
// access before an async one: that takes fence.proxy.async.
#pragma once

#include <vector>

#include "numbers.h"

class ProxyOrder {
 public:
  ProxyOrder(Word threads, Word bytes)
      : pieces_(bytes / kPieceBytes + 1), threads_(threads), warps_(threads / 32) {}

  // Records a generic load or store of at most 16 aligned bytes.
  void access(int thread, Word address, bool writes) {
    Piece& piece = piece_at(address);
    if (writes) piece.writer = thread, piece.written_at = ++clock_;
    Accesses& unfenced = threads_[thread].unfenced;
    if (!unfenced.empty() && unfenced.back() == &piece) return;
    ++piece.unreleased_accesses;
    unfenced.push_back(&piece);
  }

  // An access is released to TMA in three steps, which must come in this order: its thread fences,
  // its warp meets unless that same thread arrives, and a lane arrives at an mbarrier.
  void fence(int thread) {
    threads_[thread].fenced_at = ++clock_;
    move(threads_[thread].unfenced, threads_[thread].fenced);
  }

  void meet_in_warp(int warp) {
    for (int lane = 0; lane < 32; ++lane) move(threads_[32 * warp + lane].fenced, warps_[warp]);
  }

  void arrive(int thread) {
    Accesses& released = warps_[thread / 32];
    move(threads_[thread].fenced, released);
    for (Piece* piece : released) --piece->unreleased_accesses;
    released.clear();
  }

  void write_asynchronously(Word address, Word bytes) {
    for (Word at = address; at < address + bytes; at += kPieceBytes) {
      expect(piece_at(at).unreleased_accesses == 0,
             "TMA overwrites memory that was released without a proxy fence");
    }
  }

  // The fence may be the writer's, before a barrier, or the reader's, after it.
  void read_asynchronously(int thread, Word address, Word bytes) {
    for (Word at = address; at < address + bytes; at += kPieceBytes) {
      const Piece& piece = piece_at(at);
      const Word fenced_at = std::max(threads_[piece.writer].fenced_at, threads_[thread].fenced_at);
      expect(fenced_at >= piece.written_at, "TMA or wgmma reads a store without a proxy fence");
    }
  }

 private:
  static constexpr Word kPieceBytes = 16;

  struct Piece {
    int unreleased_accesses = 0, writer = 0;
    Word written_at = 0;
  };
  using Accesses = std::vector<Piece*>;

  struct Thread {
    Accesses unfenced, fenced;
    Word fenced_at = 0;
  };

  Piece& piece_at(Word address) { return pieces_.at((address & 0xffffff) / kPieceBytes); }

  static void move(Accesses& from, Accesses& to) {
    to.insert(to.end(), from.begin(), from.end());
    from.clear();
  }

  std::vector<Piece> pieces_;
  std::vector<Thread> threads_;
  std::vector<Accesses> warps_;  // fenced, and known to the whole warp
  Word clock_ = 0;
};
