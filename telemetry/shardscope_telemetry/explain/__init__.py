"""From numbers to a verdict and advice."""
