"""Running one iteration as the steps of several devices, one after another."""
