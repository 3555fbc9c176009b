"""OOMRecoveryHook: retries, back-off, and stopping the other ranks."""
