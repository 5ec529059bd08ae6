"""The bridge to Stable-Baselines3: swapping agents, and letting it do the training."""
