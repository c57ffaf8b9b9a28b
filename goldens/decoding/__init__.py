"""Models that choose tokens: their scores are judged, on the tokens of the truth."""
