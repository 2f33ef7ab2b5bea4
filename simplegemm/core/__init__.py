"""What a product is: types, operands, the epilogue and plans. It needs no GPU and no DSL."""
