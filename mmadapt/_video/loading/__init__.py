"""The loader's side: collation through shared memory, prefetch and statistics."""
