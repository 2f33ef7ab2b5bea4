// Runs a grid: starts clusters as there is room, and gives their warps turns in a random order.
#include <ctime>
#include <random>

#include "machine.hpp"

constexpr int IDLE_ROUNDS = 256;  // in which every warp only waits or polls, that make a deadlock

static Word component(Word index, const uint32_t* sizes, int axis) {
  for (int i = 0; i < axis; i++) index /= sizes[i];
  return index % sizes[axis];
}

static void preset(Warp& warp, const Program::Preset& what) {
  Grid& grid = warp.grid;
  Block& block = warp.block;
  Register& to = warp[what.slot];
  auto set = [&](auto value) {
    for (int lane = 0; lane < LANES; lane++) to[lane] = value(lane);
  };
  auto set_all = [&](Word value) { std::fill_n(to.lanes, LANES, value); };
  const std::string& name = what.source;
  int axis = int(what.value);  // of a special register that has three
  if (name == "number") set_all(what.value);
  else if (name == "shared") set_all(Word(block.rank) << RANK_SHIFT | what.value);
  else if (name == "%tid")
    set([&](int lane) { return component(warp.index * LANES + lane, grid.block, axis); });
  else if (name == "%ntid") set_all(grid.block[axis]);
  else if (name == "%ctaid") set_all(block.id[axis]);
  else if (name == "%nctaid") set_all(grid.grid[axis]);
  else if (name == "%laneid") set([](int lane) { return lane; });
  else if (name == "%warpid") set_all(warp.index);
  else if (name == "%lanemask_eq") set([](int lane) { return Word(1) << lane; });
  else if (name == "%lanemask_lt") set([](int lane) { return low_bits(lane); });
  else if (name == "%lanemask_le") set([](int lane) { return low_bits(lane + 1); });
  else if (name == "%lanemask_ge") set([](int lane) { return ~low_bits(lane); });
  else if (name == "%lanemask_gt") set([](int lane) { return ~low_bits(lane + 1); });
  else if (name == "%clusterid") set_all(block.cluster.id[axis]);
  else if (name == "%nclusterid") set_all(grid.grid[axis] / grid.cluster[axis]);
  else if (name == "%cluster_ctaid") set_all(component(block.rank, grid.cluster, axis));
  else if (name == "%cluster_nctaid") set_all(grid.cluster[axis]);
  else if (name == "%cluster_ctarank") set_all(block.rank);
  else if (name == "%cluster_nctarank")
    set_all(grid.cluster[0] * grid.cluster[1] * grid.cluster[2]);
  else if (name == "%dynamic_smem_size") set_all(grid.dynamic_shared_bytes);
  else fail(UNKNOWN_INSTRUCTION, "the emulator lacks %s", name.c_str());
}

static void start_warp(Block& block, int index) {
  Grid& grid = block.cluster.grid;
  Mask lanes = Mask(low_bits(std::min(LANES, grid.threads() - index * LANES)));
  Warp& warp = *block.warps.emplace_back(new Warp{block, grid, index, lanes});
  Register poison;
  std::fill_n(poison.lanes, LANES, REGISTER_POISON);
  warp.registers.assign(grid.program.slots, poison);
  warp.local.assign(LANES * grid.local_bytes, MEMORY_POISON);
  warp.paths = {{0, lanes}}, warp.register_limit = grid.registers;
  for (const Program::Preset& each : grid.program.presets) preset(warp, each);
  block.running_warps++;
}

static std::unique_ptr<Cluster> start_cluster(Grid& grid, Word index, const uint32_t* counts) {
  std::unique_ptr<Cluster> cluster(new Cluster{grid});
  for (int axis = 0; axis < 3; axis++) cluster->id[axis] = component(index, counts, axis);
  for (uint32_t rank = 0; rank < grid.cluster[0] * grid.cluster[1] * grid.cluster[2]; rank++) {
    Block& block = *cluster->blocks.emplace_back(new Block{*cluster, rank});
    for (int axis = 0; axis < 3; axis++)
      block.id[axis] = cluster->id[axis] * grid.cluster[axis] + component(rank, grid.cluster, axis);
    block.shared.assign(SHARED_START + grid.shared_bytes, MEMORY_POISON);
    block.shadows.resize(block.shared.size() / CHUNK + 1);
    for (int warp = 0; warp * LANES < grid.threads(); warp++) start_warp(block, warp);
  }
  return cluster;
}

static void end_warp(Warp& warp) {
  Block& block = warp.block;
  block.running_warps--;
  block.release_barriers();
  warp.registers = {};
  if (block.running_warps) return;
  for (auto& each : block.warps)
    for (BulkStore& store : each->bulk_stores) {
      if (!store.chunks.empty())
        fail(RACE, "the block ends while a bulk store may still be reading it");
      store.write();
    }
  for (auto& [offset, barrier] : block.mbarriers)
    if (!barrier.in_flight.empty())
      fail(RACE, "the block ends without waiting for a copy to the mbarrier at shared byte %u",
           offset - SHARED_START);
}

static std::string name_of(const Warp& warp) {
  const uint32_t* id = warp.block.id;
  return format("warp %d of block (%u, %u, %u)", warp.index, id[0], id[1], id[2]);
}

// `faults.py` puts the text of each "line N" below it.
static std::string where_they_wait(const std::vector<Warp*>& warps) {
  std::map<int, std::pair<std::string, int>> first_and_count;
  for (Warp* warp : warps) {
    auto& [first, count] = first_and_count[warp->line];
    if (!count++)
      first = name_of(*warp) + (warp->paths.size() > 1 ? ", whose lanes are apart" : "");
  }
  std::string text;
  for (auto& [line, found] : first_and_count)
    text += format("\n%d warps, such as %s, at line %d", found.second, found.first.c_str(), line);
  return text;
}

void run_grid(Grid& grid) {
  uint32_t counts[3];
  for (int axis = 0; axis < 3; axis++) counts[axis] = grid.grid[axis] / grid.cluster[axis];
  Word started = 0, total = Word(counts[0]) * counts[1] * counts[2];
  std::vector<std::unique_ptr<Cluster>> resident;
  std::vector<Warp*> warps;
  std::minstd_rand dice(grid.seed + 1);
  clock_t deadline = clock() + clock_t(grid.seconds) * CLOCKS_PER_SEC;
  for (int idle = 0, round = 1;; round++) {
    std::erase_if(warps, [](Warp* warp) { return !warp->running; });
    std::erase_if(resident, [](auto& cluster) {
      return std::ranges::none_of(cluster->blocks,
                                  [](auto& block) { return block->running_warps; });
    });
    while (started < total && resident.size() < grid.resident_clusters)
      for (auto& block : resident.emplace_back(start_cluster(grid, started++, counts))->blocks)
        for (auto& warp : block->warps) warps.push_back(warp.get());
    if (warps.empty()) return;
    if (idle > IDLE_ROUNDS)
      throw Fault{DEADLOCK,
                  format("no warp can go on, with %lu clusters yet to start:", total - started) +
                      where_they_wait(warps)};
    if (round % 64 == 0 && clock() > deadline)
      throw Fault{DEADLOCK, format("still running after %u s, in an endless loop or on too large a "
                                   "problem:",
                                   grid.seconds) +
                                where_they_wait(warps)};
    Word progress = grid.progress;
    for (size_t i = 1; i < warps.size(); i++) std::swap(warps[i], warps[dice() % (i + 1)]);
    for (Warp* warp : warps) try {
        warp->take_turn();
        if (!warp->running) end_warp(*warp);
      } catch (Fault& fault) {
        fault.message += format("\nin %s at line %d", name_of(*warp).c_str(), warp->line);
        throw;
      }
    idle = grid.progress == progress ? idle + 1 : 0;
  }
}
