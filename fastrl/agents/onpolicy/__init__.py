"""What TRPO and PPO share: collection, advantages, the critic and the stochastic policy."""
