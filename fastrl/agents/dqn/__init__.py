"""Q-learning. `dqn` and `bootdqn` are two sets of defaults for this one agent."""
