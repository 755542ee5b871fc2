"""What layers write: the tape of ops, and the connection tables."""
