"""The paged caches and the allocator of their pages."""
