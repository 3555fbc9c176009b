"""Running one step under a plan, and undoing it. The probe and recovery share this."""
