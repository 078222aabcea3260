"""What keeps the programs, pickles and tuned schedules of earlier versions working."""
