"""How recovery gives up."""


class OOMRecoveryError(RuntimeError):
    """Memory ran out, and the run could not go on. Says where, why, and what was saved."""
