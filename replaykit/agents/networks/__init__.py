"""The networks of the agents: encoders of observations, and the heads on top of them."""
