"""What the families share: a spec's formulas and reads, in terms of tiles."""
