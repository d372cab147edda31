"""What a run has to do again, and what it sets aside."""
