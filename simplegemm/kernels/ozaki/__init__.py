"""The kernels of `precision="ozaki"`. `core.ozaki` explains the scheme."""
