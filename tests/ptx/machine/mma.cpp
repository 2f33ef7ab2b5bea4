// mma.sync.
#include "tensor_core.hpp"

Action decode_mma(Instruction& in) {
  if (in.name != "mma" || !in.take("sync") || !in.take("aligned")) return {};
  Product product(in);
  Type c_type = in.take_type();
  bool is_voltas = product.m == 8 && product.a.bits == 16;  // which multiplies four matrices
  if (!product.is_known() || is_voltas || !in.take("row") || !in.take("col")) return {};
  in.take("rn");
  in.members = Instruction::WHOLE_WARP;
  return [=, operands = in.operands](Warp& warp, Mask lanes) {
    require_whole_warp(lanes);
    Matrices matrices;
    product.read_a(warp, operands[1], matrices.a);
    product.read_b(warp, operands[2], matrices.b);
    product.read_sums(warp, operands[3], c_type, matrices.sums);
    product.multiply(matrices);
    product.write_sums(warp, operands[0], matrices.sums);
  };
}
