// wgmma. It computes when it is issued. Until its wait, touching what it uses is a fault.
#include "tensor_core.hpp"
#include "tensor_map.hpp"

constexpr int WARPGROUP = 4;

// Reads `rows` of an operand from `first` on, into `to[row * row_step + k * k_step]`.
static void read_shared(Warp& warp, Word descriptor, bool is_k_major, Type type, int first,
                        int rows, int depth, double* to, int row_step, int k_step) {
  auto field = [&](int at) { return uint32_t(descriptor >> at & 0x3FFF) * CHUNK; };
  uint32_t start = field(0), leading = field(16), stride = field(32);
  uint32_t span = std::array{16, 128, 64, 32}[descriptor >> 62];
  if (descriptor >> 49 & 7) fail(UNKNOWN_INSTRUCTION, "its descriptor has a base offset");
  int size = type.bytes(), run = CHUNK / size, step = is_k_major ? k_step : row_step;
  std::vector<uint32_t>& chunks = warp.wgmma_reads.back().second;
  for (int row = first; row < first + rows; row += is_k_major ? 1 : run)
    for (int k = 0; k < depth; k += is_k_major ? run : 1) {
      uint32_t offset;
      if (is_k_major)
        offset = row / 8 * stride + row % 8 * span + k / run * (span == CHUNK ? leading : CHUNK);
      else if (span == CHUNK) offset = row / run * stride + k / 8 * leading + k % 8 * CHUNK;
      else offset = row * size / span * leading + row * size % span + k / 8 * stride + k % 8 * span;
      chunks.push_back(swizzled(start + offset, span));
      const uint8_t* bytes = warp.block.begin_async_read(chunks.back());
      double* values = to + (row - first) * row_step + k * k_step;
      auto decode_all = [&](auto* words) {
        for (int i = 0; i < run; i++) values[i * step] = type.decode(words[i]);
      };
      if (size == 1) decode_all(bytes);
      else if (size == 2) decode_all(reinterpret_cast<const uint16_t*>(bytes));
      else decode_all(reinterpret_cast<const uint32_t*>(bytes));
    }
}

static Action multiply_async(Instruction& in) {
  Product p(in);
  if (!p.is_known()) return {};
  Operand d = in.operands[0], a = in.operands[1];
  bool is_a_shared = a.size() == 1, has_signs = p.a.is_float(), has_majors = p.a.bits == 16;
  if (in.count() != 4 + 2 * has_signs + has_majors * (1 + is_a_shared)) return {};
  std::vector<int> slots;
  for (const Operand& each : in.operands) slots.push_back(each[0]);
  return [=](Warp& warp, Mask lanes) {
    require_whole_warp(lanes);
    auto operand = [&](int index) {
      Register& values = warp[slots[index]];
      Word mask = index < 3 ? ~Word(0) : low_bits(index == 3 ? 1 : 32);
      for (Word each : values.lanes)
        if ((each ^ values[0]) & mask) fail(ILLEGAL_USE, "operand %d differs between lanes", index);
      return values[0] & mask;
    };
    uint32_t group = warp.wgmma_issued = warp.wgmma_committed + 1;
    warp.uses.resize(warp.registers.size());
    warp.wgmma_reads.push_back({group, {}});
    Matrices x;
    if (is_a_shared) {
      int first = warp.index % WARPGROUP * p.m;
      read_shared(warp, operand(1), !has_majors || !operand(6), p.a, first, p.m, p.k, x.a, p.k, 1);
    } else {
      p.read_a(warp, a, x.a);
      for (int slot : a.slots) {
        if (Warp::Use use = warp.uses[slot]; !use.is_input && use.group > warp.wgmma_done)
          fail(RACE, "its A is the sum of a wgmma that has not been waited for");
        warp.uses[slot] = {group, true};
      }
    }
    bool is_b_k_major = !has_majors || !operand(int(slots.size()) - 1);
    read_shared(warp, operand(2), is_b_k_major, p.b, 0, p.n, p.k, x.b, 1, p.n);
    if (has_signs && operand(4) != operand(5))
      for (int i = 0; i < p.m * p.k; i++) x.a[i] = -x.a[i];
    if (operand(3)) p.read_sums(warp, d, p.d, x.sums);
    else std::fill_n(x.sums, p.m * p.n, 0.0);
    p.multiply(x);
    p.write_sums(warp, d, x.sums);
    for (int slot : d.slots) warp.uses[slot] = {group, false};
  };
}

// The four warps run a wgmma together, so one's wait speaks for the reads of all.
static void wait_for_groups(Warp& warp, uint32_t spared) {
  uint32_t groups = warp.wgmma_committed - std::min(warp.wgmma_committed, spared);
  size_t first = warp.index / WARPGROUP * WARPGROUP;
  if (first + WARPGROUP > warp.block.warps.size()) fail(ILLEGAL_USE, "its warpgroup is not whole");
  for (size_t i = first; i < first + WARPGROUP; i++)
    if (warp.block.warps[i]->wgmma_committed < groups) return void(warp.step = Warp::RETRY);
  for (size_t i = first; i < first + WARPGROUP; i++)
    std::erase_if(warp.block.warps[i]->wgmma_reads, [&](const auto& reads) {
      if (reads.first > groups) return false;
      for (uint32_t offset : reads.second) warp.block.end_async_read(offset);
      return true;
    });
  warp.wgmma_done = std::max(warp.wgmma_done, groups);
}

// The assembler removes the moves that the compiler makes of sums, so those only pass the use on.
void Warp::check_wgmma_registers(const Instruction& in) {
  auto is_busy = [&](int slot, bool as_input) {
    return uses[slot].group > wgmma_done && uses[slot].is_input == as_input;
  };
  bool writes = in.count() && !in.operands[0].is_address;
  for (int i = writes; i < in.count() && !in.is_move; i++)
    for (int slot : in.operands[i].slots)
      if (is_busy(slot, false))
        fail(RACE, "it reads a sum of a wgmma that has not been waited for");
  if (!writes) return;
  for (int slot : in.operands[0].slots) {
    if (is_busy(slot, true))
      fail(RACE, "it overwrites the A of a wgmma that has not been waited for");
    uses[slot] = in.is_move && is_busy(in.slot(1), false) ? uses[in.slot(1)] : Use{};
  }
}

Action decode_wgmma(Instruction& in) {
  if (in.name != "wgmma" || !in.take("sync") || !in.take("aligned")) return {};
  in.members = Instruction::WHOLE_WARP, in.is_wgmma = true;
  if (in.take("fence")) return [](Warp&, Mask) {};
  if (in.take("commit_group"))
    return [](Warp& warp, Mask) { warp.wgmma_committed++, warp.grid.progress++; };
  if (in.take("wait_group"))
    return [spared = in.slot(0)](Warp& warp, Mask lanes) {
      wait_for_groups(warp, warp.uniform(spared, lanes));
    };
  return in.take("mma_async") ? multiply_async(in) : Action();
}
