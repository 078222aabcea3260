"""The attention family: two products with a formula between them, whose scores never leave the chip."""
