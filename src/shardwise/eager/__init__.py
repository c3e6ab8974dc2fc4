"""The data-parallel strategies, DDP and ZeRO-1 to 3. Hooks drive them, and nothing is traced."""
