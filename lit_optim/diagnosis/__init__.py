"""Looking inside a step: where its time goes, what it wastes, and where it breaks."""
