"""What objects hold, and putting it back."""
