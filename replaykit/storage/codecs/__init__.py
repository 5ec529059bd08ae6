"""How one frame becomes bytes and back, and how frames form a stack."""
