"""Several ranks: who holds what, their processes, and the collectives between them."""
