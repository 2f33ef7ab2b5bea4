// The state of a running grid: its clusters, blocks and warps, and the memory that they reach.
#pragma once

#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "instruction.hpp"

// In the order of `faults.KINDS`.
enum FaultKind { OUT_OF_BOUNDS, MISALIGNED, UNKNOWN_INSTRUCTION, DEADLOCK, RACE, ILLEGAL_USE };

struct Fault {
  FaultKind kind;
  std::string message;
};

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);
[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]] void fail(FaultKind, const char* pattern, ...);

constexpr Word REGISTER_POISON = 0x7FFF'7FFF'7FFF'7FFF;  // NaN in every floating-point type
constexpr uint8_t MEMORY_POISON = 0xFF;                  // and so is this
constexpr int CHUNK = 16;                                // bytes, that swizzles keep together

// Global addresses are the host's own. A shared one holds its block's rank, as on the hardware.
constexpr Word SHARED_WINDOW = Word(0x7E) << 56, LOCAL_WINDOW = Word(0x7D) << 56;
constexpr int RANK_SHIFT = 24;
constexpr uint32_t SHARED_START = 1024;  // The system keeps what is below.

enum Space { GENERIC, GLOBAL, SHARED, CLUSTER_SHARED, LOCAL };
enum Access { READ, WRITE };

#define FOR_LANES(lane, mask) \
  for (Mask left = (mask), lane; left && (lane = std::countr_zero(left), true); left &= left - 1)

struct alignas(64) Register {
  Word lanes[LANES];
  Word& operator[](int lane) { return lanes[lane]; }
};

// These two mirror the structures in `allocations.py` and `program.py`.
struct Allocation {
  Word start, size;
  bool is_constant, was_written, is_written;  // by the launch before this one, and by this one
};

struct Launch {
  uint32_t grid[3], block[3], cluster[3];
  uint32_t shared_bytes, dynamic_shared_bytes, local_bytes, registers, resident_clusters;
  uint32_t may_start_early, seed, seconds, allocation_count;
  Allocation* allocations;
};

struct Program {
  struct Preset {
    int slot;
    std::string source;  // "number", "shared", or the name of a special register
    Word value;
  };
  int slots;
  std::vector<Preset> presets;
  std::vector<Instruction> instructions;
};

struct Grid : Launch {
  const Program& program;
  Word progress = 0;  // counts whatever could end another warp's wait
  Allocation* last_reached = nullptr;

  int threads() const { return block[0] * block[1] * block[2]; }
};

struct Block;

// Up to 16 bytes on their way to shared memory, which holds poison until they land.
struct Piece {
  uint32_t offset, size;
  uint8_t bytes[CHUNK];
};

struct MBarrier {
  int expected, pending;
  int64_t bytes = 0;
  Word phase = 0;
  std::vector<std::function<void()>> in_flight;  // They land only when a thread waits here.

  void update(int arrivals, int64_t more_bytes);
};

struct NamedBarrier {
  int arrived = 0, ayes = 0, noes = 0;
  int expected = 0;  // 0 for every thread that is still running
  std::vector<Warp*> waiting;
};

struct Cluster {
  Grid& grid;
  uint32_t id[3];
  std::vector<std::unique_ptr<Block>> blocks;
};

struct Block {
  // What is known of 16 bytes of shared memory.
  struct Shadow {
    uint32_t async_readers = 0;
    uint32_t fences_when_stored = 0;  // 0 unless an ordinary store wrote them last
  };

  Cluster& cluster;
  uint32_t rank, id[3];
  std::vector<uint8_t> shared;
  std::vector<Shadow> shadows;
  std::vector<std::unique_ptr<Warp>> warps;
  std::map<uint32_t, MBarrier> mbarriers;
  std::array<NamedBarrier, 16> barriers;
  uint32_t proxy_fences = 1;
  int running_warps = 0, spare_registers = 0;
  bool has_waited_for_prior_grid = false;

  uint8_t* reach(uint32_t offset, uint32_t size, Access);
  const uint8_t* begin_async_read(uint32_t offset);  // of one chunk
  void end_async_read(uint32_t offset) { shadows[offset / CHUNK].async_readers--; }
  void begin_async_write(const Piece&);
  void land(const Piece& piece) { memcpy(&shared[piece.offset], piece.bytes, piece.size); }
  MBarrier& mbarrier(uint32_t offset);
  void send(std::vector<Piece>, uint32_t mbarrier_offset);
  void release_barriers();
};

struct SharedPlace {
  Block& block;
  uint32_t offset;
};

struct AsyncCopy {
  Piece piece;
  Word group, serial;
};

struct BulkStore {
  int lane;
  Word group;
  std::vector<uint32_t> chunks;  // of shared memory, that it is still reading
  std::function<void()> write;
};

struct Warp {
  // Lanes that are at the same instruction.
  struct Path {
    int place;
    Mask lanes;
    bool is_waiting = false;
  };
  // What an action asks for, besides going on to the next instruction.
  enum Step { NEXT, JUMP, EXIT, YIELD, RETRY };
  // The group of wgmmas that is still using a register.
  struct Use {
    uint32_t group = 0;
    bool is_input = false;
  };

  Block& block;
  Grid& grid;
  int index;
  Mask running;
  std::vector<Register> registers;
  std::vector<uint8_t> local;
  std::vector<Path> paths;
  Step step = NEXT;
  int target = 0, line = 0;
  Register carry;

  bool is_at_barrier = false, is_released = false;
  int barrier_ayes = 0, barrier_noes = 0, register_limit = 0;
  Word cluster_arrivals = 0, cluster_waits = 0;

  std::array<std::vector<AsyncCopy>, LANES> copies;
  std::array<Word, LANES> copy_groups{}, bulk_groups{};
  Word copy_serial = 0;
  std::vector<BulkStore> bulk_stores;

  uint32_t wgmma_committed = 0, wgmma_issued = 0, wgmma_done = 0;  // groups, counted from 1
  std::vector<Use> uses;
  std::vector<std::pair<uint32_t, std::vector<uint32_t>>> wgmma_reads;  // chunks, by group

  Register& operator[](int slot) { return registers[slot]; }
  Word uniform(int slot, Mask lanes) { return registers[slot][std::countr_zero(lanes)]; }
  Word address(const Operand& at, int lane) { return registers[at[0]][lane] + at.offset; }

  uint8_t* reach(Space, int lane, Word address, uint32_t size, Access);
  uint8_t* reach_global(Word address, uint32_t size, Access);
  SharedPlace find_shared(Space, Word address);
  void check_wgmma_registers(const Instruction&);
  void finish_bulk_stores(int lane, Word groups, bool only_reads);
  void take_turn();
};

void run_grid(Grid&);

Space take_space(Instruction&);
void check_alignment(Word address, uint32_t alignment);
void ignore_ordering(Instruction&);

inline void require_whole_warp(Mask lanes) {
  if (lanes != ALL_LANES) fail(ILLEGAL_USE, "it needs all 32 lanes, and has %#x", lanes);
}

// The operation of an atomic or a reduction, on the old value and the operand.
std::function<Word(Word, Word)> take_reduction(Instruction&, Type);

// Operand 0 becomes `function` of the one to four operands after it.
template <class Function>
Action lanewise(const Instruction& instruction, Function function) {
  std::array<int, 5> slots;
  for (int i = 0; i < 5; i++) slots[i] = instruction.slot(std::min(i, instruction.count() - 1));
  return [=](Warp& warp, Mask lanes) {
    Register results, &a = warp[slots[1]], &b = warp[slots[2]], &c = warp[slots[3]];
    for (int i = 0; i < LANES; i++) {
      if constexpr (std::is_invocable_v<Function, Word>) results[i] = function(a[i]);
      else if constexpr (std::is_invocable_v<Function, Word, Word>)
        results[i] = function(a[i], b[i]);
      else if constexpr (std::is_invocable_v<Function, Word, Word, Word>)
        results[i] = function(a[i], b[i], c[i]);
      else results[i] = function(a[i], b[i], c[i], warp[slots[4]][i]);
    }
    if (lanes == ALL_LANES) warp[slots[0]] = results;
    else
      FOR_LANES(lane, lanes) warp[slots[0]][lane] = results[lane];
  };
}

// The same for rare instructions, with one copy of the loop for the compiler to build.
Action lanewise_slowly(const Instruction&, std::function<Word(Word, Word, Word, Word)>);
