"""The loader's side: epochs, prefetch and statistics."""
