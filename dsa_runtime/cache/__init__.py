"""The paged caches, the allocator of their pages, and the prefix tree."""
