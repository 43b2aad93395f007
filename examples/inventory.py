"""Inventory control with lost sales (Zipkin, 2008), written as a `fastrl.CompiledEnv`.

Each period the order placed four periods ago arrives, we order 0 to 15 units, and a Poisson demand is met from stock
or lost. The best order-up-to rule costs 5.20 a period in the long run, and the optimal policy 4.73.

    python inventory.py
    fastrl train ppo --env inventory:Inventory --env-kwargs lost_sale_cost=9 --info lost
"""

import sys

import numpy as np
from gymnasium import spaces

import fastrl


class Inventory(fastrl.CompiledEnv):
    action_space = spaces.Discrete(16)
    max_episode_steps = 250
    parameters = {"mean_demand": 5.0, "holding_cost": 1.0, "lost_sale_cost": 4.0, "lead_time": 4}

    def configure(self):
        self.observation_space = spaces.Box(0, np.inf, (self.lead_time,))
        self.state = {"stock": np.int64, "on_order": (np.int64, self.lead_time), "lost": np.int64}

    def reset(self, rng):
        self.stock = rng.poisson(self.mean_demand + 2)
        for i in range(len(self.on_order)):
            self.on_order[i] = int(self.mean_demand) - rng.integers(0, 2)
        self.lost = 0

    def step(self, action, rng):
        demand = rng.poisson(self.mean_demand)
        left, lost = max(self.stock - demand, 0), max(demand - self.stock, 0)
        self.lost += lost

        self.on_order[-1] = action
        self.stock = left + self.on_order[0]  # what the next period begins with
        for i in range(len(self.on_order) - 1):
            self.on_order[i] = self.on_order[i + 1]
        return -(self.holding_cost * left + self.lost_sale_cost * lost), False

    def observe(self, obs):
        obs[0] = self.stock
        for i in range(1, len(obs)):
            obs[i] = self.on_order[i - 1]


def main():
    seconds = 0.3 if "--short" in sys.argv else 10
    run = fastrl.train("ppo", Inventory, seconds=seconds, info=["lost"], eval_episodes=200)
    periods, summary = Inventory.max_episode_steps, run.summary
    print(f"A period costs {-summary['eval_return'] / periods:.2f}", end=" ")
    print(f"and loses {summary['eval_info']['lost'] / periods:.2f} sales.")


if __name__ == "__main__":
    main()
