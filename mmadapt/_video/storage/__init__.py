"""The store, its formats and records, and the ledger of the jobs that share it."""
