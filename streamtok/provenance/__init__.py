"""What a run holds, worked out from its order: no loop runs, and no token is read."""

from streamtok.provenance.dry_run import Dealing, Plan, SourcePlan, plan
from streamtok.provenance.tracing import Origin, Sighting, Span, find, locate

__all__ = ["Dealing", "Origin", "Plan", "Sighting", "SourcePlan", "Span", "find", "locate", "plan"]
