"""Finding backends, choosing one for a problem, and the self-test before its first use."""

from fa_core.dispatch.choice import cached_plan, choose, explain, is_served, plan

__all__ = ["cached_plan", "choose", "explain", "is_served", "plan"]
