"""Methods side by side: over seeds, clean and shifted, on one split."""
