"""`switch_layers(fuse=True)`: gated MLPs and experts, with the gate inside the product."""
