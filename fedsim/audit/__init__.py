"""An empirical lower bound on epsilon, from canaries planted in one run."""

from fedsim.audit.api import Audit, audit

__all__ = ["Audit", "audit"]
