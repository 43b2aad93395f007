"""Tunes a PID controller with `fastrl.EvolutionStrategy`, which needs no env and no gradient: only a score."""

import numpy as np

import fastrl


def tracking_error(log_gains: np.ndarray) -> np.ndarray:
    """Steers a cart with a weak motor to position 1, once for each row of gains, and returns each one's mean error."""
    proportional, integral, derivative = np.exp(log_gains).T
    position, speed, summed_error, total = np.zeros((4, len(log_gains)))
    steps, dt, slope = 300, 0.02, 0.5
    for _ in range(steps):
        error = 1 - position
        summed_error += error * dt
        force = np.clip(proportional * error + integral * summed_error - derivative * speed, -3, 3)
        speed += (force - slope) * dt
        position += speed * dt
        total += abs(error)
    return total / steps


def main() -> None:
    search = fastrl.EvolutionStrategy(np.zeros(3), population=32, sigma=0.1, lr=0.1, seed=0)
    for generation in range(61):
        members = search.ask()
        search.tell(-tracking_error(members))  # the search maximises
        if generation % 10 == 0:
            error = tracking_error(search.mean[None])[0]
            print(f"generation {generation:2}: error {error:.3f} with gains {np.exp(search.mean).round(2)}")


if __name__ == "__main__":
    main()
