"""What `tune` measured against the vendor's library: its time over ours, for each problem."""

from .tables import GAINS, key
from .tables import gains_of as of

__all__ = ["key", "of", "save"]

save = GAINS.save
