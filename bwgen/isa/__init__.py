"""Hardware as data: targets, number formats, instruction shapes and descriptor bit fields."""
