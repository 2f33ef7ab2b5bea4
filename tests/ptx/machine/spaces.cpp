// From an address to its bytes, with every check on the way.
#include "machine.hpp"

Space take_space(Instruction& in) {
  for (const std::string& each : in.modifiers) {
    static const std::map<std::string, Space> spaces = {
        {"global", GLOBAL}, {"param", GLOBAL},       {"param::entry", GLOBAL},
        {"const", GLOBAL},  {"local", LOCAL},        {"shared::cluster", CLUSTER_SHARED},
        {"shared", SHARED}, {"shared::cta", SHARED},
    };
    if (auto found = spaces.find(each); found != spaces.end())
      return in.take(found->first.c_str()), found->second;
  }
  return GENERIC;
}

// Every access takes effect at once, in one order for all threads.
void ignore_ordering(Instruction& in) {
  in.ignore({"weak", "relaxed", "acquire", "release", "acq_rel", "volatile", "cta", "cluster",
             "gpu", "sys", "L1::", "L2::"});
}

void check_alignment(Word address, uint32_t alignment) {
  if (address & (alignment - 1))
    fail(MISALIGNED, "address %#lx is not a multiple of %u", address, alignment);
}

static Allocation& find_allocation(Grid& grid, Word address, uint32_t size, Access access) {
  // As on a GPU, where allocations are padded, a load may cover the rest of the last 16 bytes.
  auto holds = [&](const Allocation& each) {
    Word end = each.start + each.size, padded = (end + CHUNK - 1) / CHUNK * CHUNK;
    return address >= each.start && address < end &&
           address + size <= (access == READ ? padded : end);
  };
  if (grid.last_reached && holds(*grid.last_reached)) return *grid.last_reached;
  Allocation* nearest = nullptr;
  auto gap = [&](Allocation* each) {
    return address < each->start ? each->start - address : address - each->start - each->size;
  };
  for (Allocation* each = grid.allocations; each < grid.allocations + grid.allocation_count;
       each++) {
    if (holds(*each)) return *(grid.last_reached = each);
    if (!nearest || gap(each) < gap(nearest)) nearest = each;
  }
  fail(OUT_OF_BOUNDS,
       "a global %s of %u bytes at %#lx, which is byte %ld of the nearest "
       "allocation, of %lu bytes",
       access == READ ? "load" : "store", size, address, address - nearest->start, nearest->size);
}

uint8_t* Warp::reach_global(Word address, uint32_t size, Access access) {
  Allocation& allocation = find_allocation(grid, address, size, access);
  if (access == WRITE && allocation.is_constant) fail(ILLEGAL_USE, "a store to constant memory");
  if (grid.may_start_early && !block.has_waited_for_prior_grid &&
      (access == WRITE || allocation.was_written))
    fail(RACE,
         "a global %s comes before griddepcontrol.wait, while the kernel before may still run",
         access == READ ? "load" : "store");
  allocation.is_written |= access == WRITE;
  return reinterpret_cast<uint8_t*>(address);
}

SharedPlace Warp::find_shared(Space space, Word address) {
  if (space == GENERIC && address >> 32 != SHARED_WINDOW >> 32)
    fail(OUT_OF_BOUNDS, "generic address %#lx is not in shared memory", address);
  uint32_t rank = uint32_t(address) >> RANK_SHIFT, offset = address & low_bits(RANK_SHIFT);
  if (rank == block.rank) return {block, offset};
  if (space == SHARED || rank >= block.cluster.blocks.size())
    fail(OUT_OF_BOUNDS, "shared address %#x is outside this %s", uint32_t(address),
         space == SHARED ? "block" : "cluster");
  Block& other = *block.cluster.blocks[rank];
  if (!other.running_warps) fail(RACE, "block %u of the cluster has already ended", rank);
  return {other, offset};
}

uint8_t* Warp::reach(Space space, int lane, Word address, uint32_t size, Access access) {
  check_alignment(address, size);
  if (space == GENERIC) {
    Word window = address >> 32 << 32;
    space = window == SHARED_WINDOW ? CLUSTER_SHARED : window == LOCAL_WINDOW ? LOCAL : GLOBAL;
  }
  if (space == GLOBAL) return reach_global(address, size, access);
  if (space != LOCAL) {
    auto [owner, offset] = find_shared(space, address);
    return owner.reach(offset, size, access);
  }
  if (Word(uint32_t(address)) + size > grid.local_bytes)
    fail(OUT_OF_BOUNDS, "local byte %d of %u", int(address), grid.local_bytes);
  return &local[lane * grid.local_bytes + uint32_t(address)];
}

uint8_t* Block::reach(uint32_t offset, uint32_t size, Access access) {
  if (offset < SHARED_START || offset + size > shared.size())
    fail(OUT_OF_BOUNDS, "a shared %s of %u bytes at byte %d, but the block has %u",
         access == READ ? "load" : "store", size, int(offset - SHARED_START),
         cluster.grid.shared_bytes);
  if (access == WRITE) {
    Shadow& shadow = shadows[offset / CHUNK];
    if (shadow.async_readers)
      fail(RACE,
           "shared byte %u is overwritten while a wgmma or a bulk copy may still be reading it",
           offset - SHARED_START);
    shadow.fences_when_stored = proxy_fences;
  }
  return &shared[offset];
}

const uint8_t* Block::begin_async_read(uint32_t offset) {
  const uint8_t* bytes = reach(offset, CHUNK, READ);
  Shadow& shadow = shadows[offset / CHUNK];
  if (shadow.fences_when_stored == proxy_fences)
    fail(RACE, "shared byte %u was stored with no fence.proxy.async since", offset - SHARED_START);
  shadow.async_readers++;
  return bytes;
}

void Block::begin_async_write(const Piece& piece) {
  memset(reach(piece.offset, piece.size, WRITE), MEMORY_POISON, piece.size);
  shadows[piece.offset / CHUNK].fences_when_stored = 0;
}
