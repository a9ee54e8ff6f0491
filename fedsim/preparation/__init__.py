"""From an experiment to the parts that run it. All bad input ends here."""
