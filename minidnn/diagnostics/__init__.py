"""Looking into a network: summary, profile, receptive fields and the gradient check."""
