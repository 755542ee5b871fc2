"""From layers to programs: forward ops, their gradients, the loss and the update."""
