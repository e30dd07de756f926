"""Our settings, and what a model's config.json says."""
