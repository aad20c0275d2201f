"""Whether an answer rests on what it cites. Values in, findings out."""
