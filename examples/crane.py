"""Continuous control of an overhead crane: carry a hanging load to a target, and leave it there without sway.

python crane.py
fastrl train trpo --env crane:Crane --env-kwargs rope=3.0 --info miss --out runs/crane
fastrl play runs/crane --out crane.gif
"""

import math
import sys

import numpy as np
from gymnasium import spaces

import fastrl

GRAVITY, DT, RAIL = 9.8, 0.1, 5.0  # the rail runs from -5 to 5 metres


class Crane(fastrl.CompiledEnv):
    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Box(-1.5, 1.5, (1,))  # the trolley's acceleration
    max_episode_steps = 100
    state = dict.fromkeys(["position", "speed", "angle", "spin", "target", "miss"], np.float64)
    parameters = {"rope": 2.0, "wind": 0.05}
    render_fps = 1 / DT

    def load_position(self):
        return self.position + self.rope * math.sin(self.angle)

    def reset(self, rng):
        self.position, self.target = rng.uniform(-3, 3), rng.uniform(-3, 3)
        self.speed = self.spin = 0.0
        self.angle = rng.normal(0, 0.05)

    def step(self, action, rng):
        pull = GRAVITY * math.sin(self.angle) + (action[0] + rng.normal(0, self.wind)) * math.cos(self.angle)
        self.spin -= DT * pull / self.rope
        self.angle += DT * self.spin
        self.speed += DT * action[0]
        self.position += DT * self.speed
        if abs(self.position) > RAIL:  # the end stop
            self.position, self.speed = math.copysign(RAIL, self.position), 0.0
        self.miss = abs(self.load_position() - self.target)
        return -DT * (self.miss + 2 * abs(self.angle) + 0.02 * action[0] ** 2), False

    def observe(self, obs):
        obs[0], obs[1], obs[2], obs[3] = self.target - self.position, self.speed, self.angle, self.spin

    def render(self):
        picture = np.full((200, 480, 3), 245, np.uint8)

        def square(x, depth, half, colour):
            row, column = int(30 + 40 * depth), int(240 + 40 * x)
            picture[max(row - half, 0) : row + half, max(column - half, 0) : column + half] = colour

        square(self.target, self.rope, 14, (150, 210, 150))
        for along in np.linspace(0, self.rope, 80):
            square(self.position + along * math.sin(self.angle), along * math.cos(self.angle), 1, 60)
        square(self.position, 0, 10, 60)
        square(self.load_position(), self.rope * math.cos(self.angle), 10, (230, 120, 40))
        return picture


def main():
    run = fastrl.train("ppo", Crane, seconds=0.3 if "--short" in sys.argv else 5, info=["miss"], eval_episodes=100)
    print(f"The load ends {100 * run.summary['eval_info']['miss']:.1f} cm from its target.")


if __name__ == "__main__":
    main()
