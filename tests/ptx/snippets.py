"""Runs a few lines of PTX as a kernel, for the emulator's own tests."""

import ctypes

from .program import Program, Shape

# Tensors arrive in %rd0 and %rd1. %thread and %block are indices, and %shared is a buffer's start.
TEMPLATE = """
.version 8.8
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 buffer[];
.visible .entry snippet(.param .u64 first, .param .u64 second)
{{
  .reg .pred %p<4>;
  .reg .b16 %h<4>;
  .reg .b32 %r<12>, %thread, %block, %shared;
  .reg .b64 %rd<8>;
  ld.param.u64 %rd0, [first];
  ld.param.u64 %rd1, [second];
  mov.u32 %thread, %tid.x;
  mov.u32 %block, %ctaid.x;
  mov.u32 %shared, buffer;
  {}
}}
"""
SHARED_BYTES = 1024


def run(gpu, lines, *tensors, threads=32, blocks=1, **shape):
    addresses = [ctypes.c_uint64(each) for each in (*(x.data_ptr() for x in tensors), 0, 0)]
    launch = Shape((blocks, 1, 1), (threads, 1, 1), SHARED_BYTES, **shape)
    program = Program(TEMPLATE.format(lines.replace(";", ";\n")))
    gpu.run(program, launch, list(map(ctypes.addressof, addresses)))
