"""The kernel for tiny, narrow and vector products, whose threads load straight into registers."""
