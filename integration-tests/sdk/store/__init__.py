"""The store and the cache, on nodes that these tests start beside the test node."""
