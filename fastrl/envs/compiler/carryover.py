"""Finds the numbers in an env's state that one episode hands on to the next, because `reset` skips them."""

from fastrl.envs.compiled import home, scalar_fields
from fastrl.envs.compiler.rows import Rows
from fastrl.envs.compiler.translate import Translator


def carried_over(rows: Rows) -> list[str]:
    """Returns the fields that `step` changes and `reset` never mentions, and whose old values are sure to be read.

    That is so if they are only ever changed by operators such as `+=`, or if an observation or a mask shows them.
    Arrays are left out, as a scratch array looks the same.
    """
    layout = rows.layout.members["env"]
    reset, step = Translator.reaching(layout, "reset"), Translator.reaching(layout, "step")
    showing = Translator.reaching(layout, "observe", "action_mask")
    stale = (step.updated - step.assigned) | ((step.updated | step.assigned) & showing.names)
    return [name for name in scalar_fields(rows.env) if name in stale - showing.assigned - reset.names]


def warning(rows: Rows) -> str:
    """Returns what to tell the user about those fields, or "" if there are none."""
    if not (names := [f"self.{name}" for name in carried_over(rows)]):
        return ""
    return (
        f"{home(rows.env.reset)}: {type(rows.env).__name__}.reset does not set {' or '.join(names)}, so an episode "
        f"starts with what the last one left there. If that is meant, write {names[0]} = {names[0]} in reset."
    )
