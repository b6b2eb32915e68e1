"""How the level rises to its final value, which it reaches at the middle of the run."""


def level_at(level: float, step: int, total_steps: int) -> float:
    """Remove the same share of what is left at each step."""
    return level if 2 * step >= total_steps else 1 - (1 - level) ** (2 * step / total_steps)


def cubic_ramp(progress: float) -> float:
    """Rise from 0 to 1 as `progress` does, fast at first (Zhu and Gupta 2017), and stay there."""
    return 1 - (1 - min(1, progress)) ** 3


def channel_share_at(step: int, total_steps: int) -> float:
    """Return the share that has gone of the channels that are to go."""
    return cubic_ramp(2 * step / total_steps) if total_steps else 1
