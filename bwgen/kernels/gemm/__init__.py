"""Matrix products, with all that fuses into their operands and their epilogue. Start at `program.py`."""
