// TMA and plain bulk copies. They read when they are issued, and write as late as they may.
#include "tensor_map.hpp"

constexpr int BOX_ALIGNMENT = 128;

struct Transfer {
  std::vector<Run> runs;
  Type type;
  bool rounds_to_tf32 = false;
  Word base = 0;
};

// `global` is an address, which comes with a size, or a tensor map with coordinates.
static Transfer describe(Warp& warp, int lane, const Operand& global, int size, uint32_t offset) {
  Word address = warp.address(global, lane);
  if (size != Instruction::NONE) {
    uint32_t bytes = warp[size][lane];
    for (Word each : {address, Word(offset), Word(bytes)}) check_alignment(each, CHUNK);
    Transfer transfer;
    for (uint32_t at = 0; at < bytes; at += CHUNK)
      transfer.runs.push_back({offset + at, address + at, CHUNK});
    return transfer;
  }
  check_alignment(address, 64), check_alignment(offset, BOX_ALIGNMENT);
  TensorMap map(warp.reach_global(address, TensorMap::BYTES, READ));
  if (map.rank != global.size() - 1)
    fail(ILLEGAL_USE, "it has %d coordinates for a tensor map of rank %d", global.size() - 1,
         map.rank);
  int corner[TensorMap::MAX_RANK];
  for (int i = 0; i < map.rank; i++) corner[i] = int(warp[global[i + 1]][lane]);
  return {map.runs(corner, offset), map.type, map.rounds_to_tf32, map.address};
}

static std::vector<Piece> read_global(Warp& warp, const Transfer& transfer) {
  static const Type tf32 = type_named("tf32");
  std::vector<Piece> pieces;
  pieces.reserve(transfer.runs.size());
  // A load can fault on a tensor map's base, even if no element that it asks for lies there.
  if (transfer.base) warp.reach_global(transfer.base, 1, READ);
  for (const Run& run : transfer.runs) {
    Piece piece{run.offset, CHUNK};
    if (run.valid) memcpy(piece.bytes, warp.reach_global(run.address, run.valid, READ), run.valid);
    for (int at = 0; transfer.rounds_to_tf32 && at < CHUNK; at += 4) {
      uint32_t& word = reinterpret_cast<uint32_t&>(piece.bytes[at]);
      word = uint32_t(tf32.encode(as_float(word)));
    }
    pieces.push_back(piece);
  }
  return pieces;
}

static Action bulk_load(Instruction& in, Space to_space, Space from_space, bool is_tensor) {
  Operand to = in.operands[0], from = in.operands[1], at = in.operands[is_tensor ? 2 : 3];
  int size = is_tensor ? Instruction::NONE : in.slot(2);
  int receivers = in.take("multicast::cluster") ? in.slot(is_tensor ? 3 : 4) : Instruction::NONE;
  return [=](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      auto [block, offset] = warp.find_shared(to_space, warp.address(to, lane));
      SharedPlace barrier = warp.find_shared(to_space, warp.address(at, lane));
      Transfer transfer = describe(warp, lane, from, size, offset);
      std::vector<Piece> pieces;
      if (from_space == GLOBAL) pieces = read_global(warp, transfer);
      else
        for (const Run& run : transfer.runs) {
          uint32_t source = warp.find_shared(SHARED, run.address).offset;
          pieces.push_back({run.offset, CHUNK});
          memcpy(pieces.back().bytes, warp.block.begin_async_read(source), CHUNK);
          warp.block.end_async_read(source);
        }
      if (receivers == Instruction::NONE) {
        if (&barrier.block != &block)
          fail(ILLEGAL_USE, "the data and the mbarrier are in two blocks");
        block.send(std::move(pieces), barrier.offset);
        continue;
      }
      FOR_LANES(rank, uint16_t(warp[receivers][lane]))
        warp.find_shared(CLUSTER_SHARED, rank << RANK_SHIFT).block.send(pieces, barrier.offset);
    }
  };
}

static Action bulk_store(Instruction& in, bool is_tensor) {
  Operand to = in.operands[0], from = in.operands[1];
  int size = is_tensor ? Instruction::NONE : in.slot(2);
  Instruction reduction = in;  // A tensor map brings its own type, so this is decoded when it runs.
  bool reduces = in.take("reduce");
  Type given = in.take_type();
  if (reduces && !take_reduction(in, given)) return {};
  return [=](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      for (int i = 1; i < to.size(); i++)
        if (int(warp[to[i]][lane]) < 0) fail(ILLEGAL_USE, "a store's coordinate is negative");
      uint32_t offset = warp.find_shared(SHARED, warp.address(from, lane)).offset;
      Transfer transfer = describe(warp, lane, to, size, offset);
      BulkStore store{int(lane), warp.bulk_groups[lane]};
      std::vector<std::pair<uint8_t*, Piece>> writes;
      for (const Run& run : transfer.runs) {
        if (!run.valid) continue;
        Piece piece{run.offset, run.valid};
        memcpy(piece.bytes, warp.block.begin_async_read(run.offset), CHUNK);
        store.chunks.push_back(run.offset);
        writes.emplace_back(warp.reach_global(run.address, run.valid, WRITE), piece);
      }
      Type type = is_tensor ? transfer.type : given;
      Instruction copy = reduction;
      store.write = [type, writes = std::move(writes), reduce = take_reduction(copy, type)] {
        for (auto [address, piece] : writes) {
          for (uint32_t at = 0; reduce && at < piece.size; at += type.bytes()) {
            Word old = 0, operand = 0;
            memcpy(&old, address + at, type.bytes()),
                memcpy(&operand, piece.bytes + at, type.bytes());
            old = reduce(old, operand);
            memcpy(piece.bytes + at, &old, type.bytes());
          }
          memcpy(address, piece.bytes, piece.size);
        }
      };
      warp.bulk_stores.push_back(std::move(store));
    }
  };
}

void Warp::finish_bulk_stores(int lane, Word groups, bool only_reads) {
  std::erase_if(bulk_stores, [&](BulkStore& store) {
    if (store.lane != lane || store.group >= groups) return false;
    for (uint32_t offset : store.chunks) block.end_async_read(offset);
    store.chunks.clear();
    if (!only_reads) store.write(), grid.progress++;
    return !only_reads;
  });
}

Action decode_bulk_copy(Instruction& in) {
  if (in.name != "cp" || !in.take("async") || !in.take("bulk")) return {};
  if (in.take("prefetch")) {
    in.modifiers.clear();
    return [](Warp&, Mask) {};
  }
  if (in.take("commit_group"))
    return [](Warp& warp, Mask lanes) {
      FOR_LANES(lane, lanes) warp.bulk_groups[lane]++;
    };
  if (in.take("wait_group"))
    return [only_reads = in.take("read"), spared = in.slot(0)](Warp& warp, Mask lanes) {
      FOR_LANES(lane, lanes) {
        Word groups = warp.bulk_groups[lane];
        warp.finish_bulk_stores(lane, groups - std::min(groups, warp[spared][lane]), only_reads);
      }
    };
  bool is_tensor = in.take("tensor");
  in.choose({"1d", "2d", "3d", "4d", "5d"}), in.take("tile"), in.take("L2::cache_hint");
  Space to = take_space(in), from = take_space(in);
  if (to == GLOBAL && in.take("bulk_group")) return bulk_store(in, is_tensor);
  if (in.take("mbarrier::complete_tx::bytes")) return bulk_load(in, to, from, is_tensor);
  return {};
}
