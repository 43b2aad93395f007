"""A run's summary in words."""

from typing import Any


def describe_scores(summary: dict[str, Any]) -> str:
    """Returns a phrase such as "eval return 12.00, cost 3.5" for the last evaluation."""
    return f"eval return {summary['eval_return']:,.2f}{describe_info(summary.get('eval_info', {}))}"


def describe_info(values: dict[str, float | None]) -> str:
    """Returns the measures of `info=`, each after a comma."""
    return "".join(f", {key} {value:,.4g}" for key, value in values.items() if value is not None)
