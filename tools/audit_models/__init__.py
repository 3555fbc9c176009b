"""The model audit. See ``python -m tools.audit_models --help`` and docs/models.md."""
