"""Pure logic that needs only the standard library."""
