"""From a step's outputs to a request's tokens and scores. No torch."""
